"""A hub's state directory, through which launchers, relays and the hub discover each other.

    hubs/NAME/address.json          the hub's port and read token
    hubs/NAME/alive                 locked by the hub process
    hubs/NAME/launches/ID/launch    a launch's routes; locked by the launcher and its agent
    armed/NAME                      the sessions whose requests every relay sends to this hub first

Liveness is determined by file locks and never by process ids: the kernel releases a lock when its last holder
exits, for any reason. These files are the hub's persistent state, so a new hub process resumes where a
crashed one stopped.

A launch token lets a client send requests through the hub. Only the read token gives access to data.
"""

import errno
import hashlib
import html
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

import msgspec

from ..agents import Route
from ..errors import RecordError
from ..filesystem import acquire_lock_file, is_locked, lock_descriptor, write_atomically
from ..liveness import LivenessRegistry
from ..text import escape_for_display

LAUNCH_TOKEN_PREFIX: Final = "ccx-"
TRAFFIC_MARKER_FILE: Final = "seen"
"""The file in a launch's directory that shows, even after a hub crash, that the launch had traffic."""

_ARMED_DIRECTORY: Final = "armed"
_HUB_URL_PATTERN: Final = re.compile(
    rf"http://127\.0\.0\.1:\d+/(?P<token>{LAUNCH_TOKEN_PREFIX}[\w-]+)(?P<prefix>/.*?)/?"
)


class HubAddress(msgspec.Struct, frozen=True):
    """The content of `address.json`.

    Attributes:
        port: The hub's port on 127.0.0.1.
        reading_token: The read token, which authorizes the dashboard, the status and the intercept RPC.
    """

    port: int
    reading_token: str

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def dashboard_url(self) -> str:
        """The dashboard's login URL, which contains the read token."""
        return f"{self.url}/?token={self.reading_token}"


class LaunchRegistration(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a launch's `launch` file.

    Attributes:
        routes: The upstream route of each path prefix.
        keep_bodies: Whether text and bodies are recorded, in addition to counters, names and sizes.
        started_at: The launch's start time, in Unix seconds.
        agent: The agent's name, or None for manually configured clients of `ccxray serve`.
        account: The account to record on the launch's turns and quotas, or None for `ccxray serve`.
        cwd: The agent's working directory, or None for `ccxray serve`.
    """

    routes: dict[str, Route]
    keep_bodies: bool
    started_at: float
    agent: str | None = None
    account: str | None = None
    cwd: str | None = None


def generate_launch_token() -> str:
    return LAUNCH_TOKEN_PREFIX + secrets.token_urlsafe(24)


def derive_launch_id(token: str) -> str:
    """Return the launch id of `token`. It is a one-way hash, so it is safe to display and store."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()[:32]


class HubDirectory:
    """The files and locks of one hub, in `hubs/NAME` under the history directory.

    Attributes:
        path: The hub's state directory.
        launches: The registry of the hub's launches, by launch id.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.launches = LivenessRegistry(path / "launches", lock_name="launch")

    @classmethod
    def from_name(cls, history_directory: Path, name: str) -> HubDirectory:
        return cls(history_directory / "hubs" / name)

    @property
    def history_directory(self) -> Path:
        return self.path.parent.parent

    @property
    def kind(self) -> str:
        """The hub's kind: `shared`, `private` or `serve`."""
        return self.path.name.partition("-")[0]

    @contextmanager
    def lock_hubs(self) -> Iterator[None]:
        """Hold the exclusive lock on the `hubs` directory, which is created if necessary.

        The lock is required to start or remove a hub, and to register a launch, so that an idle hub never
        exits between a launcher finding it and registering.
        """
        self.history_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        with lock_descriptor(descriptor):
            yield

    def is_alive(self) -> bool:
        """Return whether a process holds the hub's `alive` lock. An unreadable file counts as unlocked."""
        with suppress(OSError):
            return is_locked(self.path / "alive")
        return False

    def read_address(self) -> HubAddress | None:
        """Return the hub's address, or None if `address.json` is missing or invalid."""
        return _read_json(self.path / "address.json", HubAddress)

    def acquire_hub_lock(
        self, port: int, *, fall_back_to_any_port: bool
    ) -> tuple[int, socket.socket, HubAddress]:
        """Bind the hub's socket, publish its address and take the `alive` lock.

        Clients can connect as soon as this returns. The process that holds the lock and the socket is the
        hub. If the port changes, so does the read token. If no launch is alive, all sessions are disarmed.

        Returns:
            The lock's file descriptor, the listening socket and the address.

        Raises:
            RecordError: `port` cannot be bound and there is no fallback.
        """
        listener = _bind_listener(port, fall_back_to_any_port=fall_back_to_any_port)
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            if not self.launches.list_alive():
                # With no live launch this is not a crash recovery, so any armed sessions are stale.
                self.write_armed_sessions({})
            address = self.read_address()
            # Write the address only if it changes, so that a full disk does not prevent a restart.
            if address is None or address.port != listener.getsockname()[1]:
                address = HubAddress(listener.getsockname()[1], secrets.token_urlsafe(32))
                write_atomically(self.path / "address.json", msgspec.json.encode(address))
            return acquire_lock_file(self.path / "alive"), listener, address
        except BaseException:
            listener.close()
            raise

    def write_redirect_page(self, url: str) -> Path:
        """Write an owner-only HTML page that redirects to `url`, and return its path.

        A browser is given this file instead of `url`, because other users can read a process's arguments.
        """
        page_html = f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(url)}">'
        write_atomically(path := self.path / "dashboard.html", page_html.encode())
        return path

    def remove_state(self) -> None:
        """Delete the hub's files, so that launchers start a new hub even while this one shuts down."""
        with suppress(OSError):
            self.write_armed_sessions({})
        shutil.rmtree(self.path, ignore_errors=True)

    def read_armed_sessions(self) -> dict[str, float]:
        """Return each armed session's timeout in seconds, by session id. An unreadable file has none."""
        return _read_json(self.history_directory / _ARMED_DIRECTORY / self.path.name, dict[str, float]) or {}

    def write_armed_sessions(self, timeouts_by_session: Mapping[str, float]) -> None:
        """Atomically replace the hub's armed sessions, or delete their file if there are none."""
        path = self.history_directory / _ARMED_DIRECTORY / self.path.name
        if timeouts_by_session:
            # This raises for a stopped hub, whose directory is deleted and which could hold no request.
            self.path.stat()
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, msgspec.json.encode(timeouts_by_session))
        elif path.exists():
            path.unlink()

    def get_launch_directory(self, launch_id: str) -> Path:
        return self.launches.directory / launch_id

    def register_launch(self, launch_id: str, registration: LaunchRegistration) -> int:
        """Write `registration` and return its locked descriptor. The launch is alive while that is open."""
        return self.launches.register(launch_id, msgspec.json.encode(registration))

    def read_registration(self, launch_id: str) -> LaunchRegistration | None:
        """Return the registration of `launch_id`, or None if it is missing or invalid."""
        return _read_json(self.launches.get_lock_path(launch_id), LaunchRegistration)

    def remove_ended_launches(self) -> set[str]:
        """Delete the directories of ended launches, and return the ids of the live ones."""
        self.launches.remove_dead()
        return set(self.launches.list_alive())


