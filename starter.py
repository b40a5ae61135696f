"""`python starter.py ...` is `onceward ...`. A bare prompt means `run`."""

from onceward.cli import main

if __name__ == "__main__":
    main()
