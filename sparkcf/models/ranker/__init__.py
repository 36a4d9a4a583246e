"""`ranker`: candidate generation and XGBoost reranking, the default for lists."""
