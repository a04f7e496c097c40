"""`python -m yoke` is the `yoke` command."""

import sys

from yoke.cli.main import main

sys.exit(main())
