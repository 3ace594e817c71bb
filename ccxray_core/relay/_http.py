"""Immutable HTTP request and response values. Header names are lowercase."""

from collections.abc import Iterable, Mapping
from typing import Final

import attrs

_HOP_BY_HOP_HEADERS: Final = frozenset(
    {
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)


@attrs.frozen
class Request:
    """An HTTP request with a buffered body.

    Attributes:
        method: The HTTP method.
        target: The path and query of a client's request, or the full URL of a request to a provider.
        headers: The header values by lowercase name.
        body: The body, with any content encoding still applied. It is empty until it has been read.
    """

    method: str
    target: str
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: bytes = attrs.field(default=b"", repr=False)

    @property
    def is_websocket_upgrade(self) -> bool:
        """Whether the request is a WebSocket handshake."""
        return self.headers.get("upgrade", "").lower() == "websocket"


@attrs.frozen
class Response:
    """An HTTP response with a buffered body.

    Attributes:
        status: The HTTP status code.
        headers: The header values by lowercase name.
        body: The complete body.
    """

    status: int
    headers: Mapping[str, str]
    body: bytes = attrs.field(repr=False)


def remove_hop_by_hop_header_pairs(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the end-to-end `headers` of a response that is forwarded byte for byte.

    Repeated headers are preserved, and so is `content-length`, because the body does not change.
    """
    return [
        (name, value)
        for name, value in headers
        if name == "content-length" or name not in _HOP_BY_HOP_HEADERS
    ]


def remove_hop_by_hop_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Remove the headers that apply to a single connection, including `host` and `content-length`.

    Args:
        headers: The header values by lowercase name.

    Returns:
        A new dictionary of the end-to-end headers.
    """
    return {name: value for name, value in headers.items() if name not in _HOP_BY_HOP_HEADERS}


def parse_bearer_token(headers: Mapping[str, str]) -> str:
    """Extract the bearer token of a request. The scheme's name is case-insensitive.

    Args:
        headers: The header values by lowercase name.

    Returns:
        The token, or an empty string if `authorization` is missing or has another scheme.
    """
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else ""
