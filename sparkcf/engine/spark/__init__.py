"""The Spark executor: the only code that uses RDDs, broadcasts or barrier stages."""
