"""Matrix factorization by alternating least squares: `als`, `ials` and `svdpp`."""
