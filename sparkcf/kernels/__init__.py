"""Numerical kernels in NumPy and SciPy, independent of Spark, files and external ids."""
