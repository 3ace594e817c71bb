"""Additive totals of usage and cost that also count the turns that they could not include.

Every field is a sum. Estimate and lower-bound markers are derived from the fields, never stored.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from ..frozen_value import FrozenValue


class Cost(FrozenValue):
    """The cost of some turns at API prices, with counts of the estimated and unpriced turns.

    Attributes:
        nano_usd: The cost of the priced turns, in billionths of a dollar.
        priced_turns: The number of turns that have a price.
        estimated_nano_usd: The part of `nano_usd` that is based on an assumed rate.
        estimated_turns: The number of priced turns that are based on an assumed rate.
        unpriced_turns: The number of turns with no price or no usage.
    """

    nano_usd: int = 0
    priced_turns: int = 0
    estimated_nano_usd: int = 0
    estimated_turns: int = 0
    unpriced_turns: int = 0

    @staticmethod
    def from_turn(nano_usd: int | None, is_estimate: bool, response_count: int) -> Cost:
        """Build the cost of one turn.

        Args:
            nano_usd: The cost in billionths of a dollar, or `None` if unpriced.
            is_estimate: Whether the cost is based on an assumed rate.
            response_count: The number of responses that the turn sums. Each counts as a turn.

        Returns:
            The cost.
        """
        if nano_usd is None:
            return Cost(0, 0, 0, 0, response_count)
        return Cost(nano_usd, response_count, nano_usd * is_estimate, response_count * is_estimate, 0)

    @property
    def usd(self) -> Decimal | None:
        """The cost in dollars, or `None` if no turn is priced."""
        return Decimal(self.nano_usd).scaleb(-9) if self.priced_turns else None

    @property
    def is_lower_bound(self) -> bool:
        """Whether the cost omits unpriced turns."""
        return self.unpriced_turns > 0

    @property
    def is_estimate(self) -> bool:
        """Whether at least 10% of the cost, or of the priced turns, is based on an assumed rate."""
        return self.estimated_turns > 0 and (
            self.estimated_nano_usd * 10 >= self.nano_usd or self.estimated_turns * 10 >= self.priced_turns
        )

    @property
    def text(self) -> str:
        """The display text: `—` if nothing is priced, `~` before an estimate, `+` after a lower bound.

        If at least half of the cost is estimated, the amount has two significant digits.
        """
        usd = self.usd
        if usd is None:
            return "—"
        if self.is_estimate and self.estimated_nano_usd * 2 >= self.nano_usd and usd:
            amount = f"${round(usd, 1 - usd.adjusted()):,f}"
        else:
            # A nonzero cost must not be displayed as $0.00.
            amount = "<$0.01" if 0 < usd < Decimal("0.005") else f"${usd:,.2f}"
        return "~" * self.is_estimate + amount + "+" * self.is_lower_bound

    def __str__(self) -> str:
        return self.text


class Totals(FrozenValue):
    """The summed usage and cost of some turns. Token fields sum only the reported counts.

    The `+` operator sums two values field by field.

    Attributes:
        turns: The number of turns.
        input_tokens: Uncached input tokens.
        cache_read_tokens: Input tokens read from the cache.
        cache_write_tokens: Input tokens written to the cache.
        output_tokens: Output tokens, including reasoning.
        reasoning_tokens: The part of `output_tokens` used for reasoning.
        turns_without_usage: The number of turns that reported no usage.
        subscription_turns: The number of turns on a subscription. Their cost is API-equivalent, and not the
            amount paid.
        cache_reporting_turns: The number of turns that reported a cache count. If it is 0, the cache hit rate
            is unknown.
        nano_usd: The cost of the priced turns, in billionths of a dollar.
        priced_turns: The number of turns that have a price.
        estimated_nano_usd: The part of `nano_usd` that is based on an assumed rate.
        estimated_turns: The number of priced turns that are based on an assumed rate.
    """

    turns: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    turns_without_usage: int = 0
    subscription_turns: int = 0
    cache_reporting_turns: int = 0
    nano_usd: int = 0
    priced_turns: int = 0
    estimated_nano_usd: int = 0
    estimated_turns: int = 0

    @property
    def cost(self) -> Cost:
        """The cost, with its estimate and lower-bound markers."""
        return Cost(
            self.nano_usd,
            self.priced_turns,
            self.estimated_nano_usd,
            self.estimated_turns,
            self.turns - self.priced_turns,
        )

    @property
    def context_tokens(self) -> int:
        """All input tokens, cached or not."""
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens

    @property
    def total_tokens(self) -> int:
        """The sum of all input and output tokens."""
        return self.context_tokens + self.output_tokens

    @property
    def cache_hit_rate(self) -> float | None:
        """The fraction of input that was read from the cache, or `None` if unknown."""
        is_known = self.context_tokens and self.cache_reporting_turns
        return self.cache_read_tokens / self.context_tokens if is_known else None

    def __add__(self, other: Totals) -> Totals:
        return Totals.aggregate((self, other)) if isinstance(other, Totals) else NotImplemented

    @staticmethod
    def aggregate(totals: Iterable[Totals]) -> Totals:
        """Sum totals field by field.

        Args:
            totals: The values to sum.

        Returns:
            The sum, which is all zeros if `totals` is empty.
        """
        return Totals(*map(sum, zip(*[addend._values for addend in totals], strict=True)))

    def to_json(self) -> dict[str, Any]:
        """Convert the totals to the form that `ccxray usage --json` prints.

        Returns:
            A dict in which `cost_usd`, `cost_is_estimate` and `unpriced_turns` replace the four cost fields.
        """
        cost = self.cost
        return {name: count for name, count in self.to_dict().items() if name not in Cost.field_names} | {
            "cost_usd": None if cost.usd is None else float(cost.usd),
            "cost_is_estimate": cost.is_estimate,
            "unpriced_turns": cost.unpriced_turns,
        }
