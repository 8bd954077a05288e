"""`python -m baton_operator`, which is the `baton` command."""

import sys

from baton_operator.cli.main import main

sys.exit(main())
