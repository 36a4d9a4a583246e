"""Read any supported source as validated Arrow batches. `table_reader` is the entry point."""
