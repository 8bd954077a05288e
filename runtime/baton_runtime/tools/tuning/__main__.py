import sys

from baton_runtime.tools.tuning.cli import main

sys.exit(main())
