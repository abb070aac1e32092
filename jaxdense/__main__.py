import sys

from ._selfcheck.commands import main

if __name__ == "__main__":
    sys.exit(main())
