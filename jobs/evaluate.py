"""spark-submit jobs/evaluate.py ARGUMENTS: the same as `sparkcf evaluate ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["evaluate", *sys.argv[1:]]))
