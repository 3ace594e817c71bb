"""The aiohttp server that runs a request handler on a loopback port or an existing socket."""

import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Final

import anyio
import msgspec
from aiohttp import web

RequestHandler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Codex sends turn metadata in a header, which can exceed aiohttp's default limit of 8 KB.
_MAX_HEADER_BYTES: Final = 64 * 1024
_KEEPALIVE_TIMEOUT_SECONDS: Final = 400
_LISTEN_BACKLOG: Final = 1024
# aiohttp responds to malformed HTTP itself, and by default logs a traceback for each such request.
_protocol_logger: Final = logging.Logger("ccxray_core.relay.protocol", logging.CRITICAL)


@asynccontextmanager
async def serve_http(
    handler: RequestHandler,
    port: int | socket.socket = 0,
    *,
    ssl_context: ssl.SSLContext | None = None,
    drain_seconds: float = 0.05,
) -> AsyncIterator[int]:
    """Serve HTTP for the duration of the context. A client's disconnection cancels its handler.

    Args:
        handler: The coroutine function that handles each request.
        port: A port on 127.0.0.1 (0 selects a free one), or a bound socket.
        ssl_context: The server's TLS context, or None for plain HTTP.
        drain_seconds: The time that in-flight requests get on exit, when no new ones are accepted.

    Yields:
        The bound port.

    Raises:
        OSError: `port` cannot be bound.
    """
    server = web.Server(
        handler,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        logger=_protocol_logger,
        keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS,
        max_field_size=_MAX_HEADER_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=drain_seconds)
    await runner.setup()
    try:
        if isinstance(port, socket.socket):
            await web.SockSite(runner, port, backlog=_LISTEN_BACKLOG, ssl_context=ssl_context).start()
        else:
            await web.TCPSite(
                runner, "127.0.0.1", port, backlog=_LISTEN_BACKLOG, ssl_context=ssl_context
            ).start()
        yield runner.addresses[0][1]
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


def build_json_response(value: object, status: int = 200) -> web.Response:
    """Build a JSON response for a request handler.

    Args:
        value: The body, which may be any value that msgspec can encode.
        status: The HTTP status code.

    Returns:
        The response.
    """
    return web.Response(status=status, body=msgspec.json.encode(value), content_type="application/json")
