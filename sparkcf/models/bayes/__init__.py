"""`bayes`: Bayesian matrix factorization by Gibbs sampling, the default for ratings."""
