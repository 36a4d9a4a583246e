"""spark-submit jobs/similar.py ARGUMENTS: the same as `sparkcf similar ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["similar", *sys.argv[1:]]))
