"""The coordinator: the relay and the budget gate, served over TLS to a team's members.

It has no history and no interceptor, so prompts pass through without being stored.
"""

import hmac
import logging
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Final

import anyio
from aiohttp import web
from anyio.to_thread import run_sync

from ccxray_core.relay import (
    AdmittedRequest,
    RelayFailure,
    Request,
    Response,
    ResponseFetcher,
    TokenBinding,
    Upload,
    build_json_response,
    open_relay,
    parse_bearer_token,
    parse_request_head,
    serve_http,
)
from ccxray_core.text import escape_for_display
from ccxray_core.wire import MAX_BODY_BYTES

from ..errors import BudgetError, Code, Refused, explain
from ..gate import BudgetGate, ErrorResponse, build_error_response, build_rejection
from ..installation import Audit, Installation, LaunchHandle
from ..runtime import StoppableService
from ..team_client import LAUNCH_HEADER, RPC_PATH_PREFIX
from . import _metrics, _tls
from ._concurrency_limits import MemberConcurrencyLimiter, RequestSlot
from ._error_sanitizer import MemberRequest, SanitizingUpstream
from ._listener import GracefulShutdown, open_listener
from ._member_service import MemberService
from ._snapshot import hash_token

DRAIN_SECONDS: Final = 120
_MIN_DRAIN_SECONDS: Final = 0.05
_MAX_CACHED_GATES: Final = 4096
_MAX_RPC_BODY_BYTES: Final = 16 * 1024
_RPC_BODY_TIMEOUT_SECONDS: Final = 20
_HEALTH_CHECK_INTERVAL_SECONDS: Final = 2
# Members get a generic message for these codes. The original messages name the owner's files or addresses,
# or another member's request, and a next step that only the owner can take.
_OWNER_ONLY_ERROR_CODES: Final = frozenset(
    {
        *(Code.STATE_UNAVAILABLE, Code.LEDGER_LOST, Code.LEDGER_TOO_NEW, Code.DISK_LOW, Code.KEY_MISSING),
        *(Code.NOT_SET_UP, Code.POLICY_INVALID, Code.POLICY_EDITED, Code.REVIEW_REQUIRED, Code.PAID_USE_SEEN),
        Code.MODEL_UNPRICED,
        *(Code.FREE_USE_UNVERIFIED, Code.USAGE_ABOVE_HOLD, Code.PRICES_EXPIRED),
    }
)

_log: Final = logging.getLogger("codexbudget")
# The handler sets the request's slot, and the relay's task for that request inherits the context.
_current_slot: Final[ContextVar[RequestSlot]] = ContextVar("request_slot")


