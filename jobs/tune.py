"""spark-submit jobs/tune.py ARGUMENTS: the same as `sparkcf tune ARGUMENTS`."""

import sys

from sparkcf.cli.main import main

sys.exit(main(["tune", *sys.argv[1:]]))
