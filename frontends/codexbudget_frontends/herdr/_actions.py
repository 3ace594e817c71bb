"""Plugin actions in Herdr: launching an agent, opening a plugin pane and showing a message."""

import json
import os
import shlex
import shutil
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

from ccxray_core import RecordError, escape_for_display
from ccxray_core.agents import AGENTS

from ._client import PLUGIN_ID, HerdrClient, HerdrError
from ._notifications import show_notification

LAUNCHERS: Final = (*AGENTS, "codex-api")
PANE_ENTRYPOINTS: Final = (
    "quick-start",
    "mission-control",
    "usage-summary",
    "capability-footprint",
    "doctor",
)
MESSAGE_VARIABLE: Final = "CCXRAY_HERDR_MESSAGE"
MISSING_EXTRA_MESSAGE: Final = "Mission Control needs an extra. In the checkout, run: pip install '.[herdr]'"

_DIRECTORY_VARIABLE: Final = "CCXRAY_HERDR_DIRECTORY"
_PLACEMENTS: Final = ("tab", "overlay", "popup", "split", "zoomed")
_FORWARDED_VARIABLES: Final = ("PATH", "CCXRAY_HOME", "CODEX_API_HOME")


def is_textual_installed() -> bool:
    """Return whether Textual, which Mission Control requires, can be imported."""
    return find_spec("textual") is not None


def read_plugin_context() -> dict[str, Any]:
    """Return the workspace and pane that had focus when Herdr ran this command, or `{}`."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(os.environ.get("HERDR_PLUGIN_CONTEXT_JSON", "")))
    return {}


def get_workspace_id() -> str | None:
    return read_plugin_context().get("workspace_id") or os.environ.get("HERDR_WORKSPACE_ID")


def get_user_working_directory() -> str | None:
    """Return the directory that the user is working in, or None if Herdr does not report one.

    Herdr runs a plugin command in the plugin's own directory, where an agent must not be started.
    """
    if "HERDR_PLUGIN_ID" not in os.environ:
        return os.getcwd()
    return (
        os.environ.get(_DIRECTORY_VARIABLE)
        or read_plugin_context().get("focused_pane_cwd")
        or read_plugin_context().get("workspace_cwd")
    )


def find_own_executable(name: str) -> str:
    """Return the absolute path of `name` (`ccxray` or `codex-api`).

    The executable of the running Python installation takes precedence over one on `PATH`.
    """
    sibling_search_path = os.pathsep.join(
        str(Path(path).absolute().parent) for path in (sys.executable, sys.argv[0])
    )
    if executable := shutil.which(name, path=sibling_search_path) or shutil.which(name):
        return os.path.abspath(executable)
    raise RecordError(f"`{name}` is not on PATH. Install codexbudget again, as its README says.")


def launch_agent(client: HerdrClient, launcher: str) -> None:
    """Open a Herdr tab and type the command for `launcher` into its shell.

    The shell has the user's API keys, and it keeps the tab open if the agent fails to start.
    """
    if launcher == "codex-api":
        # Herdr cannot detect an agent inside a sandbox, so `HERDR_AGENT` identifies it.
        argv = ["env", "HERDR_AGENT=codex", find_own_executable("codex-api")]
    else:
        argv = [find_own_executable("ccxray"), launcher]
    if not all(argument.isprintable() for argument in argv):
        raise RecordError(
            f"{escape_for_display(argv, 1000)} cannot be typed into a shell. "
            "Install codexbudget at a path without control characters."
        )
    response = client.call(
        "tab.create",
        workspace_id=get_workspace_id(),
        cwd=get_user_working_directory(),
        label=launcher,
        env={name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ},
        focus=True,
    )
    pane_id = (response.get("root_pane") or {}).get("pane_id")
    if pane_id is None:
        raise HerdrError("Herdr opened no pane. Use Herdr 0.8 or newer.")
    # If the shell shows a single-key prompt at startup, that prompt consumes the leading space.
    client.call("pane.send_input", pane_id=pane_id, text=f" {shlex.join(argv)}", keys=["Enter"])


def open_pane(client: HerdrClient, entrypoint: str, **variables: str) -> None:
    """Open the manifest's pane `entrypoint`, with `variables` added to its environment."""
    placement = os.environ.get("CCXRAY_HERDR_PANE_PLACEMENT", "").strip().lower() or "tab"
    if placement not in _PLACEMENTS:
        raise RecordError(
            f"CCXRAY_HERDR_PANE_PLACEMENT must be one of {', '.join(_PLACEMENTS)}, got {placement!r}."
        )
    if working_directory := get_user_working_directory():
        variables[_DIRECTORY_VARIABLE] = working_directory
    client.call(
        "plugin.pane.open",
        plugin_id=PLUGIN_ID,
        entrypoint=entrypoint,
        placement=placement,
        workspace_id=get_workspace_id() if placement == "tab" else None,
        env=variables,
        focus=True,
    )


def show_message(client: HerdrClient, message: str, *, in_new_pane: bool) -> None:
    """Show `message` in a new pane or as a notification, ignoring any error from Herdr.

    An action's stdout goes only to a log, and Herdr's notifications are off by default, so a message that the
    user must see needs `in_new_pane`.
    """
    with suppress(RecordError):
        if in_new_pane:
            open_pane(client, "message", **{MESSAGE_VARIABLE: message})
        else:
            show_notification(client, "ccxray", message)
