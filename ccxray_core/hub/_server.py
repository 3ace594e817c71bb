"""The hub server: one relay, one recorder and one history for any number of launches."""

import logging
import os
import re
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Final

import anyio
from aiohttp import web

from ..agents import LAUNCHABLE_AGENTS
from ..filesystem import write_atomically
from ..history import History, get_default_history_directory
from ..relay import PassThrough, Recorder, TokenBinding, open_recorder, open_relay, serve_http
from ..service import Service
from ._dashboard_routes import DashboardHandler, DashboardRouter, ViewerTracker, serve_status_page
from ._intercept_rpc import INTERCEPT_RPC_PATH, HubInterceptor, handle_intercept_rpc
from ._intercepts import Intercepts
from ._launch_handler import LaunchHandler
from ._network_config import get_ca_files, validate_routes
from ._state_directory import (
    LAUNCH_TOKEN_PREFIX,
    HubAddress,
    HubDirectory,
    LaunchRegistration,
    build_directory_error,
    derive_launch_id,
    generate_launch_token,
)
from ._status_client import HubStatus, LaunchStatus

IDLE_TIMEOUT_SECONDS: Final = 5
# An armed hub stays up longer: if it exited when its page closed, other relays would stop intercepting.
_ARMED_IDLE_TIMEOUT_SECONDS: Final = 3_600
DEFAULT_PORT: Final = 5577
_IDLE_CHECK_INTERVAL_SECONDS: Final = 0.5


class _HubState:
    """The in-memory state of a running hub: its launch handlers, viewers and intercepts."""

    def __init__(
        self,
        hub_directory: HubDirectory,
        address: HubAddress,
        history: History,
        recorder: Recorder,
        on_warning: Callable[[str], None] | None,
    ) -> None:
        self._hub_directory, self._address, self._history = hub_directory, address, history
        self._recorder, self._on_warning = recorder, on_warning
        self._handlers_by_launch_id: dict[str, LaunchHandler] = {}
        self._started_at = time.time()
        self.viewers = ViewerTracker()
        self.intercepts = Intercepts(hub_directory)

    def find_token_binding(self, token: str) -> TokenBinding | None:
        """Return the binding of the launch that `token` belongs to, or None if none is registered."""
        handler = self._find_launch_handler(derive_launch_id(token))
        return handler.token_binding if handler else None

    async def get_status(self, wait_for_launch_id: str | None) -> HubStatus:
        """Return the hub's status, after the traffic of `wait_for_launch_id`, if given, is recorded."""
        if awaited_handler := self._handlers_by_launch_id.get(wait_for_launch_id or ""):
            await awaited_handler.recorder_handle.wait_until_recorded()
        launches = [
            LaunchStatus(
                id=launch_id,
                agent=launch.registration.agent,
                cwd=launch.registration.cwd,
                started_at=launch.registration.started_at,
                requests=launch.recorder_handle.request_count,
                problem=launch.recorder_handle.error_message,
            )
            for launch_id in self._hub_directory.launches.list_alive()
            if (launch := self._find_launch_handler(launch_id))
        ]
        return HubStatus(
            kind=self._hub_directory.kind,
            pid=os.getpid(),
            port=self._address.port,
            started_at=self._started_at,
            dashboard=self._address.dashboard_url,
            launches=tuple(sorted(launches, key=lambda launch: launch.started_at)),
        )

    async def wait_until_idle(self) -> None:
        """Remove ended launches periodically, and return once the hub is idle and its files are deleted."""
        last_active_at = anyio.current_time()
        while True:
            await anyio.sleep(_IDLE_CHECK_INTERVAL_SECONDS)
            cached_launch_ids = set(self._handlers_by_launch_id)
            with suppress(OSError):
                live_launch_ids = await anyio.to_thread.run_sync(self._hub_directory.remove_ended_launches)
                for ended_launch_id in cached_launch_ids - live_launch_ids:
                    del self._handlers_by_launch_id[ended_launch_id]
                if live_launch_ids or self.viewers:
                    last_active_at = anyio.current_time()
            idle_timeout_seconds = (
                _ARMED_IDLE_TIMEOUT_SECONDS
                if self.intercepts.armed() or self.intercepts.held()
                else IDLE_TIMEOUT_SECONDS
            )
            if (
                anyio.current_time() - last_active_at >= idle_timeout_seconds
                and await anyio.to_thread.run_sync(self._remove_state_if_idle)
            ):
                return

    def _remove_state_if_idle(self) -> bool:
        """Delete the hub's files unless it has a viewer or live launch. Return whether it may exit."""
        if not self._hub_directory.path.exists():
            return True
        with self._hub_directory.lock_hubs():
            if is_idle := not (self.viewers or self._hub_directory.launches.list_alive()):
                self._hub_directory.remove_state()
            return is_idle

    def _find_launch_handler(self, launch_id: str) -> LaunchHandler | None:
        """Return the cached or new handler of `launch_id`, or None if that launch is not registered."""
        if launch_id not in self._handlers_by_launch_id and (
            registration := self._hub_directory.read_registration(launch_id)
        ):
            launch_directory = self._hub_directory.get_launch_directory(launch_id)
            self._handlers_by_launch_id[launch_id] = LaunchHandler(
                launch_directory, registration, self._history, self._recorder, self._on_warning
            )
        return self._handlers_by_launch_id.get(launch_id)


