import sys

from baton_operator.cli import main

sys.exit(main())
