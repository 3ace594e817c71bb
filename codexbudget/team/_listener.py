"""The coordinator's listening socket, which caps unauthenticated connections and closes all on exit."""

import socket
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Final

import anyio
from aiohttp import web
from anyio.abc import TaskGroup

from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code, Refused

MAX_UNAUTHENTICATED_CONNECTIONS: Final = 1024
"""The cap on connections that have sent no valid token. The relay's open-file limit allows for them."""
_CLOSE_TIMEOUT_SECONDS: Final = 2


class Listener(socket.socket):
    """A listening socket that tracks its accepted connections, and which of them are unauthenticated."""

    def __init__(self, bound_socket: socket.socket) -> None:
        super().__init__(fileno=bound_socket.detach())
        self._connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._unauthenticated_by_fd: dict[int, tuple[weakref.ref[socket.socket], str]] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        """Accept a connection as unauthenticated, and evict another if that exceeds the cap."""
        connection, address = super().accept()
        self._connections.add(connection)
        self._unauthenticated_by_fd.pop(connection.fileno(), None)
        self._unauthenticated_by_fd[connection.fileno()] = weakref.ref(connection), address[0]
        if len(self._unauthenticated_by_fd) > MAX_UNAUTHENTICATED_CONNECTIONS:
            self._evict_unauthenticated()
        return connection, address

    def mark_authenticated(self, raw_request: web.BaseRequest) -> None:
        """Exempt the connection of `raw_request` from eviction, because it sent a member's token."""
        if raw_request.transport and (connection := raw_request.transport.get_extra_info("socket")):
            self._unauthenticated_by_fd.pop(connection.fileno(), None)

    def _evict_unauthenticated(self) -> None:
        """Stop tracking closed connections and, if the cap is still exceeded, shut one connection down.

        That is the oldest one of the address with the most unauthenticated connections. Refusing the newest
        connection instead would let idle connections lock members out.
        """
        open_by_fd = {
            fd: (connection, host)
            for fd, (reference, host) in self._unauthenticated_by_fd.items()
            if (connection := reference()) and connection.fileno() == fd
        }
        self._unauthenticated_by_fd = {fd: self._unauthenticated_by_fd[fd] for fd in open_by_fd}
        if len(open_by_fd) > MAX_UNAUTHENTICATED_CONNECTIONS:
            ((busiest_host, _),) = Counter(host for _, host in open_by_fd.values()).most_common(1)
            oldest_fd = next(fd for fd, (_, host) in open_by_fd.items() if host == busiest_host)
            del self._unauthenticated_by_fd[oldest_fd]
            _shut_down_socket(open_by_fd[oldest_fd][0])

    def list_open_connections(self) -> list[socket.socket]:
        return [connection for connection in self._connections if connection.fileno() != -1]

    def shut_down_connections(self) -> None:
        for connection in self.list_open_connections():
            _shut_down_socket(connection)

    async def wait_until_connections_close(self) -> None:
        """Wait up to `_CLOSE_TIMEOUT_SECONDS` for every connection to close, even if cancelled."""
        with anyio.move_on_after(_CLOSE_TIMEOUT_SECONDS, shield=True):
            while self.list_open_connections():
                await anyio.sleep(0.005)


def _shut_down_socket(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@asynccontextmanager
async def open_listener(host: str, port: int) -> AsyncIterator[Listener]:
    """Yield a `Listener` on `host` and `port`, and shut down its remaining connections on exit."""
    try:
        bound_socket = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, UnicodeError, TypeError) as error:
        message = f"{escape_for_display(host)}:{port} cannot be used: {str(error).partition(' (while')[0]}."
        next_step = "Pass one of this machine's addresses and a free port."
        raise BudgetError(Code.BAD_ARGUMENT, message, next_step) from error
    with Listener(bound_socket) as listener:
        try:
            yield listener
        finally:
            # The HTTP server does not wait for a TLS connection to flush its last bytes and close.
            await listener.wait_until_connections_close()
            listener.shut_down_connections()
            await listener.wait_until_connections_close()


_UPLOAD_GRACE_SECONDS: Final = 10


class GracefulShutdown:
    """Tracks in-flight requests and, once shutdown begins, refuses new ones and enforces a deadline."""

    def __init__(self, listener: Listener, drain_seconds: float) -> None:
        self._listener, self._drain_seconds, self.has_begun = listener, drain_seconds, False
        self._in_flight_requests: dict[int, web.BaseRequest] = {}

    @contextmanager
    def track_request(self, raw_request: web.BaseRequest) -> Iterator[None]:
        """Track `raw_request` during the context, or raise `Refused` if shutdown has begun."""
        if self.has_begun:
            raise Refused(Code.COORDINATOR_UNREACHABLE, "The team's coordinator is stopping.", "Try again.")
        self._in_flight_requests[id(raw_request)] = raw_request
        try:
            yield
        finally:
            del self._in_flight_requests[id(raw_request)]

    async def begin_shutdown(self, task_group: TaskGroup) -> None:
        """Start the deadline in `task_group`, wait briefly for incomplete uploads, then abort them.

        Call this before the HTTP server stops, because a stopping server no longer reads request bodies.
        """
        self.has_begun = True
        task_group.start_soon(self._disconnect_at_deadline)
        with anyio.move_on_after(min(_UPLOAD_GRACE_SECONDS, self._drain_seconds)):
            while self._list_incomplete_uploads():
                await anyio.sleep(0.01)
        for raw_request in self._list_incomplete_uploads():
            if raw_request.transport is not None:
                raw_request.transport.abort()

    async def _disconnect_at_deadline(self) -> None:
        # The deadline is enforced here, because aiohttp waits for up to twice its `shutdown_timeout`.
        await anyio.sleep(self._drain_seconds)
        self._listener.shut_down_connections()

    def _list_incomplete_uploads(self) -> list[web.BaseRequest]:
        return [
            raw_request
            for raw_request in self._in_flight_requests.values()
            if not raw_request.content.is_eof()
        ]
