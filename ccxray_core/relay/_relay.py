"""The relay's entry points: a request handler, a loopback server and the public `Relay` service."""

import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Final

import anyio
import httpx
from aiohttp import web

from ..clock import SYSTEM_CLOCK, Clock
from ..observation import Observation
from ..service import Service
from ..turn import Turn
from ._capacity import CapacityTracker, raise_open_file_limit
from ._client import open_upstream_client
from ._exchange import Exchange, RelayConfig, TokenBinding
from ._http import Request, Response
from ._http_server import RequestHandler, serve_http
from ._inbound import compare_tokens
from ._protocols import Gate, Interceptor, PassThrough, RelayFailure
from ._recorder import RecorderHandle, open_recorder

DISCONNECT_GRACE_SECONDS: Final = 120
SHUTDOWN_TIMEOUT_SECONDS: Final = 10
_MAX_REPORTED_TURN_KEYS: Final = 256


@asynccontextmanager
async def open_relay(
    find_token_binding: Callable[[str], TokenBinding | None],
    build_rejection: Callable[[Request, RelayFailure], Response],
    *,
    token_in_path: bool = False,
    allow_any_host: bool = False,
    client: httpx.AsyncClient | None = None,
    ca_files: Sequence[str] = (),
    clock: Clock = SYSTEM_CLOCK,
    disconnect_grace_seconds: float = DISCONNECT_GRACE_SECONDS,
    interceptor: Interceptor | None = None,
) -> AsyncIterator[RequestHandler]:
    """Create the relay as a request handler for `serve_http`, with any number of tokens.

    Entering raises the process's soft limit on open files, and exiting does not restore it. On exit,
    in-flight exchanges get at most `SHUTDOWN_TIMEOUT_SECONDS` to finish.

    Args:
        find_token_binding: Returns the gate and recorder handle of a token, or None if it is invalid.
        build_rejection: Builds the error response for a request that the relay itself rejects.
        token_in_path: Whether the token is the first path segment instead of the API key.
        allow_any_host: Whether to skip the Host check. It is for a server behind TLS, which a web page cannot
            reach by DNS rebinding.
        client: The HTTP client for provider requests, or None for the relay's own transports.
        ca_files: Paths of additional trusted CA certificates. They are ignored if `client` is set.
        clock: The source of the timestamps and durations of captures.
        disconnect_grace_seconds: How long a gated response is still read after its client disconnects.
        interceptor: The hook that reviews model requests before the gate, if any.

    Yields:
        The request handler.
    """
    raise_open_file_limit()
    async with (
        open_upstream_client(client, ca_files=ca_files) as upstream,
        anyio.create_task_group() as task_group,
    ):
        config = RelayConfig(
            find_token_binding=find_token_binding,
            build_rejection=build_rejection,
            upstream=upstream,
            capacity=CapacityTracker(),
            token_in_path=token_in_path,
            allow_any_host=allow_any_host,
            clock=clock,
            disconnect_grace_seconds=disconnect_grace_seconds,
            interceptor=interceptor,
        )

        async def handle_request(raw_request: web.BaseRequest) -> web.StreamResponse:
            exchange = Exchange(raw_request, config)
            task_group.start_soon(exchange.run)
            try:
                await exchange.completed.wait()
            except anyio.get_cancelled_exc_class():
                exchange.handle_disconnect()
                raise
            return exchange.response

        yield handle_request
        task_group.cancel_scope.deadline = anyio.current_time() + SHUTDOWN_TIMEOUT_SECONDS


@asynccontextmanager
async def serve_relay(
    gate: Gate | PassThrough,
    *,
    token: str,
    token_in_path: bool = False,
    port: int = 0,
    client: httpx.AsyncClient | None = None,
    clock: Clock = SYSTEM_CLOCK,
    on_observation: Callable[[Observation], None] | None = None,
    on_warning: Callable[[str], None] | None = None,
    disconnect_grace_seconds: float = DISCONNECT_GRACE_SECONDS,
    interceptor: Interceptor | None = None,
) -> AsyncIterator[int]:
    """Serve a relay with a single token on a loopback port for the duration of the context.

    On exit, in-flight exchanges get at most `SHUTDOWN_TIMEOUT_SECONDS` to finish.

    Args:
        gate: The admission control, or a `PassThrough` for none.
        token: The token that clients must send.
        token_in_path: Whether the token is the first path segment instead of the API key. Use it when clients
            send the provider's own key.
        port: The port on 127.0.0.1. 0 selects a free one.
        client: The HTTP client for provider requests, or None for the relay's own transports.
        clock: The source of the timestamps and durations of captures.
        on_observation: Called on the recording thread with each observation. None disables recording.
        on_warning: Called with the message of the first recording failure.
        disconnect_grace_seconds: How long a gated response is still read after its client disconnects.
        interceptor: The hook that reviews model requests before the gate, if any.

    Yields:
        The bound port.

    Raises:
        OSError: `port` cannot be bound.
    """
    async with open_recorder() as recorder:
        token_binding = TokenBinding(
            gate, RecorderHandle(recorder, on_observation, on_warning) if on_observation else None
        )
        async with (
            open_relay(
                lambda provided_token: token_binding if compare_tokens(provided_token, token) else None,
                gate.build_rejection,
                token_in_path=token_in_path,
                client=client,
                clock=clock,
                disconnect_grace_seconds=disconnect_grace_seconds,
                interceptor=interceptor,
            ) as handler,
            serve_http(handler, port) as bound_port,
        ):
            yield bound_port


class Relay(Service):
    """A loopback reverse proxy with no budget, which reports each turn that passes through it.

    Use it with `with` or `async with`, and give clients `url` in place of `origin`. The callbacks run on a
    background thread shortly after each response, and have run for every response when the block ends. The
    first exception from a callback is logged, and none reaches the client. Starting the relay may raise the
    process's soft limit on open files.

    Args:
        origin: The provider's base URL, which is prepended to each request path.
        port: The port on 127.0.0.1. 0 selects a free one.
        on_turn: Called once with each turn.
        on_observation: Called with everything that was parsed from an exchange, in the form that
            `History.add` accepts.

    Attributes:
        url: The base URL for clients, which contains a random token. It is set when the relay starts.
    """

    url: str

    def __init__(
        self,
        origin: str,
        *,
        port: int = 0,
        on_turn: Callable[[Turn], None] | None = None,
        on_observation: Callable[[Observation], object] | None = None,
    ) -> None:
        self._gate, self._port = PassThrough(origin), port
        self._on_turn, self._on_observation = on_turn, on_observation
        self._reported_turn_keys: deque[tuple[str | None, float | None]] = deque(
            maxlen=_MAX_REPORTED_TURN_KEYS
        )

    def _dispatch_observation(self, observation: Observation) -> None:
        """Pass `observation` to `on_observation`, and each of its new turns to `on_turn`."""
        if self._on_observation:
            self._on_observation(observation)
        for turn in observation.turns:
            # A turn that ends before its session is identified is observed a second time afterwards.
            if (
                self._on_turn
                and (turn_key := (turn.response_id, turn.started_at)) not in self._reported_turn_keys
            ):
                self._reported_turn_keys.append(turn_key)
                self._on_turn(turn)

    @asynccontextmanager
    async def _serve(self) -> AsyncIterator[None]:
        token = secrets.token_urlsafe(24)
        on_observation = self._dispatch_observation if self._on_turn or self._on_observation else None
        async with serve_relay(
            self._gate, token=token, token_in_path=True, port=self._port, on_observation=on_observation
        ) as port:
            self.url = f"http://127.0.0.1:{port}/{token}"
            yield
