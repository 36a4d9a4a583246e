"""Time and memory against peer libraries: see `python -m benchmarks --help`. Accuracy has separate scripts."""