def list_hub_directories(history_directory: Path) -> list[HubDirectory]:
    """Return the directory of each hub, running or not, sorted by name."""
    return [HubDirectory(path) for path in sorted(history_directory.glob("hubs/*"))]


def find_armed_hubs(history_directory: Path) -> dict[HubDirectory, dict[str, float]]:
    """Return the timeouts by session id of each running hub that has armed a session."""
    try:
        names = os.listdir(f"{history_directory}/{_ARMED_DIRECTORY}")
    except OSError:
        return {}
    hub_directories = (HubDirectory.from_name(history_directory, name) for name in sorted(names))
    return {hub: hub.read_armed_sessions() for hub in hub_directories if hub.is_alive()}


def resolve_nested_routes(history_directory: Path, routes: Mapping[str, Route]) -> dict[str, Route]:
    """Replace each route that points at a parent launch's hub URL with that launch's upstream route.

    An agent that another agent starts inherits its parent's base URL.
    """

    def resolve_route(route: Route) -> Route:
        if match := _HUB_URL_PATTERN.fullmatch(route.url):
            for hub_directory in list_hub_directories(history_directory):
                if parent_registration := hub_directory.read_registration(derive_launch_id(match["token"])):
                    return parent_registration.routes.get(match["prefix"], route)
        return route

    return {prefix: resolve_route(route) for prefix, route in routes.items()}


def build_directory_error(history_directory: Path, error: OSError) -> RecordError:
    """Build the error for a `history_directory` in which a hub's files cannot be created."""
    return RecordError(
        f"The history directory {escape_for_display(history_directory, 1000)} cannot be used: "
        f"{error.strerror}. Make it writable, or set CCXRAY_HOME to another directory."
    )


def _read_json[T](path: Path, value_type: type[T]) -> T | None:
    """Decode the JSON file at `path` as `value_type`, or return None if it is unreadable or invalid."""
    with suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=value_type)
    return None


def _bind_listener(port: int, *, fall_back_to_any_port: bool) -> socket.socket:
    """Listen on loopback `port`. If that fails, use any free port or else raise `RecordError`."""
    try:
        return socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        if fall_back_to_any_port and port:
            return _bind_listener(0, fall_back_to_any_port=False)
        reason = os.strerror(error.errno or errno.EINVAL)
        raise RecordError(
            f"Port {port} cannot be used: {reason}. Choose another port, or 0 for any free port."
        ) from error
