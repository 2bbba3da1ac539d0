import sys

from corehooks.cli import main

sys.exit(main())
