"""`python -m deltakern`."""

import sys

from deltakern.cli import main

if __name__ == "__main__":
    sys.exit(main())
