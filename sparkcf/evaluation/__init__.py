"""Offline evaluation: ground truth, metrics, confidence intervals and baselines."""
