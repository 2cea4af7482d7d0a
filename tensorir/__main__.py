import sys

from tensorir.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
