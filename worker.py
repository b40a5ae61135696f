"""`python worker.py ...` is `onceward worker ...`."""

import sys

from onceward.cli import main

if __name__ == "__main__":
    main(["worker", *sys.argv[1:]])
