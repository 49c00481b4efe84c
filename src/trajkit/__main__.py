"""`python -m trajkit`."""

import sys

from trajkit.cli import main

sys.exit(main())
