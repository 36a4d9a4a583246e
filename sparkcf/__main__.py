import sys

from sparkcf.cli.main import main

sys.exit(main())
