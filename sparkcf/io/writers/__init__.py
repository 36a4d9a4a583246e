"""Write a result as Parquet, CSV or JSON Lines."""
