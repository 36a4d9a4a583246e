"""Each job as a few calls to the library, with its result for the summary and `--json`."""
