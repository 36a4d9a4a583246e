"""spark-submit jobs/recommend.py ARGUMENTS: the same as `sparkcf recommend ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["recommend", *sys.argv[1:]]))
