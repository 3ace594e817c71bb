"""The `ccxray` command table, and dispatch between those commands and an agent launch."""

from ccxray_core.agents import AGENTS

from .._cli._app import exit_on_click_error, run_click_command
from .._cli._lazy_group import LazyGroup
lazy from ._hub import launch_agent

_HELP = """Record Claude Code, Codex and Grok, and see where the tokens and money went.

\b
  ccxray claude|codex|grok [ARGS]   run that agent as usual, and record it

\b
Before the agent's name:
  --port N       use a dedicated hub on that port
  --no-browser   do not open the dashboard
  --no-bodies    record counters, names and sizes, and no text
"""
_LAUNCH_ARGUMENTS = (*AGENTS, "--port", "--no-browser", "--no-bodies")
_COMMAND_MODULES = {
    "open": "._hub",
    "usage": "._usage",
    "why": "._why",
    "search": "._search",
    "star": "._search",
    "quota": "._usage",
    "export": "._export",
    "import": "._maintenance",
    "prune": "._maintenance",
    "config": "._maintenance",
    "setup-statusline": "._statusline",
    "serve": "._hub",
    "status": "._hub",
    "doctor": "._hub",
    "top": "..herdr",
    "herdr": "..herdr",
}

COMMAND_GROUP = LazyGroup("ccxray", __package__, _COMMAND_MODULES, _HELP, tuple(AGENTS))


@exit_on_click_error()
def run_command(argv: list[str]) -> int:
    """Run the agent launch or `ccxray` command in `argv` and return its exit status."""
    is_launch = bool(argv) and argv[0].partition("=")[0] in _LAUNCH_ARGUMENTS
    return run_click_command(launch_agent if is_launch else COMMAND_GROUP, argv, "ccxray")
