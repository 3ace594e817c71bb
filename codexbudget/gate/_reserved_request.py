"""An admitted request, which ends its hold from the upstream result and filters the client's response."""

from collections.abc import Callable, Mapping
from typing import Final

import anyio
import attrs

from ccxray_core.agents import detect_agent
from ccxray_core.relay import AdmittedRequest, RelayFailure, Request, Response, UpstreamResult
from ccxray_core.stop_reasons import OUTPUT_CAP_STOP_REASONS
from ccxray_core.wire import remove_usage_chunk

from ..budget import get_reset_time, is_regional
from ..errors import BudgetError, Code, Refused
from . import _refusal_messages
from ._error_responses import (
    NO_RETRY_HEADERS,
    REFUSAL_HEADER,
    build_refusal,
    describe_provider_error,
    format_client_message,
    is_unbilled,
    redact_api_key,
)
from ._reservations import Reservation, ReservationManager

# Other response headers would reveal account details to the sandbox, or set cookies and redirects.
_FORWARDED_HEADER_PREFIXES: Final = (
    "content-type",
    "x-request-id",
    "request-id",
    "retry-after",
    "openai-model",
    "x-codex-turn-state",
    "x-grok-context-window",
)


class ReservedRequest(AdmittedRequest):
    """An admitted request with a reservation, which it ends when the response ends.

    Args:
        inbound: The client's request.
        outbound: The request to send to the provider.
        reservation: The request's hold.
        reservations: The manager that emits warnings.
        api_key: The provider key, which is redacted from error responses.
        sent_output_cap: The output cap in `outbound`.
        full_output_cap: The output cap that an unlimited budget would allow.
        on_end: Called when the request ends, with a description of the error, or None on success.
        report_error: Returns the response that reports an error to the client.
        hides_usage_chunk: Whether to remove the stream's usage chunk, which the client did not request.
    """

    def __init__(
        self,
        inbound: Request,
        outbound: Request,
        reservation: Reservation,
        reservations: ReservationManager,
        *,
        api_key: str,
        sent_output_cap: int,
        full_output_cap: int,
        on_end: Callable[[str | None], None],
        report_error: Callable[[BudgetError], Response],
        hides_usage_chunk: bool,
    ) -> None:
        super().__init__(inbound, outbound, reservation.remaining_seconds)
        self._reservation, self._reservations, self._api_key = reservation, reservations, api_key
        self._sent_output_cap, self._full_output_cap = sent_output_cap, full_output_cap
        self._on_end, self._report_error, self._hides_usage_chunk = on_end, report_error, hides_usage_chunk
        self._agent = detect_agent(inbound.headers)
        self._is_released = False

    def rewrite_headers(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """Return the allowed provider headers, plus the pool's usage in the agent's rate limit headers."""
        balance = self._reservation.balance
        # Exclude `max_output_tokens` from `used_percent`: most of it is released on settlement, so it would
        # trigger false low-quota warnings.
        used_percent = 100 * (balance.spent + self._reservation.ask.input_tokens) / balance.allowance
        return {
            **{name: value for name, value in headers.items() if name.startswith(_FORWARDED_HEADER_PREFIXES)},
            **self._agent.build_limit_headers(used_percent, int(get_reset_time(balance.day).timestamp())),
        }

    def rewrite_events(self, events: bytes) -> bytes:
        """Return the stream events for the client, without a usage chunk that it did not request."""
        return remove_usage_chunk(events) if self._hides_usage_chunk else events

    async def finish(self, result: UpstreamResult) -> None:
        """End the hold in a worker thread, because ledger writes block."""
        await anyio.to_thread.run_sync(self._end_hold, result)

    def rewrite_response(self, response: Response) -> Response:
        """Return the client's version of a non-streaming response.

        An error response has the API key redacted. It is rewritten as a refusal for an agent that hides
        provider errors, and is marked as not retryable if the request may have been billed.
        """
        if 200 <= response.status < 300:
            return response
        response = attrs.evolve(response, body=redact_api_key(response.body, self._api_key))
        code = Code.PROVIDER_REJECTED if self._is_released else Code.OUTCOME_UNCERTAIN
        if not self._agent.shows_provider_errors:
            return self._report_error(
                Refused(code, f"The provider returned status {describe_provider_error(response)}."),
            )
        if self._is_released:
            return response
        return attrs.evolve(
            response, headers={**response.headers, REFUSAL_HEADER: str(code), **NO_RETRY_HEADERS}
        )

    def build_failure_response(self, failure: RelayFailure) -> Response:
        """Build the error response for a request that received no response from the provider."""
        return self._report_error(
            build_refusal(RelayFailure("unreachable", failure.detail) if self._is_released else failure),
        )

    def build_terminal_event(self, failure: RelayFailure) -> bytes:
        """Build the error event that terminates an interrupted stream."""
        error = build_refusal(failure)
        return self._agent.build_interruption_event(error.code, format_client_message(error))

    def _end_hold(self, result: UpstreamResult) -> None:
        """Settle the hold if `result` has usage, release it if unbilled, or else mark it uncertain."""
        reservation, turn = self._reservation, result.turn
        self._is_released = not result.was_sent or is_unbilled(result.status)
        if turn.usage is not None:
            reached_output_cap = turn.stop_reason in OUTPUT_CAP_STOP_REASONS
            reservation.settle(
                turn.usage,
                tier=turn.service_tier,
                regional=is_regional(turn.region),
                response_id=turn.response_id,
                note="it reached its output cap" if reached_output_cap else None,
            )
            if reached_output_cap:
                self._reservations.emit_warning(
                    _refusal_messages.format_output_cap_warning(self._sent_output_cap, self._full_output_cap)
                )
            self._on_end("the provider reported a failed response" if turn.status == "failed" else None)
            return
        # Store only fixed text in `note`, because a provider's error message may quote the prompt.
        if not result.was_sent:
            note = "it was never sent"
        elif result.status not in (None, 200):
            note = f"the provider returned status {result.status}"
        else:
            note = "its response was interrupted" if result.failure else "its response had no valid usage"
        if self._is_released:
            reservation.release(note)
        else:
            reservation.mark_uncertain(note, response_id=turn.response_id)
        self._on_end(note)
