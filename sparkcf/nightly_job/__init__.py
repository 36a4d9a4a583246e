"""The `nightly` job: build a run beside the live one, check its gates, and then point CURRENT at it."""
