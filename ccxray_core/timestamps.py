"""Parsing of the timestamps in provider responses and agent transcripts."""

from datetime import UTC, datetime
from typing import Final

_MAX_TIMESTAMP: Final = 253_370_764_800  # The start of the year 9999, the last that `datetime` supports.


def parse_timestamp(timestamp: str | float | None) -> float | None:
    """Convert a timestamp to Unix seconds.

    Args:
        timestamp: ISO 8601 text, which is in UTC unless it has an offset, Unix seconds or Unix milliseconds.

    Returns:
        The Unix time, or `None` if `timestamp` is missing, malformed or outside the years 1970 to 9998.
    """
    if isinstance(timestamp, str):
        try:
            parsed_time = datetime.fromisoformat(timestamp)
        except ValueError:
            return None
        timestamp = (parsed_time if parsed_time.tzinfo else parsed_time.replace(tzinfo=UTC)).timestamp()
    elif timestamp and timestamp > _MAX_TIMESTAMP:
        timestamp /= 1000
    return timestamp if timestamp and 0 < timestamp < _MAX_TIMESTAMP else None
