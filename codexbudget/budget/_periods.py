"""UTC day and month boundaries. Timestamps are Unix seconds, so the local time zone has no effect."""

from datetime import MAXYEAR, UTC, date, datetime, time, timedelta
from typing import Final, Literal

from ..errors import BudgetError, Code

MIDNIGHT_MARGIN_SECONDS: Final = 60
"""How long after the end of a request the provider may still bill it."""


def get_utc_day(timestamp: float) -> date:
    """Return the UTC date of the Unix time `timestamp`."""
    return datetime.fromtimestamp(timestamp, UTC).date()


def resolve_report_day(day: date | None, now: float) -> date:
    """Return `day`, or the UTC date of the Unix time `now` if `day` is None.

    Raises:
        BudgetError: `day` is before 1970 or in `datetime.MAXYEAR`. A report computes the adjacent months,
            which must be representable.
    """
    if day and not 1970 <= day.year < MAXYEAR:
        next_step = f"Use a year from 1970 to {MAXYEAR - 1}."
        raise BudgetError(Code.BAD_ARGUMENT, f"The day {day} is out of range.", next_step)
    return day or get_utc_day(now)


def get_reset_time(day: date, period: Literal["day", "month"] = "day") -> datetime:
    """Return the UTC midnight that ends the day or month (`period`) containing `day`."""
    if period == "month":
        return datetime.combine((day.replace(day=1) + timedelta(days=31)).replace(day=1), time(), UTC)
    return datetime.combine(day + timedelta(days=1), time(), UTC)


def list_billable_days(started_at: float, ended_at: float) -> list[date]:
    """List every UTC day on which the provider might bill a request.

    Args:
        started_at: The Unix time at which the request started.
        ended_at: The Unix time at which the request ended.

    Returns:
        The days from `started_at` until `MIDNIGHT_MARGIN_SECONDS` after `ended_at`, in ascending order.
    """
    first_day, last_day = (
        get_utc_day(started_at),
        get_utc_day(max(started_at, ended_at) + MIDNIGHT_MARGIN_SECONDS),
    )
    return [first_day + timedelta(days=offset) for offset in range((last_day - first_day).days + 1)]
