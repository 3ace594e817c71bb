"""The entry point of `python -m codexbudget_frontends.ccxray`."""

from ._main import main

main()
