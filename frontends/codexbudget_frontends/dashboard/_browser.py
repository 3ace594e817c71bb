"""Opens the dashboard in the user's web browser."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Final
from urllib.parse import urlencode

from ccxray_core.hub import visit

HUB_COMMAND: Final = (sys.executable, "-m", "codexbudget_frontends.dashboard")
"""The argv that starts a hub with the dashboard mounted, for `hub.launch` and `hub.visit`."""


def open_dashboard(session_id: str | None = None, *, use_browser: bool = True) -> str:
    """Open the dashboard, and start a hub first if none is running.

    Args:
        session_id: The session to display, or None for the overview.
        use_browser: Whether to launch a browser if one is available.

    Returns:
        The dashboard URL, which contains a login token.

    Raises:
        RecordError: No hub is running and one cannot be started.
    """
    dashboard_visit = visit(
        HUB_COMMAND, f"/sessions?{urlencode({'session': session_id})}" if session_id else ""
    )
    if use_browser and has_browser():
        launch_browser(dashboard_visit.doorway)
    return dashboard_visit.link


def has_browser() -> bool:
    """Return whether a graphical browser can be launched.

    Returns:
        True if there is a desktop session and the `BROWSER` environment variable is not `none`.
    """
    # Without a desktop session, a text-mode browser would take over the agent's terminal.
    has_desktop = sys.platform == "darwin" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ
    return has_desktop and os.environ.get("BROWSER") != "none"


def launch_browser(page_path: Path) -> None:
    """Open a local HTML file in a new browser tab, without waiting for the browser.

    Args:
        page_path: The absolute path of the file.
    """
    # Detach the browser, so that it neither writes to the agent's terminal nor receives its SIGINT.
    devnull = subprocess.DEVNULL
    argv = [sys.executable, "-I", "-m", "webbrowser", "-t", page_path.as_uri()]
    process = subprocess.Popen(argv, stdin=devnull, stdout=devnull, stderr=devnull, start_new_session=True)
    threading.Thread(target=process.wait, daemon=True).start()
