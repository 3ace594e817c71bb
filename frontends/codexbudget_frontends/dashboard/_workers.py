"""A pool of worker processes that execute history queries.

On a thread, a slow query would compete with the relay for the GIL and delay every agent's stream.
"""

import pickle
import selectors
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Final

import anyio

from ccxray_core.python_worker import build_worker_argv

from ._responses import JsonResponse, build_error_response

_BASE_WORKER_COUNT: Final = 2
_MAX_WORKER_COUNT: Final = 4
# Starting a worker is slow. A query therefore waits this long for a busy worker before another is started,
# and an abandoned query runs for up to this long before its worker is killed.
_BUSY_WORKER_TIMEOUT_SECONDS: Final = 0.5


class _Worker:
    """A subprocess that executes one query at a time, exchanging pickles over stdin and stdout."""

    def __init__(self, history_directory: Path) -> None:
        argv = build_worker_argv(f"{__package__}._query_routes", "run_worker", str(history_directory))
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, cwd="/", start_new_session=True)

    def execute_query(
        self, route: str, query: dict[str, str], abandoned_event: threading.Event
    ) -> JsonResponse:
        """Send a query and block until its response. Kill the process if `abandoned_event` is set."""
        assert self.process.stdin and self.process.stdout
        pickle.dump((route, query), self.process.stdin)
        self.process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            while not selector.select(_BUSY_WORKER_TIMEOUT_SECONDS):
                if abandoned_event.is_set():
                    self.process.kill()
        response: JsonResponse = pickle.load(self.process.stdout)
        return response

    def close(self) -> None:
        """Kill the process and wait for it to exit."""
        with suppress(OSError), self.process:
            self.process.kill()


class WorkerPool:
    """Runs queries on `_BASE_WORKER_COUNT` processes, and on up to `_MAX_WORKER_COUNT` under load."""

    def __init__(self, history_directory: Path) -> None:
        self._history_directory, self._is_closed = history_directory, False
        self._limiter = anyio.CapacityLimiter(_MAX_WORKER_COUNT)
        self._base_slots = anyio.Semaphore(_BASE_WORKER_COUNT)
        self._lock = threading.Lock()
        self._idle_workers: list[_Worker] = []

    def start_workers(self) -> None:
        """Start the base workers in advance, so that they initialize while the browser loads the page."""
        with self._lock, suppress(OSError):
            while len(self._idle_workers) < _BASE_WORKER_COUNT:
                self._idle_workers.insert(0, _Worker(self._history_directory))

    async def execute_query(self, route: str, query: dict[str, str]) -> JsonResponse:
        """Execute the GET route `route` on a worker. A worker failure produces a 503 response."""
        abandoned_event, has_slot = threading.Event(), False
        with anyio.move_on_after(_BUSY_WORKER_TIMEOUT_SECONDS):
            await self._base_slots.acquire()
            has_slot = True
        try:
            return await anyio.to_thread.run_sync(
                self._execute_blocking,
                route,
                query,
                abandoned_event,
                abandon_on_cancel=True,
                limiter=self._limiter,
            )
        finally:
            abandoned_event.set()
            if has_slot:
                self._base_slots.release()

    def close(self) -> None:
        """Kill the idle workers. The worker of a running or later query is killed when that completes."""
        with self._lock:
            self._is_closed, idle_workers, self._idle_workers = True, self._idle_workers, []
        for worker in idle_workers:
            worker.close()

    def _execute_blocking(
        self, route: str, query: dict[str, str], abandoned_event: threading.Event
    ) -> JsonResponse:
        """Execute a query on a worker, then return the worker to the pool or, after a failure, kill it."""
        worker = None
        try:
            worker = self._acquire_worker()
            response = worker.execute_query(route, query, abandoned_event)
            with self._lock:
                if not self._is_closed and len(self._idle_workers) < _MAX_WORKER_COUNT:
                    self._idle_workers.append(worker)
                    worker = None
            return response
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            return build_error_response(
                503, f"The history query process failed ({error}). Retry the request."
            )
        finally:
            if worker:
                worker.close()

    def _acquire_worker(self) -> _Worker:
        """Remove a live idle worker from the pool and return it, or start a new one."""
        with self._lock:
            while self._idle_workers:
                if (worker := self._idle_workers.pop()).process.poll() is None:
                    return worker
                worker.close()
        return _Worker(self._history_directory)
