"""The `Gate` protocol, through which the relay delegates the admission of a request, and its values.

A gate either responds to a request itself or returns an `AdmittedRequest`. The relay calls `finish` on every
`AdmittedRequest`, on every code path, before the client receives the response's terminal event.
"""

from collections.abc import Callable, Mapping
from typing import Literal, Protocol

import attrs

from ..agents import Agent, detect_agent
from ..turn import Turn
from ..wire import READABLE_ENCODINGS, Api
from ._http import Request, Response, remove_hop_by_hop_headers

RelayFailureKind = Literal[
    "foreign_host",
    "bad_token",
    "upgrade",
    "no_route",
    "too_large",
    "bad_body",
    "busy",
    "rejected",
    "unreachable",
    "cut_off",
    "internal",
]

_HTTP_STATUS_BY_KIND: dict[RelayFailureKind, int] = {
    "foreign_host": 403,
    "bad_token": 401,
    "upgrade": 426,
    "no_route": 404,
    "too_large": 413,
    "bad_body": 400,
    "busy": 503,
    # 402 is the only status after which Claude Code neither retries nor switches models.
    "rejected": 402,
    "unreachable": 502,
    "cut_off": 502,
    "internal": 500,
}


@attrs.frozen
class RelayFailure:
    """The reason why the relay could not accept a request or deliver its response.

    Attributes:
        kind: The category, which determines the HTTP status.
        detail: The cause, as text for the client's error message.
    """

    kind: RelayFailureKind
    detail: str

    def to_response(self, request: Request) -> Response:
        """Build the error response in the format of the agent that sent `request`.

        Args:
            request: The client's request, whose headers identify the agent.

        Returns:
            The error response. A `rejected` failure also has `x-should-retry: false`.
        """
        agent = detect_agent(request.headers)
        status, content_type, body = agent.build_rejection(
            _HTTP_STATUS_BY_KIND[self.kind], self.kind, self.detail
        )
        retry_headers = {"x-should-retry": "false"} if self.kind == "rejected" else {}
        return Response(status, {"content-type": content_type, **retry_headers}, body)


@attrs.frozen(kw_only=True)
class UpstreamResult:
    """The result of sending an admitted request to the provider.

    Attributes:
        was_sent: False only if it is certain that the provider never received the request.
        status: The provider's HTTP status, or None if no response headers arrived.
        turn: What was parsed from the response, including any usage.
        failure: The reason why the response is missing or incomplete, or None if it is complete.
    """

    was_sent: bool
    status: int | None
    turn: Turn
    failure: RelayFailure | None


