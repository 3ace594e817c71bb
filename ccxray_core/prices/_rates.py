"""Token rates and the cost of one turn. Amounts of money are integers, never floats."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Final, Protocol
lazy import copy

from ..frozen_value import FrozenValue

_US_INFERENCE_PRICE_PERCENT: Final = 110
_TIER_ALIASES: Final = {None: "standard", "default": "standard", "auto": "standard", "priority": "fast"}


class Rates(FrozenValue):
    """The rates of one date range and context band, in millionths of a dollar per million tokens.

    The price caches store the fields in order, and the history stores the `repr` of a user's rates.

    Attributes:
        input: The rate for uncached input.
        output: The rate for output, including reasoning.
        cache_read: The rate for cache reads.
        cache_write: The rate for cache writes with the default lifetime.
        long_cache_write: The rate for 1-hour or 12-hour cache writes, or `None` if there is no separate rate.
        above_context_tokens: The rates apply to contexts larger than this. The lowest band has -1.
        since: The time from which the rates apply, in Unix seconds.
        is_estimate: Whether the rates are assumed, as for a tier whose price is known only from a later date.
    """

    input: int
    output: int
    cache_read: int
    cache_write: int
    long_cache_write: int | None = None
    above_context_tokens: int = -1
    since: float = float("-inf")
    is_estimate: bool = False

    @staticmethod
    def to_micro_usd(usd_per_million: Decimal) -> int:
        """Convert a rate in dollars to the integer unit of `Rates`.

        Args:
            usd_per_million: Dollars per million tokens.

        Returns:
            Millionths of a dollar per million tokens, rounded to the nearest integer.
        """
        return round(usd_per_million * 1_000_000)


Card = Sequence[Rates]
"""A rate card: the rates of one model and tier, by start time and then context size. Empty if unpriced."""


class Price(FrozenValue):
    """The cost of some token usage.

    Attributes:
        nano_usd: The cost in billionths of a dollar.
        is_estimate: Whether the rate, the context band or the cache lifetime was assumed.
    """

    nano_usd: int
    is_estimate: bool


class TokenCounts(Protocol):
    """The token counts that pricing requires. `Usage` implements this protocol."""

    @property
    def input_tokens(self) -> int | None:
        """The input tokens that were neither read from nor written to the cache."""

    @property
    def output_tokens(self) -> int | None:
        """The output tokens, including reasoning."""

    @property
    def cache_read_tokens(self) -> int | None:
        """The input tokens read from the cache."""

    @property
    def cache_write_tokens(self) -> int | None:
        """The input tokens written to the cache, for any duration."""

    @property
    def cache_write_1h_tokens(self) -> int | None:
        """The part of `cache_write_tokens` that is cached for one hour."""

    @property
    def cache_write_12h_tokens(self) -> int | None:
        """The part of `cache_write_tokens` that is cached for 12 hours."""


def standard_tier(tier: str | None, provider: str | None = None) -> str:
    """Normalize the name of a service tier.

    OpenAI's `priority` is the Fast tier. Anthropic's `priority` is a contract with its own price, so it keeps
    its name.

    Args:
        tier: The tier as requested or reported, in any case, or `None` if unspecified.
        provider: The provider's name, if known.

    Returns:
        `standard` for `None`, `default` and `auto`; `fast` for `priority`, except from Anthropic; and
            otherwise `tier` in lower case.
    """
    tier = tier and tier.lower()
    return (
        "priority"
        if (provider, tier) == ("anthropic", "priority")
        else _TIER_ALIASES.get(tier, tier or "standard")
    )


def apply_regional_surcharge(rate_card: Card, provider: str | None, region: str | None) -> Card:
    """Apply Anthropic's 10% surcharge for US-only inference.

    Args:
        rate_card: The base rates.
        provider: The provider's name, if known.
        region: The inference region that the response reported, if any.

    Returns:
        The increased rates for Anthropic in the `us` region, and otherwise `rate_card` unchanged.
    """
    if (provider, region) != ("anthropic", "us"):
        return rate_card
    return [_add_surcharge(rates) for rates in rate_card]


def _add_surcharge(rates: Rates) -> Rates:
    """Return `rates` with each per-token rate increased by 10%."""
    return copy.replace(
        rates,
        input=rates.input * _US_INFERENCE_PRICE_PERCENT // 100,
        output=rates.output * _US_INFERENCE_PRICE_PERCENT // 100,
        cache_read=rates.cache_read * _US_INFERENCE_PRICE_PERCENT // 100,
        cache_write=rates.cache_write * _US_INFERENCE_PRICE_PERCENT // 100,
        long_cache_write=rates.long_cache_write
        and rates.long_cache_write * _US_INFERENCE_PRICE_PERCENT // 100,
    )


def serialize_rate_card(rate_card: Card) -> list[list[Any]]:
    """Convert a rate card to the JSON value that the price caches store.

    Args:
        rate_card: The rates of one model and service tier.

    Returns:
        One array for each entry, with the values in the order of the fields of `Rates`.
    """
    return [list(rates.to_dict().values()) for rates in rate_card]


def deserialize_rate_card(serialized_card: Iterable[Sequence[Any]]) -> Card:
    """Rebuild a rate card from its stored form.

    Args:
        serialized_card: A result of `serialize_rate_card`.

    Returns:
        The rate card.

    Raises:
        TypeError: An entry is not an array of the fields of `Rates`.
    """
    return [Rates(*values) for values in serialized_card]


def price_of(card: Card, usage: TokenCounts, *, at: float | None = None, responses: int = 1) -> Price | None:
    """Compute the cost of token usage.

    Args:
        card: The rate card of the model and service tier, as `library_card` returns it.
        usage: The token counts, such as a `Usage`.
        at: The time of the usage in Unix seconds, which selects the rates. `None` selects the latest.
        responses: The number of responses that `usage` sums. Their mean context size selects the band.

    Returns:
        The price, or `None` if `card` is empty or the input or output count is unknown.
    """
    if (breakdown := _compute_pico_usd(card, usage, at, responses)) is None:
        return None
    costs, is_estimate = breakdown
    return Price(_round_to_nano_usd(sum(costs)), is_estimate)


def compute_price_breakdown(
    rate_card: Card, usage: TokenCounts, *, timestamp: float | None = None, response_count: int = 1
) -> dict[str, Price] | None:
    """Compute the cost of token usage for each kind of token.

    Args:
        rate_card: The rates of the model and service tier.
        usage: The token counts, such as a `Usage`.
        timestamp: The time of the usage in Unix seconds, which selects the rates. `None` selects the latest.
        response_count: The number of responses that `usage` sums.

    Returns:
        Prices keyed by `input`, `cache_read`, `cache_write` and `output`, each rounded separately, or `None`
            if `rate_card` is empty or the input or output count is unknown.
    """
    if (breakdown := _compute_pico_usd(rate_card, usage, timestamp, response_count)) is None:
        return None
    costs, is_estimate = breakdown
    named_costs = zip(("input", "cache_read", "cache_write", "output"), costs, strict=True)
    return {name: Price(_round_to_nano_usd(pico_usd), is_estimate) for name, pico_usd in named_costs}


def _round_to_nano_usd(pico_usd: int) -> int:
    """Convert `pico_usd` to billionths of a dollar, rounding half up."""
    return (pico_usd + 500) // 1000


def _compute_pico_usd(
    rate_card: Card, usage: TokenCounts, timestamp: float | None, response_count: int
) -> tuple[tuple[int, ...], bool] | None:
    """Return the costs of `usage` in 10**-12 dollars, and whether they are an estimate.

    The costs are those of input, cache reads, cache writes and output, in that order. The result is `None` if
    the rates or the counts are unknown.
    """
    if not rate_card or usage.input_tokens is None or usage.output_tokens is None:
        return None
    cache_read_tokens, cache_write_tokens = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
    context_tokens = usage.input_tokens + cache_read_tokens + cache_write_tokens
    rates, is_band_uncertain = rate_card[0], False
    for candidate in rate_card:
        if timestamp is None or candidate.since <= timestamp:
            if candidate.above_context_tokens * response_count < context_tokens:
                rates, is_band_uncertain = (
                    candidate,
                    response_count > 1 and candidate.above_context_tokens >= 0,
                )
            elif candidate.above_context_tokens < context_tokens:
                is_band_uncertain = True
    long_write_tokens = min(
        cache_write_tokens, (usage.cache_write_1h_tokens or 0) + (usage.cache_write_12h_tokens or 0)
    )
    if rates.long_cache_write is None:
        is_ttl_uncertain = long_write_tokens > 0
    else:
        is_ttl_uncertain = (
            cache_write_tokens > 0 and usage.cache_write_1h_tokens is usage.cache_write_12h_tokens is None
        )
    cache_write_cost = (cache_write_tokens - long_write_tokens) * rates.cache_write + long_write_tokens * (
        rates.long_cache_write or rates.cache_write
    )
    costs = (
        usage.input_tokens * rates.input,
        cache_read_tokens * rates.cache_read,
        cache_write_cost,
        usage.output_tokens * rates.output,
    )
    return costs, rates.is_estimate or is_band_uncertain or is_ttl_uncertain
