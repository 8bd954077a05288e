import sys

from baton_operator.cli.main import main

sys.exit(main())
