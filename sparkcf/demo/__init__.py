"""The `demo` job, and the synthetic dataset that it runs on."""
