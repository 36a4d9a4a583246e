"""spark-submit jobs/predict.py ARGUMENTS: the same as `sparkcf predict ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["predict", *sys.argv[1:]]))
