"""The burn rate of a limit, and the time at which the limit is projected to be exhausted."""

from collections.abc import Sequence
from typing import Final

import attrs

from ._limits import Balance
from ._periods import get_reset_time
from ._records import Record, RequestState

_SECONDS_PER_HOUR: Final = 3600
# A lower bound on the averaging window, so that a single recent request does not inflate the rate.
_MIN_WINDOW_SECONDS: Final = 300


@attrs.frozen
class BurnRate:
    """The rate at which a limit is being consumed.

    Attributes:
        per_hour: The usage per hour, in the limit's unit.
        exhausted_at: The Unix time at which the limit is exhausted at this rate, or None if there was no
            usage or the limit resets first.
    """

    per_hour: int
    exhausted_at: float | None


def compute_burn_rate(balance: Balance, recent_records: Sequence[Record], now: float) -> BurnRate:
    """Compute a limit's burn rate from the requests that started within an hour of `now`.

    The averaging window starts at the earliest of those requests. Requests in flight are excluded.

    Args:
        balance: The current balance of the limit.
        recent_records: The most recent requests. Those that do not count against the limit are ignored.
        now: The current Unix time.

    Returns:
        The hourly rate and the projected exhaustion time.
    """
    limit = balance.limit
    window_records = [
        record
        for record in recent_records
        if now - _SECONDS_PER_HOUR <= record.started_at <= now + _SECONDS_PER_HOUR
        and record.phase is not RequestState.RESERVED
        and (limit.scope in (None, record.pool) or record.model in limit.models)
    ]
    window_usage = sum(
        {"tokens": record.charged_tokens, "micro_usd": record.charged_micro_usd or 0, "requests": 1}[
            limit.unit
        ]
        for record in window_records
    )
    if not window_usage:
        return BurnRate(0, None)
    per_second = window_usage / max(
        _MIN_WINDOW_SECONDS, now - min(record.started_at for record in window_records)
    )
    exhausted_at = now + max(0, balance.allowance - balance.spent) / per_second
    resets_first = (
        limit.period != "run" and exhausted_at >= get_reset_time(balance.day, limit.period).timestamp()
    )
    return BurnRate(round(per_second * _SECONDS_PER_HOUR), None if resets_first else exhausted_at)
