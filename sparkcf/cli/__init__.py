"""The command line: parse the arguments, run one job, and print its summary."""
