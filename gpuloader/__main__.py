"""`python -m gpuloader`."""

import sys

from gpuloader._cli import main

if __name__ == "__main__":
    sys.exit(main())
