import sys

from baton_runtime.tuning.cli import main

sys.exit(main())
