"""spark-submit jobs/train.py ARGUMENTS: the same as `sparkcf train ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["train", *sys.argv[1:]]))
