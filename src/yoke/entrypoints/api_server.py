"""`python -m yoke.entrypoints.api_server` is `yoke serve`."""

import sys

from yoke.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
