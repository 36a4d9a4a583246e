"""One file for each algorithm: its settings, its `fit`, and its scorer if it needs one of its own."""
