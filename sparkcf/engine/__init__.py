"""Run kernels on sharded data, on Spark or in driver threads. No other package uses RDDs, broadcasts or barriers."""
