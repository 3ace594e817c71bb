"""Login links to the dashboard of a hub, which is started if none is running."""

import os
from collections.abc import Sequence
from pathlib import Path

import attrs

from ..errors import RecordError
from ..history import get_default_history_directory
from ..text import escape_for_display
from ._launcher import create_hub_supervisor
from ._network_config import select_network_variables
from ._state_directory import HubAddress, HubDirectory, build_directory_error, list_hub_directories
from ._status_client import fetch_from_hub


@attrs.frozen
class Visit:
    """A login link to a hub's dashboard.

    Attributes:
        link: The login URL, which contains the hub's read token.
        doorway: The path of an owner-only HTML page that redirects to `link`. Open it in a browser instead of
            `link`, because other users can read a process's arguments.
    """

    link: str = attrs.field(repr=False)
    doorway: Path


def visit(hub_command: Sequence[str], fragment: str = "", *, home: Path | None = None) -> Visit:
    """Get a login link to the dashboard of a running hub, starting a hub if none serves a dashboard.

    The hub stays up for two minutes, and then for as long as a page is open.

    Args:
        hub_command: The argv that starts a hub with a dashboard, by calling `run_in_background`.
        fragment: The URL fragment to append to the link, without `#`.
        home: The history directory. The default is the user's.

    Returns:
        The login URL and its redirect page.

    Raises:
        RecordError: The history directory cannot be used, or the new hub does not respond.
    """
    home = home or get_default_history_directory()
    try:
        for hub_directory in list_hub_directories(home):
            # A private hub exits with its launch, even while a page is open.
            if (
                hub_directory.kind != "private"
                and _register_viewer(hub_directory)
                and (address := hub_directory.read_address())
            ):
                return _build_dashboard_link(hub_directory, address, fragment)
        supervisor = create_hub_supervisor(
            home, hub_command, select_network_variables(os.environ), is_shared=True
        )
        with supervisor.hub_directory.lock_hubs():
            address = supervisor.ensure_running(None)
        if not _register_viewer(supervisor.hub_directory):
            log_path = escape_for_display(supervisor.hub_directory.path / "log", 1000)
            raise RecordError(f"The hub does not respond; see {log_path}.")
        return _build_dashboard_link(supervisor.hub_directory, address, fragment)
    except OSError as error:
        raise build_directory_error(home, error) from error


def _register_viewer(hub_directory: HubDirectory) -> bool:
    """Ask the hub to stay up for a viewer. Return whether it responded and serves a dashboard."""
    return fetch_from_hub(hub_directory, "/visit.json") == b"true"


def _build_dashboard_link(hub_directory: HubDirectory, address: HubAddress, fragment: str) -> Visit:
    link = f"{address.dashboard_url}#{fragment}" if fragment else address.dashboard_url
    return Visit(link, hub_directory.write_redirect_page(link))
