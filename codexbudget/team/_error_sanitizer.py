"""Removes the owner's details from the provider errors that members receive, and reports them to the owner.

A network error can name the provider's address or the owner's proxy. A 401 or 403 response can quote part of
the API key or name the account.
"""

from collections.abc import Callable, Mapping
from typing import Final

import msgspec

from ccxray_core.agents import detect_agent
from ccxray_core.relay import (
    AdmittedRequest,
    RelayFailure,
    Request,
    Response,
    ResponseFetcher,
    UpstreamError,
    UpstreamResult,
)

from ..errors import Code, Refused
from ..gate import ErrorResponse, build_error_response, format_client_message
from ._concurrency_limits import RequestSlot

_SANITIZED_DETAIL: Final = "the team's owner has been told why"
_KEY_REFUSED_BODY: Final = msgspec.json.encode(
    {"type": "error", "error": {"message": "The provider refused the team's key. Tell the team's owner."}}
)
_RESPONSE_LOST_ERROR: Final = Refused(
    Code.OUTCOME_UNCERTAIN,
    "The request was sent, but the provider's response was lost.",
    "You may try again. Its hold counts until the team's owner reconciles it.",
)

OwnerNotifier = Callable[[str], None]


class SanitizingUpstream:
    """A `ResponseFetcher` that sanitizes the errors and rejections that `upstream` returns."""

    def __init__(self, upstream: ResponseFetcher, notify_owner: OwnerNotifier) -> None:
        self._upstream, self._notify_owner = upstream, notify_owner

    async def fetch_response(self, request: Request) -> Response:
        try:
            return _sanitize_response(await self._upstream.fetch_response(request), self._notify_owner)
        except UpstreamError as error:
            raise UpstreamError(
                _report_and_hide_detail(str(error), self._notify_owner), was_sent=error.was_sent
            ) from error


class MemberRequest(AdmittedRequest):
    """Wraps a member's admitted request, to sanitize its errors and to retain its slot.

    The slot stays occupied until the hold ends, which may be after the member has disconnected.
    """

    def __init__(
        self, admitted_request: AdmittedRequest, slot: RequestSlot, notify_owner: OwnerNotifier
    ) -> None:
        super().__init__(
            admitted_request.inbound, admitted_request.outbound, admitted_request.timeout_seconds
        )
        self._admitted_request, self._slot, self._notify_owner = admitted_request, slot, notify_owner
        slot.size_bytes = len(admitted_request.outbound.body)
        slot.add_reference(self)

    def rewrite_headers(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        return self._admitted_request.rewrite_headers(headers)

    def rewrite_events(self, events: bytes) -> bytes:
        return self._admitted_request.rewrite_events(events)

    async def finish(self, result: UpstreamResult) -> None:
        self._slot.remove_reference(self)
        await self._admitted_request.finish(result)

    def rewrite_response(self, response: Response) -> Response:
        return self._admitted_request.rewrite_response(_sanitize_response(response, self._notify_owner))

    def build_failure_response(self, failure: RelayFailure) -> Response:
        response = self._admitted_request.build_failure_response(
            RelayFailure(failure.kind, _report_and_hide_detail(failure.detail, self._notify_owner))
        )
        is_lost = isinstance(response, ErrorResponse) and response.error.code is Code.OUTCOME_UNCERTAIN
        return build_error_response(self.inbound, _RESPONSE_LOST_ERROR) if is_lost else response

    def build_terminal_event(self, failure: RelayFailure) -> bytes | None:
        _report_and_hide_detail(failure.detail, self._notify_owner)
        return detect_agent(self.inbound.headers).build_interruption_event(
            _RESPONSE_LOST_ERROR.code, format_client_message(_RESPONSE_LOST_ERROR)
        )


def _report_and_hide_detail(detail: str, notify_owner: OwnerNotifier) -> str:
    """Send the error's `detail` to the owner, and return the generic text that a member sees instead."""
    notify_owner(f"A member's request received no complete response from the provider: {detail}.")
    return _SANITIZED_DETAIL


def _sanitize_response(response: Response, notify_owner: OwnerNotifier) -> Response:
    """Return `response`. For a 401 or 403, notify the owner and replace the body with a generic error."""
    if response.status not in (401, 403):
        return response
    notify_owner(
        f"The provider returned {response.status} for a member's request. Check the key and its permissions: "
        "`codex-api credentials set PROVIDER` replaces it."
    )
    return Response(
        response.status, {**response.headers, "content-type": "application/json"}, _KEY_REFUSED_BODY
    )
