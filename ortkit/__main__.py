"""`python -m ortkit`."""

import sys

from ortkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
