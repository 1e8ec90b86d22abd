"""`python -m growrl`: the same as the `growrl` command."""

import sys

from growrl.cli import main

sys.exit(main())
