"""`python -m mtp`, for where the package is on the path but not installed."""

import sys

from mtp.cli.main import main

sys.exit(main())
