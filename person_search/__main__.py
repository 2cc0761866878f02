"""`python -m person_search`."""

import sys

from person_search.cli.main import main

sys.exit(main())
