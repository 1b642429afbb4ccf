"""`python -m jetspec`."""

import sys

from jetspec.cli.main import main

sys.exit(main())
