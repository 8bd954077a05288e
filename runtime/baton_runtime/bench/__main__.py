import sys

from baton_runtime.bench.cli import main

sys.exit(main(sys.argv[1:]))
