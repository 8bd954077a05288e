"""The entry point of `baton tune`."""

import sys

from baton_runtime.tools.tuning.cli import main

sys.exit(main())
