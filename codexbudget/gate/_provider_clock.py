"""Estimation of the provider's time, which determines the day on which a request is billed."""

from typing import Final

from ccxray_core.clock import Clock
from ccxray_core.frozen_value import FrozenValue

from ..ledger import LedgerTransaction

_SKEW_TOLERANCE_SECONDS: Final = 5


class ProviderTime(FrozenValue):
    """A reading of the provider's clock, taken between two readings of the local uptime.

    Later times are extrapolated from uptime alone, so neither a local clock step nor system sleep affects
    them.

    Attributes:
        timestamp: The provider's time in Unix seconds.
        request_uptime: The uptime in seconds when the request was sent.
        response_uptime: The uptime in seconds when the response arrived.
    """

    timestamp: float
    request_uptime: float
    response_uptime: float

    def get_lower_bound(self, clock: Clock) -> float:
        """Return the earliest Unix time that the provider's clock can show now."""
        return self.timestamp + clock.uptime() - self.response_uptime

    def get_upper_bound(self, clock: Clock) -> float:
        """Return the latest Unix time that the provider's clock can show now."""
        return self.timestamp + clock.uptime() - self.request_uptime


def estimate_provider_time(transaction: LedgerTransaction, clock: Clock) -> ProviderTime:
    """Estimate the provider's time without a provider call.

    Args:
        transaction: The transaction from which the last measured clock skew is read.
        clock: The local clock.

    Returns:
        The local time plus the skew. The skew is ignored if the local clock has stepped since it was
            measured.
    """
    skew, origin = transaction.get_clock_correction()
    now, uptime = clock.now(), clock.uptime()
    is_skew_valid = abs(now - uptime - origin) <= _SKEW_TOLERANCE_SECONDS
    return ProviderTime(now + skew if is_skew_valid else now, uptime, uptime)


def save_clock_skew(provider_time: ProviderTime, transaction: LedgerTransaction, clock: Clock) -> None:
    """Store the skew of `provider_time`, so that reports show the day that is enforced.

    Nothing is written if the current estimate is within `_SKEW_TOLERANCE_SECONDS` of it.
    """
    provider_now = provider_time.get_lower_bound(clock)
    if abs(provider_now - estimate_provider_time(transaction, clock).timestamp) > _SKEW_TOLERANCE_SECONDS:
        transaction.set_clock_correction(provider_now - clock.now(), clock.now() - clock.uptime())