@asynccontextmanager
async def _serve_hub(
    hub_directory: HubDirectory,
    address: HubAddress,
    listener: socket.socket,
    dashboard: DashboardHandler,
    on_warning: Callable[[str], None] | None,
) -> AsyncIterator[_HubState]:
    """Serve the relay, the intercept RPC and the dashboard on `listener` during the context."""
    with closing(History.open(hub_directory.history_directory)) as history:
        async with open_recorder() as recorder:
            hub_state = _HubState(hub_directory, address, history, recorder, on_warning)
            router = DashboardRouter(
                address, history, hub_state.intercepts, hub_state.get_status, dashboard, hub_state.viewers
            )
            async with open_relay(
                hub_state.find_token_binding,
                PassThrough.build_rejection,
                token_in_path=True,
                ca_files=get_ca_files(os.environ),
                interceptor=HubInterceptor(hub_directory.history_directory),
            ) as relay_handler:

                async def route_request(raw_request: web.BaseRequest) -> web.StreamResponse:
                    if raw_request.raw_path.startswith(f"/{LAUNCH_TOKEN_PREFIX}"):
                        return await relay_handler(raw_request)
                    if raw_request.raw_path == INTERCEPT_RPC_PATH:
                        return await handle_intercept_rpc(raw_request, address, hub_state.intercepts)
                    return await router.handle_request(raw_request)

                with closing(router):
                    async with serve_http(route_request, listener):
                        yield hub_state


def run_in_background(arguments: Sequence[str], dashboard: DashboardHandler = serve_status_page) -> None:
    """Run the hub process that `launch` or `visit` started, until it is idle or gets SIGTERM or SIGINT.

    Args:
        arguments: The arguments that were appended to `hub_command`: the hub's state directory and the file
            descriptor of its listening socket.
        dashboard: The handler of authenticated dashboard requests. The default serves a status page.
    """
    logging.basicConfig(format="%(asctime)s %(message)s")
    hub_directory, listener = HubDirectory(Path(arguments[0])), socket.socket(fileno=int(arguments[1]))

    async def serve_until_idle(address: HubAddress) -> None:
        async with (
            _serve_hub(hub_directory, address, listener, dashboard, None) as hub_state,
            anyio.create_task_group() as task_group,
        ):

            async def cancel_on_signal() -> None:
                with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
                    await anext(signals)
                task_group.cancel_scope.cancel()

            task_group.start_soon(cancel_on_signal)
            await hub_state.wait_until_idle()
            task_group.cancel_scope.cancel()

    if address := hub_directory.read_address():
        anyio.run(serve_until_idle, address)


