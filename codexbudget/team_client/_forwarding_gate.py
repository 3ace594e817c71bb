"""The gate on a member's host, which redacts each request and forwards it with the member's token.

The coordinator applies the allowlist and the budget.
"""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Final

import anyio
import httpx
import msgspec

from ccxray_core.agents import detect_agent
from ccxray_core.relay import (
    AdmittedRequest,
    RelayFailure,
    Request,
    Response,
    ResponseFetcher,
    UpstreamResult,
    create_pinned_client,
    remove_hop_by_hop_headers,
)
from ccxray_core.stop_reasons import OUTPUT_CAP_STOP_REASONS
from ccxray_core.text import escape_for_display
from ccxray_core.wire import SSEParser, parse_json_object

from ..budget import Run
from ..errors import BudgetError, Code, Refused
from ..gate import (
    JsonRedactor,
    UsageReport,
    build_error_response,
    build_rejection,
    decode_and_redact_request,
    format_client_message,
)
from ..policy import Policy
from ._client import LAUNCH_HEADER, CoordinatorClient

# The pattern excludes dots and escapes, so that a path cannot reach the coordinator's other routes.
_PROVIDER_PATH_PATTERN: Final = re.compile(r"/v1(/[a-z_]{1,32}){1,3}")
_STRIPPED_HEADERS: Final = ("authorization", "x-api-key", "cookie", LAUNCH_HEADER)
# The margin lets the coordinator's token count and deadline time out first, with a more specific error.
_TIMEOUT_MARGIN_SECONDS: Final = 80
_MIN_USAGE_POLL_INTERVAL_SECONDS: Final = 5


class ForwardingGate:
    """A relay `Gate` that forwards a member's requests to the coordinator.

    Args:
        coordinator_client: The client that has the coordinator's URL, certificate and the member's token.
        run: The launch's run, with the digest of its directory in `folder`.
        get_policy: Returns the active policy, and raises `Refused` if this machine may not send requests.
        redact: Removes secret values from a request's headers and body, or None for no redaction.
        on_warning: Called with warnings for the member, such as a low limit.

    Attributes:
        coordinator_client: The client of the coordinator.
        usage_changed: The event that is set when a response reports usage, to trigger a check for low limits.
    """

    def __init__(
        self,
        coordinator_client: CoordinatorClient,
        run: Run,
        get_policy: Callable[[], Policy],
        redact: JsonRedactor | None,
        on_warning: Callable[[str], None],
    ) -> None:
        self.coordinator_client = coordinator_client
        self._run = run
        self._get_policy = get_policy
        self._redact = redact
        self._on_warning = on_warning
        self._headers = {**coordinator_client.auth_headers, LAUNCH_HEADER: msgspec.json.encode(run).hex()}
        self.usage_changed = anyio.Event()

    @asynccontextmanager
    async def open_http_client(self) -> AsyncIterator[httpx.AsyncClient]:
        """Open the relay's HTTP client, and warn of low limits for the duration of the context.

        Yields:
            The certificate-pinned client with which the relay must send the forwarded requests.
        """
        async with (
            create_pinned_client(self.coordinator_client.certificate) as client,
            anyio.create_task_group() as task_group,
        ):
            task_group.start_soon(self._warn_of_low_limits)
            yield client
            task_group.cancel_scope.cancel()

    def build_rejection(self, request: Request, failure: RelayFailure) -> Response:
        """Build the response to a request that the relay itself rejects.

        Args:
            request: The agent's request, without its body.
            failure: The reason for the rejection.

        Returns:
            The refusal, in the agent's error format.
        """
        return build_rejection(request, failure)

    async def admit_request(self, request: Request, upstream: ResponseFetcher) -> Response | AdmittedRequest:
        """Redact `request` and address it to the coordinator.

        Args:
            request: The agent's request, with its complete body.
            upstream: Unused, because this gate makes no provider calls.

        Returns:
            The request to forward, or a refusal response.
        """
        try:
            if self._redact:
                return await anyio.to_thread.run_sync(self._build_forwarded_request, request)
            return self._build_forwarded_request(request)
        except BudgetError as error:
            return build_error_response(request, error)

    def emit_warning(self, message: str) -> None:
        """Call `on_warning`, and ignore any exception that it raises.

        Args:
            message: The warning for the member.
        """
        # An exception in the callback must not fail the agent's request.
        with suppress(Exception):
            self._on_warning(message)

    def _build_forwarded_request(self, request: Request) -> AdmittedRequest:
        """Check the route, redact `request`, and replace its credentials with the member's token."""
        path = request.target.partition("?")[0]
        if not _PROVIDER_PATH_PATTERN.fullmatch(path) or request.method not in ("GET", "POST"):
            raise Refused(
                Code.ROUTE_NOT_ALLOWED, f"There is no route {escape_for_display(f'{request.method} {path}')}."
            )
        policy, body = self._get_policy(), request.body if request.method == "POST" else b""
        headers = {
            name: value
            for name, value in remove_hop_by_hop_headers(request.headers).items()
            if name not in _STRIPPED_HEADERS
        }
        if self._redact and body:
            fields, headers = decode_and_redact_request(request, headers, self._redact)
            body = msgspec.json.encode(fields)
            headers.pop("content-encoding", None)
        elif self._redact:
            headers = self._redact(headers)
        outbound = Request(request.method, self.coordinator_client.url + path, headers | self._headers, body)
        timeout_seconds = policy.deadline_seconds + policy.defaults.max_wait_seconds + _TIMEOUT_MARGIN_SECONDS
        return _ForwardedRequest(request, outbound, timeout_seconds, self)

    async def _warn_of_low_limits(self) -> None:
        """Fetch the balances whenever `usage_changed` is set, and warn once a day of each low limit."""
        warned_limits: set[tuple[object, ...]] = set()
        while True:
            await self.usage_changed.wait()
            self.usage_changed = anyio.Event()
            with suppress(BudgetError):
                usage = await anyio.to_thread.run_sync(self._fetch_usage, abandon_on_cancel=True)
                for limit in usage.limits:
                    if limit.is_low and limit.allowance and (usage.date, limit.id) not in warned_limits:
                        warned_limits.add((usage.date, limit.id))
                        limit_owner = f"the {limit.limited_by}'s" if limit.limited_by else "this run's"
                        formatted_remaining = f"{limit.shown(limit.remaining)} {limit.unit}".removesuffix(
                            " micro_usd"
                        )
                        self.emit_warning(
                            f"{limit.id} is running low: {limit_owner} limit leaves {formatted_remaining}."
                        )
            await anyio.sleep(_MIN_USAGE_POLL_INTERVAL_SECONDS)

    def _fetch_usage(self) -> UsageReport:
        return UsageReport.from_json(self.coordinator_client.call_rpc("usage", run=self._run.id))


