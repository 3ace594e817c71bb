"""The client and server of the intercept RPC, which sends a request to the hub that armed its session.

The caller is a relay in any process. The HTTP call stays open while the request is held, so each end detects
the termination of the other.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

import anyio
import msgspec
from aiohttp import web

from ..agents import Agent, RequestOrigin, detect_agent
from ..history import get_default_history_directory
from ..redact import redact_headers
from ..relay import (
    RelayFailure,
    Request,
    Upload,
    UpstreamError,
    compare_tokens,
    has_loopback_host,
    open_upstream_client,
    parse_bearer_token,
    parse_request_head,
)
from ..wire import MAX_CAPTURE_BYTES, Api, ModelRequest, WireError, decode_body, parse_request
from ._intercepts import EVERY_SESSION, Decision, HeldRequest, Intercepts
from ._state_directory import HubAddress, HubDirectory, find_armed_hubs

INTERCEPT_RPC_PATH: Final = "/intercept/ask"
_RPC_GRACE_SECONDS: Final = 5


class HubInterceptor:
    """An `Interceptor` that sends each request of an armed session to the hub that armed the session.

    While no session is armed, it adds one directory listing to each request.

    Args:
        history_directory: The directory whose hubs are consulted. The default is the user's.
        is_budgeted: Whether the relay has a budget gate, which is reported in `HeldRequest.is_budgeted`.
    """

    def __init__(self, history_directory: Path | None = None, *, is_budgeted: bool = False) -> None:
        self._history_directory = history_directory or get_default_history_directory()
        self._is_budgeted = is_budgeted

    def should_review(self, headers: Mapping[str, str]) -> bool:
        """Return whether a request may belong to an armed session.

        Args:
            headers: The request headers.

        Returns:
            True if a hub has armed the session, or if any is armed and `headers` have no session id.
        """
        if not (armed_sessions_by_hub := find_armed_hubs(self._history_directory)):
            return False
        origin = (agent := detect_agent(headers)).parse_origin(headers)
        return origin.session_id is None or _find_armed_hub(agent, origin, armed_sessions_by_hub) is not None

    async def review_request(self, request: Request, api: Api) -> bytes | RelayFailure | None:
        """Send `request` to the hub that armed its session, and wait for the decision.

        Args:
            request: The client's request.
            api: The provider API that `request` calls.

        Returns:
            The edited body, None to send `request` unchanged, or a `RelayFailure` if it is rejected, its body
                cannot be decoded or the hub stops responding.
        """
        agent = detect_agent(request.headers)
        body, model_request = await anyio.to_thread.run_sync(_decode_request, request, agent)
        origin = agent.parse_origin(request.headers, model_request)
        if not (
            agent.is_turn(model_request)
            and (armed_hub := _find_armed_hub(agent, origin, find_armed_hubs(self._history_directory)))
        ):
            return None
        if isinstance(body, RelayFailure):
            return body
        hub, session_id, timeout_seconds = armed_hub
        held_request = HeldRequest(
            session_id=session_id,
            agent=agent.name,
            model=model_request.model,
            role=origin.role,
            purpose=origin.purpose,
            api=api,
            transport="websocket" if request.is_websocket_upgrade else "http",
            is_budgeted=self._is_budgeted,
            held_at=(now := time.time()),
            expires_at=now + timeout_seconds,
            headers=redact_headers(request.headers),
            body=body,
        )
        decision = Decision(rejection="The request was held in ccxray, whose hub then stopped responding.")
        if address := hub.read_address():
            with anyio.move_on_after(timeout_seconds + _RPC_GRACE_SECONDS):
                decision = await _request_decision(address, held_request) or decision
        return (
            RelayFailure("rejected", f"{decision.rejection} Nothing was sent.")
            if decision.rejection
            else decision.edited
        )


def _decode_request(request: Request, agent: Agent) -> tuple[bytes | RelayFailure, ModelRequest]:
    """Return the decompressed body and its parsed form, or a failure and an empty `ModelRequest`."""
    try:
        body = decode_body(request.body, request.headers.get("content-encoding"), MAX_CAPTURE_BYTES)
    except WireError as error:
        return RelayFailure("bad_body", f"its session is armed in ccxray, and {error}"), ModelRequest()
    return body, parse_request(body, agent.name)


def _find_armed_hub(
    agent: Agent, origin: RequestOrigin, armed_sessions_by_hub: Mapping[HubDirectory, Mapping[str, float]]
) -> tuple[HubDirectory, str | None, float] | None:
    """Return the hub, session id and timeout in seconds that apply to `origin`, or None if none is armed.

    A hub that armed the specific session takes precedence over one that armed `EVERY_SESSION`.
    """
    for hub, timeouts_by_session in armed_sessions_by_hub.items():
        for session_id, timeout_seconds in timeouts_by_session.items():
            if agent.is_in_session(origin, session_id):
                return hub, session_id, timeout_seconds
    wildcard_hubs = (
        hub
        for hub, timeouts_by_session in armed_sessions_by_hub.items()
        if EVERY_SESSION in timeouts_by_session
    )
    return next(
        ((hub, origin.session_id, armed_sessions_by_hub[hub][EVERY_SESSION]) for hub in wildcard_hubs), None
    )


async def _request_decision(address: HubAddress, held_request: HeldRequest) -> Decision | None:
    """Post `held_request` to the hub at `address` and return its decision, or None if the call fails."""
    request = Request(
        "POST",
        address.url + INTERCEPT_RPC_PATH,
        {"authorization": f"Bearer {address.reading_token}"},
        msgspec.msgpack.encode(held_request),
    )
    # The relay's own client is not used, because it may be user-supplied.
    with suppress(UpstreamError, ValueError):
        async with (
            open_upstream_client(use_proxy=False) as client,
            client.stream_response(request) as response,
        ):
            if response.status == 200:
                # `read` is limited to the size of an edit, which the encoded decision can exceed.
                body = b"".join([chunk async for chunk in response.iter_raw_chunks()])
                return msgspec.msgpack.decode(body, type=Decision)
    return None


async def handle_intercept_rpc(
    raw_request: web.BaseRequest, address: HubAddress, intercepts: Intercepts
) -> web.StreamResponse:
    """Authenticate an intercept RPC, hold its request in `intercepts`, and respond with the decision."""
    request = parse_request_head(raw_request)
    if not (
        has_loopback_host(request)
        and compare_tokens(parse_bearer_token(request.headers), address.reading_token)
    ):
        return web.Response(status=401, text="The intercept RPC requires the hub's read token.\n")
    body = await Upload(raw_request, 2 * MAX_CAPTURE_BYTES).read()
    try:
        held_request = msgspec.msgpack.decode(
            b"" if isinstance(body, RelayFailure) else body, type=HeldRequest
        )
    except ValueError:
        return web.Response(status=400, text="The body is not a MessagePack-encoded HeldRequest.\n")
    del body
    return web.Response(body=msgspec.msgpack.encode(await intercepts.hold_request(held_request)))
