"""The HTTP client that queries the status of running hubs."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Final
lazy from http.client import HTTPConnection, HTTPException

import attrs
import msgspec

from ..history import get_default_history_directory
from ._state_directory import HubDirectory, list_hub_directories

_STATUS_TIMEOUT_SECONDS: Final = 5
# This exceeds the time for which a hub waits until a launch's traffic is recorded.
_REQUEST_TIMEOUT_SECONDS: Final = 20


@attrs.frozen(kw_only=True)
class LaunchStatus:
    """The status of one launch that a hub serves.

    Attributes:
        id: The launch id, which its turns have as `launch_id`.
        agent: The agent's name, or None for the clients of `ccxray serve`.
        cwd: The agent's working directory, or None for the clients of `ccxray serve`.
        started_at: The launch's start time, in Unix seconds.
        requests: The number of model requests since this hub process started.
        problem: The message of the first recording failure, or None if there has been none.
    """

    id: str
    agent: str | None
    cwd: str | None
    started_at: float
    requests: int
    problem: str | None


@attrs.frozen(kw_only=True)
class HubStatus:
    """The status of one running hub.

    Attributes:
        kind: `shared`, `private` (for one launch with its own port) or `serve` (a `Hub`).
        pid: The id of the hub's process.
        port: The hub's port on 127.0.0.1.
        started_at: The hub's start time, in Unix seconds.
        dashboard: The dashboard's login URL, which contains the read token.
        launches: The running launches, oldest first.
    """

    kind: str
    pid: int
    port: int
    started_at: float
    dashboard: str = attrs.field(repr=False)
    launches: tuple[LaunchStatus, ...]


def running_hubs(home: Path | None = None) -> list[HubStatus]:
    """List the running hubs.

    Args:
        home: The history directory. The default is the user's.

    Returns:
        The status of each hub that responds within 5 seconds. A suspended hub is therefore omitted.
    """
    hub_directories = list_hub_directories(home or get_default_history_directory())
    return [status for hub_directory in hub_directories if (status := fetch_hub_status(hub_directory))]


def fetch_hub_status(
    hub_directory: HubDirectory, *, wait_for_launch_id: str | None = None
) -> HubStatus | None:
    """Return the status of the hub in `hub_directory`, or None if it does not respond.

    With `wait_for_launch_id`, the hub responds after it has recorded that launch's traffic.
    """
    path = f"/status.json?settled={wait_for_launch_id}" if wait_for_launch_id else "/status.json"
    timeout_seconds = _REQUEST_TIMEOUT_SECONDS if wait_for_launch_id else _STATUS_TIMEOUT_SECONDS
    with suppress(ValueError):
        return msgspec.json.decode(
            fetch_from_hub(hub_directory, path, timeout_seconds) or b"", type=HubStatus
        )
    return None


def fetch_from_hub(
    hub_directory: HubDirectory, path: str, timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS
) -> bytes | None:
    """Return the body of an authenticated GET of `path`, or None if the hub is dead or unreachable.

    The body is returned whatever the HTTP status.
    """
    # After a hub exits, any process may bind its port, and that process must not receive the token.
    if not hub_directory.is_alive() or (address := hub_directory.read_address()) is None:
        return None
    # `http.client` needs no TLS or proxy settings here, and loads in a quarter of the CPU time of
    # `create_blocking_client` (33 ms against 143 ms), which every launch and `ccxray status` would pay.
    connection = HTTPConnection("127.0.0.1", address.port, timeout=timeout_seconds)
    with closing(connection), suppress(OSError, HTTPException, ValueError):
        connection.request("GET", path, headers={"authorization": f"Bearer {address.reading_token}"})
        return connection.getresponse().read()
    return None
