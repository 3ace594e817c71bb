"""The `codex-api` command table, and dispatch between those commands and a Codex launch."""

import os

from codexbudget import BudgetError, Code, Installation
from codexbudget.runtime import is_inside_sandbox

from .._cli._app import exit_on_click_error, run_click_command
from .._cli._lazy_group import BUILT_IN_ARGUMENTS, LazyGroup
lazy from ._run import launch_codex

_HELP = """Run Codex, or any agent, on your own API key, in a sandbox, under a budget in tokens and dollars.

\b
  codex-api                  start Codex in this project
  codex-api exec "PROMPT"    run one task
  codex-api resume --last    continue the last session
  codex-api run -- claude    another agent, or any program

Anything that is not one of the commands below goes to Codex. The options of `run` may come first, such as
--max-usd 2, --record or --approve-project. Put -- before a prompt that looks like a command.
"""
_COMMAND_MODULES = {
    "setup": "._setup",
    "run": "._run",
    "demo": "._demo",
    "usage": "._reports",
    "report": "._reports",
    "policy": "._policy",
    "credentials": "._credentials",
    "billing": "._billing",
    "baseline": "._reconcile",
    "project": "._protect",
    "protect": "._protect",
    "checkpoint": "._checkpoint",
    "skills": "._skills",
    "tools": "._tools",
    "output": "._output",
    "grant": "._session",
    "session": "._session",
    "reconcile": "._reconcile",
    "serve": "._serve",
    "stop": "._serve",
    "team": "._team",
    "doctor": "._doctor",
    "explain": "._doctor",
    "retire": "._retire",
}
_OWNER_ONLY_COMMANDS = ("setup", "credentials", "billing", "baseline", "grant", "reconcile")
_SANDBOX_COMMANDS = ("usage", "explain", "output", "-h", "--help", "help")

COMMAND_GROUP = LazyGroup("codex-api", __package__, _COMMAND_MODULES, _HELP)


@exit_on_click_error()
def run_command(argv: list[str]) -> int:
    """Run the `codex-api` command in `argv`, or else launch Codex, and return the exit status."""
    command_name = argv[0] if argv else None
    if is_inside_sandbox() and command_name not in _SANDBOX_COMMANDS:
        message = "Only `usage`, `explain` and `output` work inside the sandbox."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Run this in a terminal on the host.")
    if command_name in _OWNER_ONLY_COMMANDS and "--help" not in argv:
        Installation().require_owner()
    if command_name in (*_COMMAND_MODULES, *BUILT_IN_ARGUMENTS) or "_CODEX_API_COMPLETE" in os.environ:
        return run_click_command(COMMAND_GROUP, argv, "codex-api")
    return launch_codex(argv, list(_COMMAND_MODULES))
