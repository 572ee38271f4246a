"""Times Ringspan beside the MPI libraries. See `cargo xtask bench compare --help`."""

import sys

from .main import main

sys.exit(main())
