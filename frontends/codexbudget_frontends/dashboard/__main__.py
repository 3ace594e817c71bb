"""Entry point of a background hub process that serves the dashboard."""

import sys

from ccxray_core.hub import run_in_background

from ._handler import Dashboard

run_in_background(sys.argv[1:], Dashboard())