class _ForwardedRequest(AdmittedRequest):
    """A request that is forwarded to the coordinator. Its hooks report a lost connection as a refusal."""

    def __init__(
        self, inbound: Request, outbound: Request, timeout_seconds: float, gate: ForwardingGate
    ) -> None:
        super().__init__(inbound, outbound, timeout_seconds)
        self._gate, self._has_coordinator_error_event = gate, False

    def rewrite_events(self, events: bytes) -> bytes:
        """Return `events` unchanged, and record whether they include the coordinator's error event."""
        if events:
            self._has_coordinator_error_event = _has_interruption_event(events)
        return events

    async def finish(self, result: UpstreamResult) -> None:
        """Trigger a check for low limits if `result` has usage, and warn if it reached the output cap."""
        if result.turn.usage is not None:
            self._gate.usage_changed.set()
        if result.turn.stop_reason in OUTPUT_CAP_STOP_REASONS:
            self._gate.emit_warning(
                "A response stopped at its output cap, which the policy or the remaining budget set."
            )

    def build_failure_response(self, failure: RelayFailure) -> Response:
        return build_error_response(self.inbound, self._build_refusal(failure))

    def build_terminal_event(self, failure: RelayFailure) -> bytes | None:
        if self._has_coordinator_error_event:
            # The coordinator has already ended the stream with its own error event.
            return None
        error = self._build_refusal(failure)
        return detect_agent(self.inbound.headers).build_interruption_event(
            error.code, format_client_message(error)
        )

    def _build_refusal(self, failure: RelayFailure) -> Refused:
        if failure.kind == "unreachable":
            return self._gate.coordinator_client.build_connection_error(failure.detail)
        return Refused(
            Code.OUTCOME_UNCERTAIN,
            f"The response from the team's coordinator was lost: {failure.detail}.",
            "You may try again. `codex-api report` shows whether it was charged.",
        )


def _has_interruption_event(events: bytes) -> bool:
    """Return whether the complete `events` include the error with which a coordinator ends a lost stream."""
    # The substring test avoids parsing the events of a stream that is not interrupted.
    return Code.OUTCOME_UNCERTAIN.encode() in events and any(
        parse_json_object(event.data).get("code") == Code.OUTCOME_UNCERTAIN
        for event in SSEParser().feed(events)
    )
