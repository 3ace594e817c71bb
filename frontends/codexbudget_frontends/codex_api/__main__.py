"""The entry point of `python -m codexbudget_frontends.codex_api`."""

from ._main import main

main()
