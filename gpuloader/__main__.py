"""`python -m gpuloader`."""

import sys

from gpuloader._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
