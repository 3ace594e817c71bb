"""The relay's budget gate, which runs the allowlist, circuit breakers, token count and reservation."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import anyio
import attrs
import msgspec

from ccxray_core.agents import detect_agent
from ccxray_core.relay import AdmittedRequest, RelayFailure, Request, Response, ResponseFetcher
from ccxray_core.text import escape_for_display
from ccxray_core.wire import Api, TooLarge, WireError, as_text, decode_body, parse_strict_json

from ..allowlist import (
    ENDPOINTS,
    ValidatedRequest,
    build_auth_headers,
    filter_client_headers,
    validate_request,
)
from ..errors import BudgetError, Code, Refused
from ..policy import Policy
from ._circuit_breakers import ErrorCircuitBreaker, LoopBreaker
from ._error_responses import build_error_response, build_refusal, build_rejection
from ._provider_clock import ProviderTime
from ._reservations import Reservation, ReservationManager
from ._reserved_request import ReservedRequest
from ._token_count import ClockStepDetector, fetch_token_count

_THREAD_OFFLOAD_MIN_BYTES: Final = 1024 * 1024
_API_BY_ROUTE: Final = {f"POST {endpoint.route}": api for api, endpoint in ENDPOINTS.items()}

JsonRedactor = Callable[[Any], Any]


@attrs.frozen
class _PreparedRequest:
    """A request that passed the allowlist, with the provider's base URL, headers and API key."""

    policy: Policy
    validated: ValidatedRequest
    body: Mapping[str, Any] = attrs.field(repr=False)
    base_url: str
    headers: Mapping[str, str] = attrs.field(repr=False)
    api_key: str = attrs.field(repr=False)

    def build_request(self, path: str, body: bytes) -> Request:
        """Build a POST request with `body` for `path` under the provider's base URL."""
        return Request("POST", self.base_url + path, self.headers, body)


class BudgetGate:
    """A relay gate that admits a request only after it is validated and its budget is reserved.

    Args:
        reservations: Creates the holds.
        get_api_key: Returns the API key for a provider name. It may raise `Refused`.
        redact: Returns decoded JSON with its secrets removed. It may raise `Refused`.
        on_error: Called on the event loop with the error of each `ErrorResponse` that the gate builds.
    """

    def __init__(
        self,
        reservations: ReservationManager,
        get_api_key: Callable[[str], str],
        redact: JsonRedactor | None = None,
        *,
        on_error: Callable[[BudgetError], object] = lambda _error: None,
    ) -> None:
        self._reservations, self._get_api_key, self._redact = reservations, get_api_key, redact
        self._on_error = on_error
        self._pool_locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._loop_breaker, self._error_breaker = LoopBreaker(), ErrorCircuitBreaker(reservations)
        self._clock_step_detector = ClockStepDetector(reservations.clock)

    def build_rejection(self, request: Request, failure: RelayFailure) -> Response:
        """Build the response to a request that the relay rejected, and pass its error to `on_error`."""
        response = build_rejection(request, failure)
        self._on_error(response.error)
        return response

    async def admit_request(self, request: Request, upstream: ResponseFetcher) -> Response | AdmittedRequest:
        """Route a request, and reserve its budget if it is billable.

        Args:
            request: The client's request.
            upstream: The HTTP client for token count and clock requests.

        Returns:
            The admitted request for the relay to send, or a response: an `ErrorResponse`, a token count or
                the model list.
        """
        route = f"{request.method} {request.target.partition('?')[0]}"
        try:
            if api := _API_BY_ROUTE.get(route):
                return await self._reserve_request(request, api, upstream)
            if route == "POST /v1/messages/count_tokens":
                prepared = await self._prepare_request(request, "messages")
                input_tokens, _ = await self._count_input_tokens(prepared, upstream)
                return _build_json_response({"input_tokens": input_tokens})
            if route == "GET /v1/models":
                return _build_model_list_response(self._reservations.get_policy(), request.headers)
            raise Refused(Code.ROUTE_NOT_ALLOWED, f"There is no route {escape_for_display(route)}.")
        except BudgetError as error:
            return self._report_error(request, error)

    def _report_error(self, request: Request, error: BudgetError) -> Response:
        """Pass `error` to the `on_error` callback, and return the response that reports it to the client."""
        self._on_error(error)
        return build_error_response(request, error)

    async def _reserve_request(
        self, request: Request, api: Api, upstream: ResponseFetcher
    ) -> AdmittedRequest:
        """Validate `request`, apply the circuit breakers, count its input and reserve its budget."""
        origin = detect_agent(request.headers).parse_origin(request.headers)
        if origin.purpose == "title":
            raise Refused(Code.TITLE_SKIPPED, "The request for a session title was not sent.")
        prepared = await self._prepare_request(request, api)
        policy = prepared.policy
        validated, model_settings = prepared.validated, policy.get_model(prepared.validated.model)
        self._loop_breaker.check_not_looping(request.headers, prepared.body, policy.controls.repeated_calls)

        if self._error_breaker.has_paused:
            # Check for a pause before counting. The reservation checks too, but the count request may be the
            # one that keeps failing.
            await anyio.to_thread.run_sync(self._reservations.check_ready, validated.model)
            self._error_breaker.has_paused = False
        record_outcome = self._error_breaker.begin_request(policy.controls.repeated_errors)
        try:
            input_tokens, provider_time = await self._count_input_tokens(prepared, upstream)
        except Refused as error:
            await anyio.to_thread.run_sync(record_outcome, f"the count failed with {error.code}")
            raise
        if (
            model_settings.context_window is not None
            and input_tokens is not None
            and input_tokens > model_settings.context_window
        ):
            message = (
                f"The input has {input_tokens:,} tokens; "
                f"the context_window of {validated.model} is {model_settings.context_window:,}."
            )
            raise Refused(Code.CONTEXT_WINDOW_EXCEEDED, message)

        reservation = self._reservations.create_reservation(
            validated.model, validated.build_ask(input_tokens), provider_time, session_id=origin.session_id
        )
        try:
            await self._wait_for_reservation(
                reservation, self._pool_locks[model_settings.pool], policy.defaults.max_wait_seconds
            )
            output_cap = validated.compute_output_cap(reservation.record.max_output_tokens)
            outbound = prepared.build_request(validated.route.path, validated.build_body(output_cap))
            return ReservedRequest(
                request,
                outbound,
                reservation,
                self._reservations,
                api_key=prepared.api_key,
                sent_output_cap=output_cap,
                full_output_cap=validated.compute_output_cap(validated.max_output_tokens),
                on_end=record_outcome,
                report_error=partial(self._report_error, request),
                hides_usage_chunk=validated.adds_usage_chunk,
            )
        except BaseException:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(reservation.cancel)
            raise

    async def _prepare_request(self, request: Request, api: Api) -> _PreparedRequest:
        """Decode, redact and validate `request`, in a worker thread if that may be slow."""

        def prepare_request() -> _PreparedRequest:
            body, headers = decode_and_redact_request(
                request, filter_client_headers(request.headers), self._redact
            )
            # Free-only billing covers only some models. The others must not receive the prompt, even for a
            # token count.
            policy = self._reservations.get_policy(as_text(body.get("model")))
            validated = validate_request(body, policy, api)
            provider = policy.get_model(validated.model).provider
            api_key = self._get_api_key(provider)
            headers |= {**build_auth_headers(provider, api_key), "content-type": "application/json"}
            return _PreparedRequest(policy, validated, body, policy.get_base_url(provider), headers, api_key)

        if (
            self._redact
            or len(request.body) > _THREAD_OFFLOAD_MIN_BYTES
            or "content-encoding" in request.headers
        ):
            return await anyio.to_thread.run_sync(prepare_request)
        return prepare_request()

    async def _count_input_tokens(
        self, prepared: _PreparedRequest, upstream: ResponseFetcher
    ) -> tuple[int | None, ProviderTime | None]:
        """Return the input token count (None without a count endpoint) and the provider's time."""
        if (count_path := prepared.validated.route.count_path) is None:
            list_models_request = Request("GET", f"{prepared.base_url}/models", prepared.headers)
            return None, await self._clock_step_detector.fetch_provider_time(list_models_request, upstream)
        return await fetch_token_count(
            prepared.build_request(count_path, prepared.validated.count_body),
            upstream,
            prepared.api_key,
            self._reservations.clock,
        )

    async def _wait_for_reservation(
        self, reservation: Reservation, pool_lock: anyio.Lock, max_wait_seconds: int
    ) -> None:
        """Queue on `pool_lock`, and poll until `reservation` is reserved or raises `Refused`.

        After `max_wait_seconds`, a last attempt lowers the output cap or refuses the request.
        """
        if not pool_lock.locked() and await anyio.to_thread.run_sync(reservation.try_reserve):
            return
        # `pool_lock` is first in, first out, and only the task that holds it polls the ledger.
        with anyio.move_on_after(max_wait_seconds):
            async with pool_lock:
                while not await anyio.to_thread.run_sync(reservation.try_reserve):
                    await anyio.sleep(reservation.POLL_INTERVAL_SECONDS)
                return
        await anyio.to_thread.run_sync(partial(reservation.try_reserve, may_wait=False))


