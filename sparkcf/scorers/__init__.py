"""The `Scorer` interface, and the scorers that several algorithms share."""
