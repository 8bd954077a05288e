"""The entry point of `baton bench`."""

import sys

from baton_runtime.tools.bench.cli import main

sys.exit(main(sys.argv[1:]))
