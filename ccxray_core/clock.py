"""An injectable source of wall-clock time and monotonic time."""

import time
from typing import Final, Protocol

__all__ = ["SYSTEM_CLOCK", "Clock"]

# `time.monotonic` stops while the system is suspended. Linux's CLOCK_BOOTTIME and macOS's CLOCK_MONOTONIC
# keep counting.
_UPTIME_CLOCK_ID: Final[int] = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Clock(Protocol):
    """A wall clock paired with a monotonic clock."""

    def now(self) -> float:
        """Return the wall-clock time in Unix seconds. It may be wrong, or step in either direction."""

    def uptime(self) -> float:
        """Return monotonic seconds since an arbitrary origin, including time spent suspended."""


class _SystemClock:
    """The `Clock` of the operating system."""

    def now(self) -> float:
        return time.time()

    def uptime(self) -> float:
        return time.clock_gettime(_UPTIME_CLOCK_ID)


SYSTEM_CLOCK: Final[Clock] = _SystemClock()
"""The machine's real clock."""
