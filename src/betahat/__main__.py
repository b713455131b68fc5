import sys

from betahat.cli import main

sys.exit(main())
