"""spark-submit jobs/demo.py ARGUMENTS: the same as `sparkcf demo ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["demo", *sys.argv[1:]]))