class AdmittedRequest:
    """A request that a gate allows the relay to send, with hooks for its response.

    The default hooks only remove hop-by-hop headers. A gate overrides the hooks that it needs.

    Args:
        inbound: The request as the gate received it.
        outbound: The request to send, with the provider's full URL as its `target`.
        timeout_seconds: The time allowed for sending `outbound` and receiving the complete response.

    Attributes:
        inbound: The request as the gate received it.
        outbound: The request to send.
        timeout_seconds: The time allowed for the exchange with the provider.
    """

    def __init__(self, inbound: Request, outbound: Request, timeout_seconds: float = float("inf")) -> None:
        self.inbound, self.outbound, self.timeout_seconds = inbound, outbound, timeout_seconds

    def rewrite_headers(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Rewrite the provider's response headers for the client.

        Args:
            headers: The provider's response headers.

        Returns:
            The headers to send to the client.
        """
        return remove_hop_by_hop_headers(headers)

    def rewrite_events(self, events: bytes) -> bytes:
        """Rewrite a part of the provider's event stream for the client.

        Args:
            events: Zero or more complete server-sent events.

        Returns:
            The bytes to send to the client.
        """
        return events

    async def finish(self, result: UpstreamResult) -> None:
        """Handle the end of the exchange. It is called again if a stream has a second terminal event.

        Args:
            result: Whether the request was sent, and what the provider returned.
        """

    def rewrite_response(self, response: Response) -> Response:
        """Rewrite a non-streaming response for the client.

        Args:
            response: The provider's response, with the headers from `rewrite_headers`.

        Returns:
            The response to send to the client.
        """
        return response

    def build_failure_response(self, failure: RelayFailure) -> Response:
        """Build the error response for a request that received no usable response.

        Args:
            failure: The reason why there is no response.

        Returns:
            The response to send to the client.
        """
        return failure.to_response(self.inbound)

    def build_terminal_event(self, failure: RelayFailure) -> bytes | None:
        """Build the event that terminates an interrupted stream.

        Args:
            failure: The reason why the stream has no terminal event.

        Returns:
            The encoded event, or None to let the client see the interruption unchanged.
        """
        return None


class ResponseFetcher(Protocol):
    """The HTTP client with which a gate makes its own provider calls. `UpstreamClient` implements it."""

    async def fetch_response(self, request: Request) -> Response:
        """Send `request` and read its complete response.

        Args:
            request: The request, with a full URL as its `target`.

        Returns:
            The response with its decoded body, whatever its status.

        Raises:
            UpstreamError: The exchange fails.
        """


class Gate(Protocol):
    """The admission control that the relay applies to each authenticated request."""

    async def admit_request(self, request: Request, upstream: ResponseFetcher) -> Response | AdmittedRequest:
        """Decide whether to send `request`. The call is cancelled if the client disconnects first.

        Args:
            request: The client's request, with its complete body.
            upstream: The client for the gate's own provider calls, such as token counts.

        Returns:
            An `AdmittedRequest` to send, or a `Response` to return without forwarding the request.
        """

    def build_rejection(self, request: Request, failure: RelayFailure) -> Response:
        """Build the error response for a request that the relay itself rejects.

        Args:
            request: The client's request, without its body.
            failure: The reason for the rejection.

        Returns:
            The response to send to the client.
        """


@attrs.frozen
class PassThrough:
    """The alternative to a gate, which forwards HTTP and WebSocket traffic without admission control.

    Attributes:
        origin: The URL to prepend to each request target, or a function that returns a request's full
            upstream URL (None if the request matches no route).
    """

    origin: str | Callable[[Request], str | None]

    def build_outbound_request(self, request: Request) -> Request | RelayFailure:
        """Build the upstream request, without hop-by-hop headers and unreadable `accept-encoding` values.

        Args:
            request: The client's request.

        Returns:
            The request to send, or a `no_route` failure if `origin` has no URL for it.
        """
        origin = self.origin
        url = origin.rstrip("/") + request.target if isinstance(origin, str) else origin(request)
        if url is None:
            return RelayFailure("no_route", "the request path matches none of the base URLs")
        headers = remove_hop_by_hop_headers(request.headers)
        accepted_encodings = headers.get("accept-encoding", "").split(",")
        # A response in an encoding that cannot be decoded could not be recorded.
        readable_encodings = [
            name
            for name in accepted_encodings
            if name.partition(";")[0].strip().lower() in READABLE_ENCODINGS
        ]
        if "accept-encoding" in headers:
            headers["accept-encoding"] = ",".join(readable_encodings).strip() or "identity"
        return Request(request.method, url, headers, request.body)

    @staticmethod
    def build_rejection(request: Request, failure: RelayFailure) -> Response:
        """Build the error response for a request that the relay rejected or could not complete.

        Args:
            request: The client's request, whose headers identify the agent.
            failure: The reason for the error.

        Returns:
            A retryable 5xx response for a transient failure, otherwise the agent's own error format.
        """
        if failure.kind in ("unreachable", "cut_off", "busy"):
            # Every client gets a generic 5xx, so that it retries as it does after a network error.
            message = f"ccxray received no response from the provider: {failure.detail}"
            status, content_type, body = Agent().build_rejection(
                _HTTP_STATUS_BY_KIND[failure.kind], failure.kind, message
            )
            return Response(status, {"content-type": content_type}, body)
        return failure.to_response(request)


class Interceptor(Protocol):
    """A hook that can forward, edit or reject a model request before the gate receives it."""

    def should_review(self, headers: Mapping[str, str]) -> bool:
        """Return whether a request may need a review. It runs for every model request, so must be fast.

        Args:
            headers: The request headers.

        Returns:
            False if no request with these headers needs a review.
        """

    async def review_request(self, request: Request, api: Api) -> bytes | RelayFailure | None:
        """Wait for a decision on `request`. The call is cancelled if the client disconnects first.

        Args:
            request: The client's request. A WebSocket message is passed as the body of its handshake.
            api: The provider API that `request` calls.

        Returns:
            Uncompressed JSON to send in place of the body, a `RelayFailure` to send nothing, or None to send
                `request` unchanged.
        """
