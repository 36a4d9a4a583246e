"""Non-personalized baselines: popularity and biases."""
