"""A sample of a subscription plan's usage.

The status line and the Herdr badge load this module at start-up, so its imports stay minimal.
"""

from .frozen_value import FrozenValue


class Quota(FrozenValue):
    """One sample of one of an account's usage windows.

    Attributes:
        agent: The agent that uses the account, such as `claude`.
        window_minutes: The length of the window, or None if it is unknown.
        used_percent: The percentage of the window's allowance that is used.
        observed_at: When the sample was taken, in Unix seconds.
        account: `default`, or the alias of another agent home.
        limit: The name of the limit, if the window covers only part of the plan, such as one model. Otherwise
            it is empty.
        resets_at: When the window resets, in Unix seconds, or None if that is unknown.
        plan: The name of the subscription plan, or None if it is unknown.
    """

    agent: str
    window_minutes: int | None
    used_percent: float
    observed_at: float
    account: str = "default"
    limit: str = ""
    resets_at: float | None = None
    plan: str | None = None

    @property
    def window_name(self) -> str:
        """The window's length as text, such as `5h` or `7d`, or `period` if it is unknown."""
        minutes = self.window_minutes
        if not minutes:
            return "period"
        unit_minutes, unit = next(
            pair for pair in ((1_440, "d"), (60, "h"), (1, "m")) if minutes % pair[0] == 0
        )
        return f"{minutes // unit_minutes}{unit}"

    def is_low(self, now: float) -> bool:
        """Return whether at most 10% of the allowance remains and the window has not reset.

        Args:
            now: The current time, in Unix seconds.
        """
        return self.used_percent >= 90 and not self.has_reset(now)

    def has_reset(self, now: float) -> bool:
        """Return whether the window has reset, which makes `used_percent` obsolete.

        Without `resets_at`, the window counts as reset `window_minutes` after `observed_at`. If both are
        unknown, it never resets.

        Args:
            now: The current time, in Unix seconds.
        """
        if self.resets_at is not None:
            return now >= self.resets_at
        return self.window_minutes is not None and now >= self.observed_at + self.window_minutes * 60
