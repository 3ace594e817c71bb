"""Inbound request handling before the gate: the Host check, token extraction and body reading."""

import hmac
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Final, NoReturn

import anyio
from aiohttp import web

from ..wire import TooLarge
from ._http import Request, parse_bearer_token
from ._protocols import RelayFailure

_UPLOAD_TIMEOUT_SECONDS: Final = 120
# Any port matches, because a tunnel changes it. A web page cannot forge the host name by DNS rebinding.
_LOOPBACK_HOST_PATTERN: Final = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)


def parse_request_head(raw_request: web.BaseRequest) -> Request:
    """Convert an aiohttp request to a `Request` without reading its body.

    Args:
        raw_request: The aiohttp request.

    Returns:
        The method, undecoded target and headers, with an empty body.
    """
    return Request(
        raw_request.method,
        raw_request.raw_path,
        {name.lower(): value for name, value in raw_request.headers.items()},
    )


def has_loopback_host(request: Request) -> bool:
    """Return whether the Host header names the loopback interface.

    Args:
        request: The client's request.

    Returns:
        True for `127.0.0.1`, `localhost` or `[::1]`, with any port.
    """
    return bool(_LOOPBACK_HOST_PATTERN.fullmatch(request.headers.get("host", "")))


def compare_tokens(provided_token: str, expected_token: str) -> bool:
    """Compare two tokens in constant time.

    Args:
        provided_token: The untrusted token from a client.
        expected_token: The valid token.

    Returns:
        True if the tokens are equal.
    """
    return hmac.compare_digest(provided_token.encode(errors="replace"), expected_token.encode())


def extract_token(request: Request, *, in_path: bool) -> tuple[str, Request]:
    """Return the client's token and the request to pass to the gate.

    With `in_path`, the token is the first path segment, which is removed from the target. Otherwise it is the
    bearer token or the `x-api-key` header. A missing token is an empty string.
    """
    headers = request.headers
    if in_path:
        provided_token, slash, path = request.target.removeprefix("/").partition("/")
        return provided_token, Request(request.method, slash + path, headers)
    return parse_bearer_token(headers) or headers.get("x-api-key", ""), request


class UploadError(Exception):
    """The request body could not be read. `Upload.failure` has the reason."""


class Upload:
    """A size-limited reader of a request body, which can be forwarded while it is being received.

    Async iteration yields the body's chunks and also buffers them. It raises `UploadError` if the body is too
    large, is incomplete or times out. A client that expects `100 Continue` is sent it when reading starts.

    Args:
        raw_request: The aiohttp request whose body is read.
        limit_bytes: The maximum body size.

    Attributes:
        limit_bytes: The maximum body size.
        failure: The reason why reading failed, or None if it has not failed.
    """

    def __init__(self, raw_request: web.BaseRequest, limit_bytes: int) -> None:
        self._raw_request, self.limit_bytes = raw_request, limit_bytes
        self._chunks: list[bytes] = []
        self._received_bytes, self._waited_seconds = 0, 0.0
        self.failure: RelayFailure | None = None

    @property
    def max_memory_bytes(self) -> int:
        """The upper bound on the buffered size, which is 0 if `content-length` exceeds the limit."""
        content_length = self._raw_request.content_length
        if content_length is None:
            return self.limit_bytes if self._raw_request.body_exists else 0
        return content_length if content_length <= self.limit_bytes else 0

    @property
    def can_stream(self) -> bool:
        """Whether part of the body is outstanding and its `content-length` is within the limit."""
        return (
            not self._raw_request.content.is_eof()
            and 0 < (self._raw_request.content_length or 0) <= self.limit_bytes
        )

    @property
    def is_complete(self) -> bool:
        """Whether the number of bytes read equals `content-length`."""
        return self._received_bytes == self._raw_request.content_length

    def get_received_body(self) -> bytes:
        """Join the buffered chunks.

        Returns:
            The part of the body that has been read so far.
        """
        self._chunks = [b"".join(self._chunks)]
        return self._chunks[0]

    async def read(self) -> bytes | RelayFailure:
        """Read the rest of the body.

        Returns:
            The complete body, or the failure that ended reading.
        """
        with suppress(UploadError):
            async for _ in self:
                pass
        return self.failure or self.get_received_body()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        raw_request = self._raw_request
        self._check_size(raw_request.content_length or 0)
        if raw_request.headers.get("expect", "").lower() == "100-continue" and raw_request.transport:
            raw_request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while chunk := await self._read_chunk():
            self._chunks.append(chunk)
            self._received_bytes += len(chunk)
            self._check_size(self._received_bytes)
            yield chunk

    async def _read_chunk(self) -> bytes:
        """Return the next chunk, or empty bytes at the end of the body."""
        content = self._raw_request.content
        try:
            if (chunk := content.read_nowait()) or content.is_eof():
                return chunk
            # The timeout covers only the wait for the client, not backpressure from a slow provider.
            wait_started_at = anyio.current_time()
            with anyio.fail_after(_UPLOAD_TIMEOUT_SECONDS - self._waited_seconds):
                chunk = await content.readany()
            self._waited_seconds += anyio.current_time() - wait_started_at
            return chunk
        except OSError, web.RequestPayloadError:
            self._raise_failure(RelayFailure("bad_body", "the request body is incomplete or timed out"))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self.limit_bytes:
            self._raise_failure(RelayFailure("too_large", str(TooLarge("the body", self.limit_bytes))))

    def _raise_failure(self, failure: RelayFailure) -> NoReturn:
        """Save `failure` as the attribute `failure`, and raise `UploadError`."""
        self.failure = failure
        raise UploadError
