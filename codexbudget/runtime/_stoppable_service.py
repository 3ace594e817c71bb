"""`StoppableService`: the base class of the servers that `codex-api stop` can stop."""

import threading
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import anyio
from anyio.abc import TaskStatus

from ccxray_core.service import Service

from ..installation import Installation, LaunchHandle


class StoppableService(Service):
    """A server that is registered as a launch, and runs until its block exits or a stop is requested.

    A subclass implements `_open_server`.

    Args:
        installation: The installation in whose launch registry the server is registered.
    """

    def __init__(self, installation: Installation) -> None:
        self._launch_registry = installation.runs
        self._stop_event = threading.Event()
        self._bound_port: int | None = None

    @property
    def port(self) -> int:
        """The TCP port that the server listens on. Access raises `RuntimeError` before the server starts."""
        return self._require_started(self._bound_port)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server has stopped, as it does after `codex-api stop`.

        Args:
            timeout: The maximum time to wait, in seconds, or `None` to wait indefinitely.

        Returns:
            `True` if the server has stopped, or `False` if the timeout expired first.
        """
        return self._stop_event.wait(timeout)

    @abstractmethod
    def _open_server(self, launch: LaunchHandle) -> AbstractAsyncContextManager[int]:
        """Return a context manager that starts the server, yields its port, and shuts it down on exit."""

    def _require_started[Value](self, value: Value | None) -> Value:
        """Return `value`, which is `None` until the server starts. Raise `RuntimeError` if it is `None`."""
        if value is None:
            raise RuntimeError(f"this {type(self).__name__} has not started; use it in a `with` block")
        return value

    @asynccontextmanager
    async def _serve(self) -> AsyncIterator[None]:
        # The server has its own task, so that a stop request can shut it down while the block is still open.
        self._stop_event.clear()
        async with anyio.create_task_group() as tasks:
            launch: LaunchHandle = await tasks.start(self._run_until_stopped)
            yield
            if not self._stop_event.is_set():
                launch.request_stop()

    async def _run_until_stopped(self, *, task_status: TaskStatus[LaunchHandle]) -> None:
        """Register a launch, and run the server until a stop is requested."""
        try:
            with self._launch_registry.register_launch() as launch:
                async with self._open_server(launch) as self._bound_port:
                    task_status.started(launch)
                    await anyio.wait_readable(launch.stop_descriptor)
        finally:
            self._stop_event.set()
