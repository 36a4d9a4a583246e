"""`stack`, and the cross-validation folds and XGBoost stage that two-stage models share."""