def decode_and_redact_request(
    request: Request, headers: dict[str, str], redact: JsonRedactor | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Decode a request's JSON body, and remove secrets from the body and the forwarded headers.

    Args:
        request: The client's request.
        headers: The headers that will be forwarded.
        redact: The redaction function, or None to skip redaction.

    Returns:
        The decoded body, whose `model` is never redacted, and the headers.

    Raises:
        Refused: The body is too large or malformed, or `redact` refuses it.
    """
    try:
        body = parse_strict_json(decode_body(request.body, request.headers.get("content-encoding")))
    except WireError as error:
        raise build_refusal(
            RelayFailure("too_large" if isinstance(error, TooLarge) else "bad_body", str(error))
        ) from error
    if redact:
        try:
            # Restore `model` unredacted. It must match a name in the policy, so it cannot leak a secret.
            redacted_body, headers = redact([body, headers])
            body = {**redacted_body, "model": body.get("model")}
        except RecursionError as error:
            raise Refused(Code.BAD_REQUEST, "The request is malformed: it nests too deeply.") from error
    return body, headers


def _build_model_list_response(policy: Policy, headers: Mapping[str, str]) -> Response:
    """List the Anthropic models in Anthropic's format for its clients, and the rest for other clients."""
    if "anthropic-version" in headers:
        model_names = [name for name, model in policy.models.items() if model.provider == "anthropic"]
        anthropic_models = [
            {"id": name, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
            for name in model_names
        ]
        return _build_json_response(
            {"data": anthropic_models, "has_more": False, "first_id": None, "last_id": None}
        )
    models = [
        {"id": name, "object": "model", "created": 0, "owned_by": model.provider}
        for name, model in policy.models.items()
        if model.provider != "anthropic"
    ]
    return _build_json_response({"object": "list", "data": models})


def _build_json_response(value: object) -> Response:
    return Response(200, {"content-type": "application/json"}, msgspec.json.encode(value))