class Coordinator(StoppableService):
    """The team's HTTPS server, which checks members' requests against the budget and forwards them.

    Use it with `with` or `async with`. Entering it raises `BudgetError` if the installation has no team,
    lacks the team's certificate or cannot bind the address.

    Args:
        installation: The owner's installation, after `start_team`. The default is the user's.
        host: The local address to bind.
        port: The port to bind. 0 selects a free one.
        drain_seconds: The time that in-flight requests get to finish when the block ends.
        on_notice: Called with each message for the owner. The default logs a warning.

    Attributes:
        installation: The installation that has the provider keys and the ledger.
        host: The local address that is bound.
    """

    installation: Installation
    host: str

    def __init__(
        self,
        installation: Installation | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        drain_seconds: float = DRAIN_SECONDS,
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        self.installation, self.host, self._requested_port = installation or Installation(), host, port
        super().__init__(self.installation)
        self._drain_seconds, self._on_warning = drain_seconds, on_notice or _log.warning
        self._gates: OrderedDict[tuple[str, str], BudgetGate] = OrderedDict()
        self._outcome_counts: Counter[str] = Counter()
        self._rpc_locks_by_member: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._concurrency_limiter = MemberConcurrencyLimiter()
        self._in_flight_count, self._is_healthy, self._last_warning = 0, True, ""

    @property
    def url(self) -> str:
        """The `https://HOST:PORT` URL of the bound address."""
        return f"https://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    async def admit_request(self, request: Request, upstream: ResponseFetcher) -> Response | AdmittedRequest:
        """Apply the member's budget gate to an authenticated request. The relay calls this `Gate` method.

        Args:
            request: The member's request, with its complete body.
            upstream: The client for the gate's token count calls.

        Returns:
            The request to send, or a response from which the owner's details have been removed.
        """
        try:
            decision = await self._get_or_create_gate(request).admit_request(
                request, SanitizingUpstream(upstream, self._warn_owner)
            )
        except BudgetError as error:
            decision = build_error_response(request, error)
        if isinstance(decision, AdmittedRequest):
            self._outcome_counts["admitted"] += 1
            return MemberRequest(decision, _current_slot.get(), self._warn_owner)
        if isinstance(decision, ErrorResponse):
            self._outcome_counts[decision.error.code] += 1
            if (member_error := self._sanitize_error(decision.error)) is not decision.error:
                return build_error_response(request, member_error)
        return decision

    def build_rejection(self, request: Request, failure: RelayFailure) -> Response:
        """Build the response to a request that the relay rejects. The relay calls this `Gate` method.

        Args:
            request: The member's request, without its body.
            failure: The reason for the rejection.

        Returns:
            The refusal, in the error format of the member's agent.
        """
        return build_rejection(request, failure)

    @asynccontextmanager
    async def _open_server(self, launch: LaunchHandle) -> AsyncIterator[int]:
        """Start the HTTPS server and its background tasks, yield the port, and drain requests on exit."""
        installation, token_binding = self.installation, TokenBinding(self)
        async with AsyncExitStack() as stack:
            self._member_service = MemberService(installation, self._on_warning)
            self._rpc_locks_by_member.clear()
            ssl_context = _tls.create_server_context(
                installation, self._member_service.refresh_snapshot().team_config
            )
            listener = await stack.enter_async_context(open_listener(self.host, self._requested_port))
            self._listener, self._shutdown = listener, GracefulShutdown(listener, self._drain_seconds)
            background_tasks = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(background_tasks.cancel_scope.cancel)
            background_tasks.start_soon(self._monitor_health)
            await stack.enter_async_context(Audit(installation).run_in_background(self._on_warning))
            self._relay_handler = await stack.enter_async_context(
                open_relay(lambda _token: token_binding, self.build_rejection, allow_any_host=True)
            )
            yield await stack.enter_async_context(
                serve_http(
                    self._handle_request,
                    listener,
                    ssl_context=ssl_context,
                    drain_seconds=max(_MIN_DRAIN_SECONDS, self._drain_seconds),
                )
            )
            await self._shutdown.begin_shutdown(background_tasks)

    async def _monitor_health(self) -> None:
        """Update `_is_healthy` periodically, and report each failure to the owner.

        The check's transaction also writes settlements that waited for the database, and marks the holds of
        dead coordinators as uncertain.
        """
        while True:
            try:
                await run_sync(self._check_health)
                self._last_warning = self._last_warning if self._is_healthy else ""
                self._is_healthy = True
            except BudgetError as error:
                self._is_healthy = False
                self._report_owner_error(error.code, str(error))
            await anyio.sleep(_HEALTH_CHECK_INTERVAL_SECONDS)

    def _check_health(self) -> None:
        """Raise `BudgetError` unless the ledger, the policy and the default model's key allow requests."""
        self._member_service.refresh_snapshot()
        policy = self.installation.get_policy_for_sending()
        self.installation.keys.get(policy.get_model(policy.defaults.model).provider)
        self.installation.accounts.check_not_paused()

    async def _handle_request(self, raw_request: web.BaseRequest) -> web.StreamResponse:
        """Route `raw_request` to health, metrics or `join`, or authenticate it for an RPC or the relay."""
        request = parse_request_head(raw_request)
        if raw_request.path == "/health":
            is_ok = self._is_healthy and not self._shutdown.has_begun
            return build_json_response({"ok": is_ok}, 200 if is_ok else 503)
        is_rpc = raw_request.path == "/metrics" or raw_request.path.startswith(RPC_PATH_PREFIX)
        token = parse_bearer_token(request.headers)
        token_hash = hash_token(token)
        with ExitStack() as stack:
            try:
                stack.enter_context(self._shutdown.track_request(raw_request))
                if raw_request.path == "/metrics":
                    return await run_sync(self._serve_metrics, token_hash, dict(self._outcome_counts))
                if raw_request.path == f"{RPC_PATH_PREFIX}join":
                    await _read_rpc_body(raw_request)
                    enrollment = await run_sync(self._member_service.redeem_invitation, token)
                    return build_json_response({"answer": enrollment})
                team_snapshot = await run_sync(self._member_service.refresh_snapshot)
                member_name = team_snapshot.authenticate_member(token_hash).name
                self._listener.mark_authenticated(raw_request)
                slot = self._concurrency_limiter.acquire_slot(
                    member_name, _get_max_body_bytes(raw_request), stack
                )
                stack.callback(slot.remove_reference, stack)
                if is_rpc:
                    return build_json_response(
                        {"answer": await self._handle_rpc(raw_request, member_name, token_hash)}
                    )
            except Exception as error:
                return self._build_error_response(request, self._sanitize_error(error), is_rpc=is_rpc)
            _current_slot.set(slot)
            self._in_flight_count += 1
            try:
                return await self._relay_handler(raw_request)
            finally:
                self._in_flight_count -= 1

    async def _handle_rpc(self, raw_request: web.BaseRequest, member_name: str, token_hash: str) -> object:
        body = await _read_rpc_body(raw_request)
        # Run one RPC per member at a time: a long report occupies a worker thread and the ledger, which
        # every admission also needs.
        async with self._rpc_locks_by_member[member_name]:
            return await run_sync(
                self._member_service.handle_rpc,
                token_hash,
                raw_request.path.removeprefix(RPC_PATH_PREFIX),
                body,
            )

    def _build_error_response(self, request: Request, error: BudgetError, *, is_rpc: bool) -> web.Response:
        """Encode `error` in the RPC format if `is_rpc`, or else in the agent's format.

        An error in the agent's format is also counted in the metrics.
        """
        if is_rpc:
            return build_json_response({"error": error.to_json()}, explain(error.code).http_status)
        self._outcome_counts[error.code] += 1
        response = build_error_response(request, error)
        return web.Response(status=response.status, headers=response.headers, body=response.body)

    def _serve_metrics(self, token_hash: str, outcome_counts: dict[str, int]) -> web.Response:
        """Return the `/metrics` response, or raise `Refused` unless `token_hash` is the metrics token's."""
        if not hmac.compare_digest(
            token_hash, self._member_service.refresh_snapshot().team_config.metrics_hash or ""
        ):
            next_step = "Create one with `codex-api team metrics-token`."
            raise Refused(Code.BAD_TOKEN, "The bearer token is not the team's metrics token.", next_step)
        text = _metrics.render_metrics(
            self._member_service.build_report(), self._in_flight_count, outcome_counts
        )
        return web.Response(body=text.encode(), headers={"content-type": _metrics.CONTENT_TYPE})

    def _get_or_create_gate(self, request: Request) -> BudgetGate:
        """Return the budget gate for the token and launch of `request`, from an LRU cache."""
        key = hash_token(parse_bearer_token(request.headers)), request.headers.get(LAUNCH_HEADER, "")
        # Eviction loses only the state of the gate's circuit breakers, because its run is in the ledger.
        gate = self._gates.pop(key, None) or BudgetGate(
            self._member_service.create_reservation_manager(*key), self.installation.keys.get
        )
        self._gates[key] = gate
        if len(self._gates) > _MAX_CACHED_GATES:
            self._gates.popitem(last=False)
        return gate

    def _sanitize_error(self, error: Exception) -> BudgetError:
        """Return `error` if a member may see it. Otherwise report it and return a generic refusal."""
        if not isinstance(error, BudgetError):
            return self._report_owner_error(
                Code.INTERNAL_ERROR, f"A request failed with {escape_for_display(repr(error))}."
            )
        return (
            self._report_owner_error(error.code, str(error))
            if error.code in _OWNER_ONLY_ERROR_CODES
            else error
        )

    def _report_owner_error(self, code: Code, owner_message: str) -> Refused:
        """Send `owner_message` to the owner, and return a generic refusal with `code` for the member."""
        self._warn_owner(owner_message)
        member_message = f"The team's coordinator cannot send requests now. {explain(code).meaning}"
        return Refused(code, member_message, "Try again shortly, or tell the team's owner.")

    def _warn_owner(self, message: str) -> None:
        """Pass `message` to the owner's callback, unless it repeats the previous message."""
        if message != self._last_warning:
            self._last_warning = message
            self._on_warning(message)


async def _read_rpc_body(raw_request: web.BaseRequest) -> bytes:
    """Return the body of a POST. Raise `Refused` for another method, or a large or incomplete body."""
    if raw_request.method != "POST":
        raise Refused(
            Code.BAD_REQUEST,
            f"An RPC request must be a POST, got {escape_for_display(raw_request.method, 20)}.",
        )
    if (size_bytes := raw_request.content_length or 0) > _MAX_RPC_BODY_BYTES:
        message = f"The RPC request body has {size_bytes:,} bytes; the limit is {_MAX_RPC_BODY_BYTES:,}."
        raise Refused(Code.BAD_REQUEST, message)
    try:
        with anyio.fail_after(_RPC_BODY_TIMEOUT_SECONDS):
            return await raw_request.content.readexactly(size_bytes) if size_bytes else b""
    except (OSError, EOFError, web.RequestPayloadError) as error:
        raise Refused(Code.BAD_REQUEST, "The RPC request body is incomplete or timed out.") from error


def _get_max_body_bytes(raw_request: web.BaseRequest) -> int:
    """Return the upper bound on the body's size, which is the maximum for a compressed body."""
    return (
        MAX_BODY_BYTES
        if "content-encoding" in raw_request.headers
        else Upload(raw_request, MAX_BODY_BYTES).max_memory_bytes
    )
