"""The recorder: a background thread that parses and stores exchanges after they are delivered.

Recording never delays or fails a request. When the backlog exceeds half of its limit, the thread omits
bodies, which are the slowest part to store. At the limit, new exchanges are dropped. Both cases produce a
warning.
"""

import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Final

import anyio
import attrs

from ..agents import Observer
from ..errors import RecordError
from ..observation import Observation
from ..text import escape_for_display
from ..wire import MAX_CAPTURE_BYTES, Capture, decode_body
from ._http import Request

MAX_BACKLOG_BYTES: Final = 256 * 1024 * 1024
_CAPTURE_OVERHEAD_BYTES: Final = 4096
_POLL_INTERVAL_SECONDS: Final = 0.005
_RESPONSE_TIMEOUT_SECONDS: Final = 3
_STORE_TIMEOUT_SECONDS: Final = 15
_SHUTDOWN_TIMEOUT_SECONDS: Final = 30
_log: Final = logging.getLogger("ccxray_core.relay")


class Recorder:
    """The recording thread and its bounded queue of tasks. Use `open_recorder`.

    Args:
        max_backlog_bytes: The maximum total size of the queued exchanges.
    """

    def __init__(self, max_backlog_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._max_backlog_bytes, self._backlog_bytes = max_backlog_bytes, 0
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Callable[[bool], None], int] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, name="recorder", daemon=True)
        self._thread.start()

    def submit_task(self, task: Callable[[bool], None], size_bytes: int) -> bool:
        """Queue a task for the recording thread, without blocking.

        Args:
            task: Called with whether the backlog exceeds half of its limit. It must not raise.
            size_bytes: The memory that `task` retains, which counts towards the backlog until it has run.

        Returns:
            False if `task` was dropped because the backlog is full.
        """
        with self._lock:
            if self._backlog_bytes + size_bytes > self._max_backlog_bytes:
                return False
            self._backlog_bytes += size_bytes
        self._queue.put((task, size_bytes))
        return True

    async def aclose(self) -> None:
        """Stop the recording thread, waiting up to 30 seconds for it to record the backlog."""
        self._queue.put(None)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._thread.join, _SHUTDOWN_TIMEOUT_SECONDS)

    def _process_queue(self) -> None:
        """Run queued tasks until the None sentinel arrives."""
        while entry := self._queue.get():
            task, size_bytes = entry
            task(self._backlog_bytes - size_bytes > self._max_backlog_bytes // 2)
            with self._lock:
                self._backlog_bytes -= size_bytes
            # Free the exchange now, because the next `get` may block indefinitely.
            del entry, task


@asynccontextmanager
async def open_recorder(max_backlog_bytes: int = MAX_BACKLOG_BYTES) -> AsyncIterator[Recorder]:
    """Run the recording thread. On exit, wait up to 30 seconds for it to record the backlog.

    Args:
        max_backlog_bytes: The maximum total size of the queued exchanges.

    Yields:
        The running recorder.
    """
    async with aclosing(Recorder(max_backlog_bytes)) as recorder:
        yield recorder


class RecorderHandle:
    """One client's handle for submitting exchanges to a shared `Recorder`.

    Args:
        recorder: The recorder whose thread processes the exchanges.
        on_observation: Called on the recording thread to store each observation.
        on_warning: Called with the message of the first recording failure. The default logs an error.

    Attributes:
        request_count: The number of model requests received, whatever their result.
        error_message: The message of the first recording failure, or None if there has been none.
    """

    def __init__(
        self,
        recorder: Recorder,
        on_observation: Callable[[Observation], None],
        on_warning: Callable[[str], None] | None = None,
    ) -> None:
        self.request_count = 0
        self.error_message: str | None = None
        self._recorder = recorder
        self._on_observation = on_observation
        self._on_warning = on_warning or _log.error
        self._observer = Observer()
        self._in_flight_count = 0
        # Each counter has one writer, the event loop or the recording thread, so neither needs a lock.
        self._submitted_count = self._processed_count = 0

    async def wait_until_recorded(self) -> None:
        """Wait until in-flight requests have finished and queued exchanges are recorded.

        Both waits have a timeout, so a client that continues to send cannot block the caller. A timeout
        raises nothing, so exchanges may still be unrecorded on return.
        """
        with anyio.move_on_after(_RESPONSE_TIMEOUT_SECONDS):
            while self._in_flight_count:
                await anyio.sleep(_POLL_INTERVAL_SECONDS)
        with anyio.move_on_after(_STORE_TIMEOUT_SECONDS):
            while self._processed_count < self._submitted_count:
                await anyio.sleep(_POLL_INTERVAL_SECONDS)

    @contextmanager
    def track_request(self) -> Iterator[None]:
        """Count a request as in flight during the context, so that `wait_until_recorded` waits for it."""
        self._in_flight_count += 1
        try:
            yield
        finally:
            self._in_flight_count -= 1

    def submit_capture(self, capture: Capture, original_request: Request | None = None) -> None:
        """Queue an exchange for recording, without blocking. A full backlog drops it, with a warning.

        Args:
            capture: The request as it was sent, and its response.
            original_request: The request as the client sent it, or None if no interceptor edited it.
        """
        original_size_bytes = len(original_request.body) if original_request else 0
        size_bytes = capture.size_bytes + original_size_bytes + _CAPTURE_OVERHEAD_BYTES
        if self._recorder.submit_task(partial(self._record_capture, capture, original_request), size_bytes):
            self._submitted_count += 1
        else:
            self._report_failure("Some turns were not recorded, because the recording backlog was full.")

    def _record_capture(
        self, capture: Capture, original_request: Request | None, is_backlogged: bool
    ) -> None:
        """Parse `capture` and store its observations, without their bodies if `is_backlogged`.

        An exception is passed to `_report_failure` and never raised.
        """
        try:
            for observation in self._observer.observe(capture):
                if is_backlogged and observation.bodies:
                    self._report_failure(
                        "Some bodies were not recorded, because the recording backlog was too large."
                    )
                    observation = attrs.evolve(observation, bodies=None)
                if original_request and observation.bodies:
                    encoding = original_request.headers.get("content-encoding")
                    original_body = decode_body(original_request.body, encoding, MAX_CAPTURE_BYTES)
                    bodies = attrs.evolve(observation.bodies, original_request=original_body)
                    observation = attrs.evolve(observation, bodies=bodies)
                if observation.turns or observation.quotas or observation.results or observation.rate_limited:
                    self._on_observation(observation)
        except Exception as error:
            _log.debug("Recording failed", exc_info=True)
            cause = str(error) if isinstance(error, RecordError) else f"{error!r}."
            cause = escape_for_display(cause, 1000)
            self._report_failure(f"A turn was not recorded, though the agent was not affected: {cause}")
        finally:
            self._processed_count += 1

    def _report_failure(self, error_message: str) -> None:
        """Save `error_message` and pass it to `on_warning`, unless a failure was already reported."""
        if self.error_message is None:
            self.error_message = error_message
            # `on_warning` may log to the same full disk that caused the failure. Its exception must neither
            # end the recording thread, which all launches share, nor fail a request.
            with suppress(Exception):
                self._on_warning(error_message)
