"""Circuit breakers for a runaway agent: one for repeated tool calls and one for repeated errors."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

from ccxray_core.agents import detect_agent
from ccxray_core.wire import iter_tool_rounds, parse_request

from ..errors import Code, Refused
from ._loop_detection import ToolCallLoop, find_loop
from ._reservations import ReservationManager

_MAX_STOPPED_SESSIONS: Final = 1_024


class LoopBreaker:
    """Refuses a whole session, subagents included, from a loop in any thread until the next user prompt."""

    def __init__(self) -> None:
        self._loops_by_session: dict[str, ToolCallLoop] = {}

    def check_not_looping(self, headers: Mapping[str, str], body: Mapping[str, Any], threshold: int) -> None:
        """Refuse a request whose session is stopped, or whose conversation ends in a tool-call loop.

        A loop marks the session as stopped, and a new user prompt in its main thread clears the mark.

        Args:
            headers: The request headers, which identify the agent and the session.
            body: The decoded request body.
            threshold: The number of repetitions that counts as a loop. 0 disables the check.

        Raises:
            Refused: The request must not be sent. The code is `Code.REPEATED_CALL`.
        """
        if not threshold:
            return
        agent = detect_agent(headers)
        header_origin = agent.parse_origin(headers)
        session_key = header_origin.group_id or header_origin.session_id or ""
        if (
            session_key in self._loops_by_session
            and next(iter_tool_rounds(body, agent.is_prompt), None) is None
        ):
            # A subagent's task and a compaction request also look like user prompts.
            request_origin = agent.parse_origin(headers, parse_request(body))
            if request_origin.purpose == "compaction":
                # Allow compaction: a client with a full context must compact before it sends the next prompt.
                return
            if request_origin.role == "main" and request_origin.purpose is None:
                del self._loops_by_session[session_key]
        loop = self._loops_by_session.get(session_key) or find_loop(
            iter_tool_rounds(body, agent.is_prompt), threshold
        )
        if loop is None:
            return
        if session_key:
            self._loops_by_session[session_key] = loop
            if len(self._loops_by_session) > _MAX_STOPPED_SESSIONS:
                del self._loops_by_session[next(iter(self._loops_by_session))]
        raise Refused(Code.REPEATED_CALL, str(loop))


class ErrorCircuitBreaker:
    """Pauses a run after a number of consecutive identical errors. It is thread-safe.

    Attributes:
        has_paused: Whether this breaker paused the run. The gate resets it once the run is resumed.
    """

    def __init__(self, reservations: ReservationManager) -> None:
        self._reservations, self._lock = reservations, threading.Lock()
        self._last_error, self._consecutive_error_count, self._total_failure_count = "", 0, 0
        self.has_paused = False

    def begin_request(self, threshold: int) -> Callable[[str | None], None]:
        """Register the start of a request.

        Args:
            threshold: The number of consecutive identical errors that pauses the run. 0 disables pausing.

        Returns:
            A callback to call when the request ends, with None on success or else a description of the error.
                The description is stored in the ledger, so it must not contain provider text.
        """
        return partial(self._record_outcome, self._total_failure_count, threshold)

    def _record_outcome(self, failure_count_at_start: int, threshold: int, error: str | None) -> None:
        """Count `error`, or reset the count if it is None, and pause the run at `threshold`."""
        with self._lock:
            if error is None:
                self._consecutive_error_count = 0
                return
            # One outage fails every request in flight, so count a failure only if its request began after the
            # previous counted failure.
            if failure_count_at_start != self._total_failure_count:
                return
            self._total_failure_count += 1
            if error != self._last_error:
                self._last_error, self._consecutive_error_count = error, 0
            self._consecutive_error_count += 1
            if not threshold or self._consecutive_error_count < threshold:
                return
            self._consecutive_error_count = 0
        subject = (
            f"Run {run_tracker.run_id}" if (run_tracker := self._reservations.run_tracker) else "The run"
        )
        self._reservations.pause_run(
            Code.REPEATED_ERROR, f"{subject} is paused: {threshold} times in a row, {error}."
        )
        self.has_paused = True
