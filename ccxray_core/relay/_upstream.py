"""Outbound HTTP and WebSocket connections. Errors of httpx and aiohttp become `UpstreamError`."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property, lru_cache, partial
from typing import Final, Self

import aiohttp
import anyio
import httpx

from ..text import escape_for_display
from ..wire import MAX_BODY_BYTES, MAX_CAPTURE_BYTES
from ._http import Request, Response
from ._transport import Transport

_CONNECT_TIMEOUT_SECONDS: Final = 20
# A model may reason for minutes without sending data, so only the caller's deadline bounds a read.
_TIMEOUT_EXTENSIONS: Final = {"timeout": httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS).as_dict()}
_DEFLATE_WINDOW_BITS: Final = 15
_URL_CACHE_SIZE: Final = 64
_WRITE_CHUNK_BYTES: Final = 1024 * 1024


class UpstreamError(Exception):
    """An outbound request failed, or its response could not be read.

    Args:
        detail: The cause, which becomes the exception's text.
        was_sent: False only if it is certain that the server never received the request.

    Attributes:
        was_sent: Whether the server may have received the request.
    """

    def __init__(self, detail: str, *, was_sent: bool) -> None:
        super().__init__(detail)
        self.was_sent = was_sent


class StreamingResponse:
    """An upstream response whose body has not been read yet.

    Args:
        response: The httpx response, opened in streaming mode.

    Attributes:
        status: The HTTP status code.
    """

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        self.status = response.status_code

    @cached_property
    def headers(self) -> Mapping[str, str]:
        """The headers of the decoded body, by lowercase name and without `content-encoding`."""
        return {name: value for name, value in self._response.headers.items() if name != "content-encoding"}

    @property
    def is_event_stream(self) -> bool:
        """Whether the response is a server-sent event stream with status 200."""
        return self.status == 200 and "text/event-stream" in self.headers.get("content-type", "").lower()

    def get_raw_headers(self) -> list[tuple[str, str]]:
        """Return the header pairs as received, including repeated headers and `content-encoding`."""
        return self._response.headers.multi_items()

    def iter_raw_chunks(self) -> AsyncIterator[bytes]:
        """Iterate over the body as received, with any content encoding still applied."""
        return self._response.aiter_raw()

    def iter_decoded_chunks(self) -> AsyncIterator[bytes]:
        """Iterate over the body with its content encoding removed."""
        response = self._response
        return response.aiter_bytes() if "content-encoding" in response.headers else response.aiter_raw()

    async def read(self) -> bytes:
        """Read the rest of the body.

        Returns:
            The decoded body.

        Raises:
            UpstreamError: The decoded body exceeds `MAX_BODY_BYTES`.
        """
        body = bytearray()
        async for chunk in self.iter_decoded_chunks():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise UpstreamError(f"the response body exceeds {MAX_BODY_BYTES:,} bytes", was_sent=True)
        return bytes(body)


class UpstreamClient:
    """An HTTP and WebSocket client that sends each request once, with no retries and no redirects.

    `open_upstream_client` creates one.

    Args:
        transport: The connection pools, with their TLS and proxy configuration.
        client: A caller's client that sends HTTP requests in place of `transport`, if any.
    """

    def __init__(self, transport: Transport, client: httpx.AsyncClient | None = None) -> None:
        self._transport = transport
        # `transport` is called directly, because the cookie, redirect and logging layers of an httpx client
        # only add latency.
        self._send = (
            partial(client.send, stream=True, follow_redirects=False)
            if client
            else transport.handle_async_request
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the pooled connections. A caller's own client stays open."""
        await self._transport.aclose()

    @asynccontextmanager
    async def stream_response(
        self,
        request: Request,
        *,
        allow_compression: bool = False,
        body_stream: AsyncIterable[bytes] | None = None,
    ) -> AsyncIterator[StreamingResponse]:
        """Send `request` and keep its response open for the duration of the context.

        Args:
            request: The request, with a full URL as its `target`.
            allow_compression: Whether to keep the request's `accept-encoding` instead of sending `identity`.
            body_stream: Chunks to send in place of `request.body`. The headers must then have
                `content-length`.

        Yields:
            The response, with its body unread.

        Raises:
            UpstreamError: Sending the request or reading the response fails.
        """
        encoding_header = {} if allow_compression else {"accept-encoding": "identity"}
        is_large_body = len(request.body) > _WRITE_CHUNK_BYTES
        length_header = {"content-length": str(len(request.body))} if is_large_body else {}
        content = body_stream or (_iter_body_chunks(request.body) if is_large_body else request.body)
        headers = [
            (name.encode(), value.encode(errors="surrogateescape"))
            for name, value in {**request.headers, **encoding_header, **length_header}.items()
        ]
        with _translate_errors():
            outbound = httpx.Request(
                request.method,
                _parse_url(request.target),
                headers=headers,
                content=content,
                extensions=_TIMEOUT_EXTENSIONS,
            )
            response = await self._send(outbound)
            try:
                yield StreamingResponse(response)
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()

    async def fetch_response(self, request: Request) -> Response:
        """Send `request` and read its complete response.

        Args:
            request: The request, with a full URL as its `target`.

        Returns:
            The response with its decoded body, whatever its status.

        Raises:
            UpstreamError: The exchange fails, or the body exceeds `MAX_BODY_BYTES`.
        """
        async with self.stream_response(request) as response:
            return Response(response.status, response.headers, await response.read())

    @asynccontextmanager
    async def open_websocket(
        self, request: Request
    ) -> AsyncIterator[tuple[Response, aiohttp.ClientWebSocketResponse | None]]:
        """Open a WebSocket for the duration of the context. It uses aiohttp, as httpx has no WebSocket.

        Args:
            request: The handshake request, with a full URL as its `target`.

        Yields:
            The handshake response, and the WebSocket or None if the server rejected the handshake.

        Raises:
            UpstreamError: The connection fails or the handshake is invalid.
        """
        handshake_responses: list[Response] = []

        async def capture_handshake_response(
            handshake_request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            response = await send(handshake_request)
            headers = {name.lower(): value for name, value in response.headers.items()}
            handshake_responses.append(
                Response(response.status, headers, b"" if response.status == 101 else await response.read())
            )
            if response.status != 101:
                # Stop here, because aiohttp would discard the body or follow a redirect.
                raise _HandshakeRejected
            return response

        headers = {
            name: value for name, value in request.headers.items() if not name.startswith("sec-websocket-")
        }
        requested_protocols = request.headers.get("sec-websocket-protocol", "")
        async with aiohttp.ClientSession(
            middlewares=[capture_handshake_response],
            skip_auto_headers=("user-agent", "accept", "accept-encoding"),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_SECONDS),
        ) as session:
            websocket = None
            with _translate_errors(), suppress(_HandshakeRejected):
                url = _parse_url(request.target)
                websocket = await session.ws_connect(
                    request.target,
                    headers=headers,
                    protocols=requested_protocols.replace(",", " ").split(),
                    autoping=False,
                    compress=_DEFLATE_WINDOW_BITS if "sec-websocket-extensions" in request.headers else 0,
                    max_msg_size=MAX_CAPTURE_BYTES,
                    proxy=self._transport.get_proxy_url(url),
                    ssl=await self._transport.load_ssl_context(url),
                )
            yield handshake_responses[-1], websocket


