"""A manually controlled clock for tests."""

from datetime import datetime


class FakeClock:
    """A clock that changes only through `advance` and `step`.

    Args:
        start: The initial wall-clock time, as an aware `datetime` or an ISO 8601 string with a time zone.

    Raises:
        ValueError: `start` has no time zone, or is not valid ISO 8601.
    """

    def __init__(self, start: datetime | str) -> None:
        start_time = datetime.fromisoformat(start) if isinstance(start, str) else start
        if start_time.tzinfo is None:
            raise ValueError(f"start must include a time zone, as in 2027-01-02T12:00:00Z, got {start!r}")
        self._now, self._uptime = start_time.timestamp(), 0.0

    def now(self) -> float:
        """Return the wall-clock time, in Unix seconds."""
        return self._now

    def uptime(self) -> float:
        """Return the monotonic time in seconds, which starts at 0."""
        return self._uptime

    def advance(self, seconds: float) -> None:
        """Simulate elapsed time, by advancing both `now` and `uptime`.

        Args:
            seconds: The elapsed time.
        """
        self._now += seconds
        self._uptime += seconds

    def step(self, seconds: float) -> None:
        """Simulate a clock adjustment, by changing `now` but not `uptime`.

        Args:
            seconds: The offset to add. A negative value sets the clock back.
        """
        self._now += seconds
