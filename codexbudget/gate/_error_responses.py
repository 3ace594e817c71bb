"""Conversion of refusals and provider errors to HTTP responses in the format that each client expects."""

from typing import Final

import attrs

from ccxray_core.agents import detect_agent
from ccxray_core.relay import RelayFailure, RelayFailureKind, Request, Response
from ccxray_core.text import escape_for_display
from ccxray_core.wire import parse_error_message

from ..errors import BudgetError, Code, Refused, explain

NO_RETRY_HEADERS: Final = {"x-should-retry": "false"}
REFUSAL_HEADER: Final = "x-codex-api-refusal"

_REQUEST_TIMEOUT_STATUS: Final = 408
_UPGRADE_REQUIRED_STATUS: Final = 426
_REFUSALS_BY_FAILURE_KIND: Final[dict[RelayFailureKind, tuple[Code, str]]] = {
    "foreign_host": (Code.FOREIGN_HOST, "Refused: {}."),
    "bad_token": (Code.BAD_TOKEN, "Refused: {}."),
    "upgrade": (Code.ROUTE_NOT_ALLOWED, "Refused: {}."),
    "too_large": (Code.BODY_TOO_LARGE, "Refused: {}."),
    "bad_body": (Code.BAD_REQUEST, "Refused: {}."),
    "unreachable": (Code.PROVIDER_UNREACHABLE, "The provider could not be reached: {}."),
    "cut_off": (Code.OUTCOME_UNCERTAIN, "The request was sent, but its response was lost: {}."),
    "rejected": (Code.INTERCEPTED, "{}"),
    "busy": (Code.GATEWAY_BUSY, "Refused: {}."),
    "internal": (Code.INTERNAL_ERROR, "The gateway failed with {}."),
}


@attrs.frozen
class ErrorResponse(Response):
    """An HTTP response that reports a `BudgetError`.

    Attributes:
        error: The error, which `body` contains in the client's format.
    """

    error: BudgetError


def build_rejection(request: Request, failure: RelayFailure) -> ErrorResponse:
    """Build the response to a request that the relay rejected before admission.

    Args:
        request: The request, whose headers identify the client.
        failure: The reason for the rejection.

    Returns:
        The refusal, in the client's error format.
    """
    status = _UPGRADE_REQUIRED_STATUS if failure.kind == "upgrade" else None
    return build_error_response(request, build_refusal(failure), status)


def build_refusal(failure: RelayFailure) -> Refused:
    """Convert the relay's `failure` to a `Refused` error with the matching code."""
    code, message_template = _REFUSALS_BY_FAILURE_KIND[failure.kind]
    return Refused(code, message_template.format(failure.detail))


def build_error_response(request: Request, error: BudgetError, status: int | None = None) -> ErrorResponse:
    """Build the HTTP response that reports an error and tells the client not to retry.

    If the client would truncate the message, the code and the next step are moved to its start.

    Args:
        request: The request, whose headers identify the client.
        error: The error to report.
        status: The HTTP status. The default is that of the error code.

    Returns:
        The response in the client's error format, with the error code in `REFUSAL_HEADER`.
    """
    agent, message = detect_agent(request.headers), format_client_message(error)
    if agent.may_truncate_message(request.headers, message):
        message = f"codex-api: [{error.code}] {error.next_step} {error.message}"
    status, content_type, body = agent.build_rejection(
        status or explain(error.code).http_status, error.code, message
    )
    headers = {"content-type": content_type, REFUSAL_HEADER: str(error.code), **NO_RETRY_HEADERS}
    return ErrorResponse(status, headers, body, error)


def format_client_message(error: BudgetError) -> str:
    """Format `error` for display by a client, as `codex-api: MESSAGE NEXT_STEP [CODE]`."""
    return f"codex-api: {error}"


def redact_api_key(body: bytes, api_key: str) -> bytes:
    """Replace `api_key` in `body` with `[REDACTED]`, because a provider may quote a rejected key."""
    return body.replace(api_key.encode(), b"[REDACTED]")


def describe_provider_error(response: Response) -> str:
    """Return the status of `response`, followed by its error message in parentheses if it has one."""
    message = parse_error_message(response.body)
    return (
        f"{response.status} ({escape_for_display(message.rstrip('.'), 500)})"
        if message
        else str(response.status)
    )


def is_unbilled(status: int | None) -> bool:
    """Return whether `status` shows that the provider billed nothing: any 4xx except 408.

    A 408, any other status and None (no response) can all follow billable work.
    """
    return status is not None and 400 <= status < 500 and status != _REQUEST_TIMEOUT_STATUS
