"""The values that the relay and the transcript importers pass to the history.

Adding the same observation twice is idempotent.
"""

from collections.abc import Mapping, Sequence

import attrs

from .quota import Quota
from .turn import ToolResult, Turn

__all__ = ["Bodies", "Observation", "Quota", "Title"]


@attrs.frozen(kw_only=True)
class Title:
    """A candidate title for a session.

    Attributes:
        session_id: The session that the title describes.
        text: The title, not yet redacted or truncated.
        is_given: Whether the user or the model set the title explicitly. An explicit title takes precedence
            over one derived from the first prompt.
    """

    session_id: str
    text: str
    is_given: bool = False


@attrs.frozen(kw_only=True)
class Bodies:
    """The request and response of one exchange, with any content encoding removed.

    The history redacts them before storing them.

    Attributes:
        request: The request body, as sent to the provider.
        response: The response body.
        request_headers: The request's HTTP headers.
        response_headers: The response's HTTP headers.
        timeline: Pairs of the seconds since the request and the response bytes received by then.
        original_request: The body that the agent wrote, if the user edited it before it was sent. None if the
            request was not edited.
    """

    request: bytes = attrs.field(repr=False)
    response: bytes = attrs.field(repr=False)
    request_headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    response_headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    timeline: Sequence[tuple[float, int]] = ()
    original_request: bytes | None = attrs.field(default=None, repr=False)


@attrs.frozen(kw_only=True)
class Observation:
    """A batch of data extracted from one exchange or from part of a transcript.

    Attributes:
        turns: The provider responses.
        results: The outcomes of tool calls, which may belong to earlier turns.
        titles: Candidate session titles.
        quotas: Samples of the account's usage windows.
        rate_limited: The session id and Unix timestamp of each HTTP 429 response. A 429 is not a turn.
        bodies: The bodies of the exchange, or None if they were not captured. They are stored only if `turns`
            has exactly one item.
        credentials: The API keys and tokens that the request carried. They are redacted from all text before
            it is stored.
    """

    turns: Sequence[Turn] = ()
    results: Sequence[ToolResult] = ()
    titles: Sequence[Title] = ()
    quotas: Sequence[Quota] = ()
    rate_limited: Sequence[tuple[str, float]] = ()
    bodies: Bodies | None = None
    credentials: Sequence[bytes] = attrs.field(default=(), repr=False)
