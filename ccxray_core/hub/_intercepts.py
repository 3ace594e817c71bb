"""A hub's armed sessions, and the intercepted requests that wait there for a decision.

A held request is not redacted yet, so it is stored only in memory. Only `forward` lets it be sent.
"""

import asyncio
import secrets
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Final, Literal

import anyio
import attrs

from ..errors import RecordError
from ..text import escape_for_display
from ..turn import Role
from ..wire import MAX_BODY_BYTES, Api, TooLarge, WireError, parse_json_object, parse_strict_json
from ._state_directory import HubDirectory

EVERY_SESSION: Final = "*"
"""The session id that matches every session. Disarming it leaves individually armed sessions armed."""
DEFAULT_TIMEOUT_SECONDS: Final = 120
# Codex times out after five minutes without data from the provider, and then resends the request.
MAX_TIMEOUT_SECONDS: Final = 240
MAX_HELD_REQUESTS: Final = 64
MAX_HELD_BYTES: Final = 256 * 1024 * 1024
_MAX_ARMED_SESSIONS: Final = 256
_MAX_SESSION_ID_LENGTH: Final = 200
# These fields determine the response format that the client expects.
_IMMUTABLE_FIELDS: Final = ("stream", "type", "stream_id")


@attrs.frozen(kw_only=True)
class HeldRequest:
    """An intercepted model request that waits for a decision.

    Attributes:
        id: The id to pass to `Intercepts.get`, `forward` and `reject`.
        session_id: The id of the request's session, or None if the agent sent none.
        agent: The agent's name, or None if the client is not recognized.
        model: The requested model, or None if the body names none.
        role: The request's role in its session, as in `Turn.role`, or None if it is unknown.
        purpose: The purpose of a side call, as in `Turn.purpose`, or None.
        api: The provider API that the request calls.
        transport: `http` or `websocket`.
        is_budgeted: Whether the request must still pass the budget gate, edited or not.
        held_at: The time of interception, in Unix seconds.
        expires_at: The time at which the request is rejected if there is no decision, in Unix seconds.
        headers: The request headers, without credentials.
        body: The body as the agent sent it, decompressed and not redacted.
    """

    id: str = attrs.field(factory=lambda: secrets.token_hex(8))
    session_id: str | None
    agent: str | None
    model: str | None
    role: Role | None
    purpose: str | None
    api: Api
    transport: Literal["http", "websocket"]
    is_budgeted: bool
    held_at: float
    expires_at: float
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: bytes = attrs.field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Convert the request to JSON types.

        Returns:
            Every field except `body`, and the body's length as `size_bytes`.
        """
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "body")
        return {**fields, "size_bytes": len(self.body)}


@attrs.frozen(kw_only=True)
class Decision:
    """The decision on an intercepted request. With neither field set, the request is sent unchanged.

    Attributes:
        edited: The JSON body to send in place of the original, or None if there is no edit.
        rejection: The error message for the agent, or None if the request is not rejected.
    """

    edited: bytes | None = None
    rejection: str | None = None


class Intercepts:
    """A hub's intercept controls, available as `Hub.intercepts`. All methods are thread-safe.

    The requests of a session that is armed here are held here, whichever hub or gateway of the same history
    directory relays them.

    Args:
        hub_directory: The state directory of the hub that holds the requests.

    Attributes:
        revision: A counter that increases with each change to the armed sessions or held requests.
    """

    revision: int

    def __init__(self, hub_directory: HubDirectory) -> None:
        self.revision = 0
        self._hub_directory, self._timeouts_by_session = hub_directory, hub_directory.read_armed_sessions()
        self._pending_by_id: dict[str, tuple[HeldRequest, Future[Decision]]] = {}
        self._changed = threading.Condition()

    def arm(self, session_id: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        """Start to intercept each model request of a session and its subagents.

        Arming a session again replaces its timeout, for later requests only.

        Args:
            session_id: The id that the agent sends, or `EVERY_SESSION`.
            timeout_seconds: The time from 1 to 240 seconds (by default 120) after which a held request is
                rejected.

        Raises:
            RecordError: An argument is invalid, 256 other sessions are armed, or the change cannot be
                saved.
        """
        if not (0 < len(session_id) <= _MAX_SESSION_ID_LENGTH and session_id.isprintable()):
            raise RecordError(
                f"`session_id` must be 1 to {_MAX_SESSION_ID_LENGTH} printable characters, "
                f"got {escape_for_display(session_id)!r}. `ccxray usage` lists the sessions."
            )
        if not 1 <= timeout_seconds <= MAX_TIMEOUT_SECONDS:
            raise RecordError(
                f"`timeout_seconds` must be from 1 to {MAX_TIMEOUT_SECONDS} seconds, got {timeout_seconds}."
            )
        with self._changed:
            if (
                len(timeouts_by_session := {**self._timeouts_by_session, session_id: timeout_seconds})
                > _MAX_ARMED_SESSIONS
            ):
                raise RecordError(
                    f"{_MAX_ARMED_SESSIONS} sessions are armed, which is the limit. Disarm one first."
                )
            self._save_armed_sessions(timeouts_by_session)

    def disarm(self, session_id: str) -> None:
        """Stop intercepting a session's requests. Requests that are already held stay held.

        Args:
            session_id: The id that was passed to `arm`. An id that is not armed is ignored.

        Raises:
            RecordError: The change cannot be saved.
        """
        with self._changed:
            self._save_armed_sessions(
                {
                    armed_session_id: timeout_seconds
                    for armed_session_id, timeout_seconds in self._timeouts_by_session.items()
                    if armed_session_id != session_id
                }
            )

    def armed(self) -> dict[str, float]:
        """List the armed sessions.

        Returns:
            Each session's timeout in seconds, by session id.
        """
        return dict(self._timeouts_by_session)

    def held(self) -> list[HeldRequest]:
        """List the held requests.

        Returns:
            The requests that wait for a decision, oldest first.
        """
        with self._changed:
            return [request for request, _ in self._pending_by_id.values()]

    def wait(self, timeout: float | None = None) -> HeldRequest | None:
        """Block until at least one request is held.

        Args:
            timeout: The maximum wait in seconds, or None to wait indefinitely.

        Returns:
            The oldest held request, which stays held, or None if the timeout expired.
        """
        with self._changed:
            return next(iter(self._changed.wait_for(self.held, timeout)), None)

    def get(self, request_id: str) -> HeldRequest:
        """Look up a held request.

        Args:
            request_id: The request's `HeldRequest.id`.

        Returns:
            The request, which stays held.

        Raises:
            RecordError: No request with that id is held.
        """
        with self._changed:
            if request_id not in self._pending_by_id:
                raise RecordError(
                    f"Request {escape_for_display(request_id, 80)!r} is not held any more: it was forwarded "
                    "or rejected, it timed out, its agent disconnected, or the id is wrong. "
                    "Check the id, or have the agent send the request again."
                )
            request, _ = self._pending_by_id[request_id]
            return request

    def forward(self, request_id: str, body: bytes | None = None) -> None:
        """Let a held request continue, optionally with an edited body.

        Args:
            request_id: The request's `HeldRequest.id`.
            body: The replacement JSON object. The original bytes are sent if it is None or has the same JSON
                value.

        Raises:
            RecordError: The request is not held, or `body` is not a JSON object, exceeds 32 MiB or
                changes `stream`, `type` or `stream_id`. After an invalid edit, the request stays held.
        """
        original_body = self.get(request_id).body
        self._resolve_request(
            request_id, Decision(edited=None if body is None else _validate_edit(original_body, body))
        )

    def reject(self, request_id: str, reason: str = "") -> None:
        """Reject a held request. The agent displays the error and does not retry.

        Args:
            request_id: The request's `HeldRequest.id`.
            reason: Text to add to the agent's error message.

        Raises:
            RecordError: No request with that id is held.
        """
        reason_suffix = f": {escape_for_display(reason, 500).rstrip('.')}" if reason.strip() else ""
        self._resolve_request(
            request_id, Decision(rejection=f"The request was rejected in ccxray{reason_suffix}.")
        )

    async def hold_request(self, request: HeldRequest) -> Decision:
        """Hold a request until it is forwarded or rejected. The hub calls this for each intercepted request.

        Args:
            request: The request, which `held` lists until this call ends.

        Returns:
            The decision, which is a rejection if `request` expires or exceeds a limit on held requests.
        """
        decision_future: Future[Decision] = Future()
        with self._changed:
            size_bytes = sum(len(held_request.body) for held_request in (*self.held(), request))
            if len(self._pending_by_id) >= MAX_HELD_REQUESTS or size_bytes > MAX_HELD_BYTES:
                return Decision(rejection="ccxray holds too many requests already. Decide on those first.")
            self._pending_by_id[request.id] = request, decision_future
            self._notify_change()
        try:
            # A running future is not cancelled with its waiter, so a last-moment decision still applies.
            decision_future.set_running_or_notify_cancel()
            with anyio.move_on_after(request.expires_at - time.time()):
                # anyio has no event that both the loop's thread and other threads can set without blocking.
                await asyncio.wrap_future(decision_future)
        finally:
            timeout_seconds = round(request.expires_at - request.held_at)
            timeout_message = f"The request was held in ccxray for {timeout_seconds} s with no decision."
            with suppress(RecordError):
                self._resolve_request(request.id, Decision(rejection=timeout_message))
        return decision_future.result()

    def _resolve_request(self, request_id: str, decision: Decision) -> None:
        """Remove the held request `request_id` and deliver `decision` to its waiter.

        Raises:
            RecordError: No request with that id is held.
        """
        with self._changed:
            _, decision_future = self._pending_by_id.pop(self.get(request_id).id)
            decision_future.set_result(decision)
            self._notify_change()

    def _save_armed_sessions(self, timeouts_by_session: dict[str, float]) -> None:
        """Replace the armed sessions, on disk and then in memory. The caller must hold `_changed`."""
        try:
            self._hub_directory.write_armed_sessions(timeouts_by_session)
        except OSError as error:
            display_path = escape_for_display(self._hub_directory.history_directory, 1000)
            raise RecordError(
                f"The armed sessions are unchanged, because {display_path} cannot be written to: "
                f"{error.strerror}. Check the directory's permissions and free space."
            ) from error
        self._timeouts_by_session = timeouts_by_session
        self._notify_change()

    def _notify_change(self) -> None:
        """Increment `revision` and wake the threads in `wait`. The caller must hold `_changed`."""
        self.revision += 1
        self._changed.notify_all()


def _validate_edit(original_body: bytes, edited_body: bytes) -> bytes | None:
    """Return `edited_body` without a BOM, or None if it has the same JSON value as `original_body`.

    Raises:
        RecordError: `edited_body` is too large, is not a JSON object or changes an immutable field.
    """
    try:
        if len(edited_body) > MAX_BODY_BYTES:
            raise TooLarge("the body", MAX_BODY_BYTES)
        original_fields, edited_fields = parse_json_object(original_body), parse_strict_json(edited_body)
    except WireError as error:
        raise RecordError(f"The edit was not sent, as {error}. Correct it and forward it again.") from error
    for field in _IMMUTABLE_FIELDS if original_fields else ():
        if original_fields.get(field) != edited_fields.get(field):
            raise RecordError(
                f'The edit was not sent, as it changes "{field}", so the agent could not read the response. '
                "Restore that field and forward the request again."
            )
    return None if original_fields == edited_fields else edited_body.decode("utf-8-sig").encode()
