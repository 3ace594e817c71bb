"""A base class that provides both `with` and `async with` from one async implementation.

A service runs on its own event loop in a dedicated thread. It therefore works from synchronous code, from any
thread and alongside a running event loop, and a caller that blocks its own loop cannot stall it.
"""

import threading
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Self

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Return the exception inside nested single-member exception groups, or else `error` itself.

    Args:
        error: An exception, which task groups may have wrapped.
    """
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


class Service(ABC):
    """A sync and async context manager that runs `_serve` on a background event loop.

    Entering a service that is already running raises `RuntimeError`. Entering it after it has exited runs
    `_serve` again.
    """

    _exit_stack: ExitStack | None = None
    _running_portal: BlockingPortal | None = None

    @abstractmethod
    def _serve(self) -> AbstractAsyncContextManager[object]:
        """Return the async context manager that starts and stops the service on its event loop."""

    @property
    def _portal(self) -> BlockingPortal:
        """The portal into the service's event loop, available only while the service runs."""
        if self._running_portal is None:
            raise RuntimeError(f"this {type(self).__name__} is not running; use it in a `with` block")
        return self._running_portal

    def __enter__(self) -> Self:
        if self._exit_stack is not None:
            raise RuntimeError(f"this {type(self).__name__} is already running")
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            try:
                stack.enter_context(portal.wrap_async_context_manager(self._serve()))
            except BaseExceptionGroup as group:
                cause = unwrap_exception_group(group)
                raise cause from cause.__cause__
            self._exit_stack, self._running_portal = stack.pop_all(), portal
        return self

    def __exit__(self, *_exception: object) -> None:
        # Do not propagate the caller's exception into the service: it would cancel work that is about to
        # finish.
        stack, self._exit_stack, self._running_portal = self._exit_stack, None, None
        if stack is not None:
            stack.close()

    async def __aenter__(self) -> Self:
        # asyncio can cancel the waiting task but not the worker thread. After a cancellation both try to
        # acquire `handoff_lock`, and the one that comes second stops the service.
        handoff_lock = threading.Lock()

        def start_service() -> None:
            self.__enter__()
            if not handoff_lock.acquire(blocking=False):
                self.__exit__()

        try:
            await anyio.to_thread.run_sync(start_service)
        except anyio.get_cancelled_exc_class():
            if not handoff_lock.acquire(blocking=False):
                threading.Thread(target=self.__exit__).start()
            raise
        return self

    async def __aexit__(self, *_exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.__exit__)