class Hub(Service):
    """A hub in the current process, which records every client that uses one of `base_urls`.

    Use it with `with` or `async with`. Entering it sets the attributes, and raises `RecordError` if the port,
    the history directory or a provider's base URL cannot be used.

    Args:
        port: The port on 127.0.0.1. 0 selects a free one, and None selects 5577 if that is free and otherwise
            any.
        home: The history directory. The default is the user's.
        keep_bodies: Whether to record text and bodies, in addition to counters, names and sizes.
        environment: The variables that set the providers' base URLs. The default is this process's.
        dashboard: The handler of authenticated dashboard requests. The default serves a status page.
        on_problem: Called with the message of the first recording failure. The default logs an error.

    Attributes:
        dashboard: The dashboard's login URL, which contains the read token.
        base_urls: The base URL for each agent, by name. They are the same in every run on the same port.
        intercepts: The hub's intercept controls.
    """

    dashboard: str
    base_urls: Mapping[str, str]
    intercepts: Intercepts

    def __init__(
        self,
        *,
        port: int | None = None,
        home: Path | None = None,
        keep_bodies: bool = True,
        environment: Mapping[str, str] = os.environ,
        dashboard: DashboardHandler = serve_status_page,
        on_problem: Callable[[str], None] | None = None,
    ) -> None:
        self._port = port
        self._history_directory = home or get_default_history_directory()
        self._keep_bodies = keep_bodies
        self._environment, self._dashboard_handler, self._on_warning = environment, dashboard, on_problem

    def write_redirect_page(self) -> Path:
        """Write an owner-only HTML page that redirects to `dashboard`.

        Open this file in a browser instead of the URL, because other users can read a process's arguments.

        Returns:
            The path of the page, which is deleted when the hub stops.
        """
        return self._hub_directory.write_redirect_page(self.dashboard)

    @asynccontextmanager
    async def _serve(self) -> AsyncIterator[None]:
        hub_directory = HubDirectory.from_name(self._history_directory, f"serve-{os.urandom(6).hex()}")
        routes = {
            agent.base_path: agent.get_default_route(self._environment)
            for agent in LAUNCHABLE_AGENTS.values()
        }
        with ExitStack() as stack:
            stack.callback(hub_directory.remove_state)
            try:
                with hub_directory.lock_hubs():
                    requested_port = DEFAULT_PORT if self._port is None else self._port
                    lock_fd, listener, address = hub_directory.acquire_hub_lock(
                        requested_port, fall_back_to_any_port=self._port is None
                    )
                    stack.callback(os.close, lock_fd)
                    stack.enter_context(listener)
                    validate_routes(routes, address.port)
                    token = self._load_or_create_launch_token()
                    registration = LaunchRegistration(
                        routes=routes, keep_bodies=self._keep_bodies, started_at=time.time()
                    )
                    stack.callback(
                        os.close, hub_directory.register_launch(derive_launch_id(token), registration)
                    )
            except OSError as error:
                raise build_directory_error(self._history_directory, error) from error
            self._hub_directory, self.dashboard = hub_directory, address.dashboard_url
            self.base_urls = {
                name: f"{address.url}/{token}{agent.base_path}" for name, agent in LAUNCHABLE_AGENTS.items()
            }
            async with _serve_hub(
                hub_directory, address, listener, self._dashboard_handler, self._on_warning
            ) as hub_state:
                self.intercepts = hub_state.intercepts
                yield

    def _load_or_create_launch_token(self) -> str:
        """Return the launch token in `serve-token`, saving a new one there if it is missing or invalid."""
        path = self._history_directory / "serve-token"
        with suppress(FileNotFoundError):
            if re.fullmatch(
                rf"{LAUNCH_TOKEN_PREFIX}[\w-]{{32}}", token := path.read_text("ascii", "replace").strip()
            ):
                return token
        write_atomically(path, (token := generate_launch_token()).encode())
        return token
