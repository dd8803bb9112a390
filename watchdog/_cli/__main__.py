"""`python -m watchdog._cli` is the command in a checkout, where no script is installed."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
