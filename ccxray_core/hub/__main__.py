"""The entry point of a background hub that serves the default status page."""

import sys

from ._server import run_in_background

run_in_background(sys.argv[1:])