class _HandshakeRejected(Exception):
    """The response to a WebSocket handshake has a status other than 101."""


@lru_cache(_URL_CACHE_SIZE)
def _parse_url(target: str) -> httpx.URL:
    return httpx.URL(target)


async def _iter_body_chunks(body: bytes) -> AsyncIterator[bytes]:
    """Yield `body` in chunks, because encrypting a large body at once would block the event loop."""
    for start in range(0, len(body), _WRITE_CHUNK_BYTES):
        yield body[start : start + _WRITE_CHUNK_BYTES]


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Re-raise httpx and aiohttp errors as `UpstreamError`."""
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, aiohttp.ClientError) as error:
        was_closed_early = isinstance(
            error.__cause__, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError
        )
        detail = (
            "the connection closed early"
            if was_closed_early
            else escape_for_display(str(error) or type(error).__name__)
        )
        raise UpstreamError(detail, was_sent=_may_have_been_sent(error)) from error


def _may_have_been_sent(error: BaseException) -> bool:
    """Return False only if `error` shows that no connection to the server was established."""
    # The aiohttp transport reports a connection lost after sending as a ConnectError too.
    if isinstance(cause := error.__cause__, aiohttp.ClientError):
        connect_error_types = (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
        )
        return not isinstance(cause, connect_error_types)
    return not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.InvalidURL)
