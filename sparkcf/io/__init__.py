"""File systems, readers, writers, serialization, locks and atomic publication of directories."""
