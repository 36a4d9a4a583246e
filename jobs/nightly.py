"""spark-submit jobs/nightly.py ARGUMENTS: the same as `sparkcf nightly ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["nightly", *sys.argv[1:]]))
