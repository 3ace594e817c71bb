"""Detection of a request's API, and selection of the response parser for each API."""

from collections.abc import Callable
from typing import Final, Literal

from ..turn import Turn
from ._chat import ChatStream, parse_completion, parse_embeddings
from ._messages import MessagesStream, parse_message
from ._responses import ResponsesStream, parse_response
from ._streams import StreamParser

Api = Literal["messages", "responses", "chat", "embeddings"]
"""A provider API that is parsed."""

_PATH_SUFFIXES: Final[dict[Api, tuple[str, ...]]] = {
    "responses": ("/responses", "/responses/compact"),
    "messages": ("/v1/messages",),
    "chat": ("/chat/completions",),
    "embeddings": ("/embeddings",),
}
_BODY_PARSERS: Final[dict[Api | None, Callable[[bytes], Turn]]] = {
    "messages": parse_message,
    "chat": parse_completion,
    "embeddings": parse_embeddings,
}
_STREAM_PARSERS: Final[dict[Api | None, Callable[[], StreamParser]]] = {
    "messages": MessagesStream,
    "chat": ChatStream,
}


def detect_api(method: str, path: str) -> Api | None:
    """Identify the inference API that an HTTP request calls.

    Args:
        method: The HTTP method, in upper case.
        path: The request path. A query string and trailing slashes are ignored.

    Returns:
        The API, or `None` if the request runs no model, as when it counts tokens or lists models.
    """
    path = path.partition("?")[0].rstrip("/")
    return next(
        (api for api, suffixes in _PATH_SUFFIXES.items() if method == "POST" and path.endswith(suffixes)),
        None,
    )


def parse_response_body(api: Api | None, body: bytes) -> Turn:
    """Parse the body of a non-streaming response.

    Args:
        api: The API that was called. `None` selects the Responses API.
        body: The decompressed JSON body.

    Returns:
        The turn. Missing or malformed fields are `None`.
    """
    return _BODY_PARSERS.get(api, parse_response)(body)


def create_stream_parser(api: Api | None) -> StreamParser:
    """Create an incremental parser for one streaming response.

    Args:
        api: The API that was called.

    Returns:
        A Messages or Chat Completions parser for those APIs, and otherwise a Responses parser.
    """
    return _STREAM_PARSERS.get(api, ResponsesStream)()
