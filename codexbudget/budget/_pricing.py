"""Model pricing: the maximum rates for a hold, and the actual cost for a settlement."""

import copy
from collections.abc import Callable
from decimal import Decimal
from math import inf
from typing import Final

import attrs

from ccxray_core.prices import Card, Rates, apply_regional_surcharge, price_of, standard_tier
from ccxray_core.turn import Usage

from ..policy import Model, Policy
from ._max_rates import MaxRates
from ._money import MILLION

PriceCatalog = Callable[[str, str], Card]
"""Returns the catalog's rate card for a model and a service tier."""

_NANO_USD_PER_MICRO_USD: Final = 1000
_RATE_FIELD_BY_PRICE_KEY: Final = {
    "input_usd_per_million": "input",
    "output_usd_per_million": "output",
    "cached_input_usd_per_million": "cache_read",
    "cache_write_usd_per_million": "cache_write",
    "long_cache_write_usd_per_million": "long_cache_write",
}


@attrs.frozen
class ModelPricing:
    """The pricing of one model under a policy.

    Attributes:
        policy: The policy, whose prices take precedence over the catalog's.
        model: The name of a model in `policy`.
        price_catalog: The source of rates for a model that has no prices in the policy.
    """

    policy: Policy
    model: str
    price_catalog: PriceCatalog

    @property
    def has_policy_prices(self) -> bool:
        """Whether the policy prices the model, for every tier and region within its context window."""
        return self.policy.get_model(self.model).input_usd_per_million is not None

    def get_max_rates(self, input_tokens: int, start_time: float, end_time: float) -> MaxRates | None:
        """Return the highest rates that can apply to a request.

        Args:
            input_tokens: The size of the input, which selects the long-context price bands.
            start_time: The earliest Unix time at which the request can be billed.
            end_time: The latest Unix time at which the request can be billed.

        Returns:
            The maximum input and output rates, or None if the model has no price on the policy's tier.
        """
        # The provider may serve any request on the standard tier, and in a workspace's default region.
        rate_cards = [
            self._get_rate_card(tier, regional=True)
            for tier in (self.policy.get_service_tier(self.model), "standard")
        ]
        if not rate_cards[0]:
            return None
        candidate_rates = [
            rates
            for rate_card in rate_cards
            for rates in _select_rates_in_effect(rate_card, start_time, end_time)
        ]
        candidate_rates = [rates for rates in candidate_rates if rates.above_context_tokens < input_tokens]
        return MaxRates(
            max(map(_get_max_input_rate, candidate_rates)), max(rates.output for rates in candidate_rates)
        )

    def compute_cost(self, usage: Usage, timestamp: float, tier: str | None, *, regional: bool) -> int | None:
        """Compute the actual cost of a request.

        Args:
            usage: The usage that the provider reported.
            timestamp: The Unix time that selects the rates.
            tier: The service tier that the provider reported. If None, the more expensive of the policy's
                tier and the standard tier is used.
            regional: Whether inference was restricted to one country.

        Returns:
            The cost in millionths of a dollar, rounded up, or None if the price is unknown.
        """
        provider = self.policy.get_model(self.model).provider
        tiers = (
            {standard_tier(tier, provider)}
            if tier
            else {self.policy.get_service_tier(self.model), "standard"}
        )
        costs = [
            _compute_cost(self._get_rate_card(candidate_tier, regional=regional), usage, timestamp)
            for candidate_tier in tiers
        ]
        return None if None in costs else max(filter(None, costs), default=0)

    def suggest_policy_prices(self, now: float) -> dict[str, Decimal] | None:
        """Suggest policy prices from the catalog's highest rates, ignoring the policy's own prices.

        Args:
            now: The current Unix time. Announced future rates are included.

        Returns:
            Dollars per million tokens by policy key, or None if the catalog does not price the model. A cache
                price is omitted if it is 0 or equals the input price.
        """
        if (catalog_rates := self._get_catalog_max_rates(now, regional=True)) is None:
            return None
        return {
            key: Decimal(rate) / MILLION
            for key, rate in _get_rates_by_price_key(catalog_rates).items()
            if "cache" not in key or rate not in (0, catalog_rates.input)
        }

    def find_prices_below_catalog(self, now: float) -> dict[str, tuple[Decimal, Decimal]]:
        """Find the policy's prices for the model that are lower than the catalog's.

        Args:
            now: The current Unix time. Announced future rates are included.

        Returns:
            `(policy_price, catalog_price)` by policy key, in dollars per million tokens. It is empty if the
                policy or the catalog does not price the model.
        """
        policy_rate_card = _build_policy_rate_card(self.policy.get_model(self.model))
        if (
            not policy_rate_card
            or (catalog_rates := self._get_catalog_max_rates(now, regional=False)) is None
        ):
            return {}
        policy_rates_by_key = _get_rates_by_price_key(_merge_max_rates(policy_rate_card))
        return {
            key: (Decimal(policy_rates_by_key[key]) / MILLION, Decimal(catalog_rate) / MILLION)
            for key, catalog_rate in _get_rates_by_price_key(catalog_rates).items()
            if policy_rates_by_key[key] < catalog_rate
        }

    def _get_catalog_max_rates(self, now: float, *, regional: bool) -> Rates | None:
        """Return the catalog's highest rate for each token category, or None if the model is unpriced.

        The maximum covers everything that a policy price applies to: the policy's tier and the standard tier,
        every price band within the context window, and announced future rates.
        """
        rate_cards = [
            _select_rates_in_effect(self._get_catalog_rate_card(tier, regional=regional), now, inf)
            for tier in (self.policy.get_service_tier(self.model), "standard")
        ]
        context_window = self.policy.get_model(self.model).context_window or inf
        rates_within_window = [
            rates
            for rate_card in rate_cards
            for rates in rate_card
            if rates.above_context_tokens < context_window
        ]
        return _merge_max_rates(rates_within_window) if rate_cards[0] else None

    def _get_rate_card(self, tier: str, *, regional: bool) -> Card:
        """Return the rate card from the policy's prices if there are any, or else from the catalog.

        It is empty if the model has no price on `tier`.
        """
        if not self.has_policy_prices:
            return self._get_catalog_rate_card(tier, regional=regional)
        model = self.policy.get_model(self.model)
        policy_rate_card = _build_policy_rate_card(model)
        if not policy_rate_card or model.context_window is None:
            return policy_rate_card
        # Without a count endpoint, the input can exceed `context_window` and reach a long-context price band
        # that the policy's prices do not cover.
        catalog_rate_card = self._get_catalog_rate_card(tier, regional=regional)
        long_context_rates = [
            rates for rates in catalog_rate_card if rates.above_context_tokens >= model.context_window
        ]
        if not long_context_rates:
            return policy_rate_card
        threshold_tokens = min(rates.above_context_tokens for rates in long_context_rates)
        return [
            *policy_rate_card,
            _merge_max_rates([*policy_rate_card, *long_context_rates], threshold_tokens),
        ]

    def _get_catalog_rate_card(self, tier: str, *, regional: bool) -> Card:
        provider = self.policy.get_model(self.model).provider
        return apply_regional_surcharge(
            self.price_catalog(self.model, tier), provider, "us" if regional else None
        )


def is_regional(region: str | None) -> bool:
    """Return whether the provider's `region` means single-country inference, which costs more."""
    return region not in (None, "global", "not_available")


def _compute_cost(rate_card: Card, usage: Usage, timestamp: float) -> int | None:
    """Return the cost of `usage` in millionths of a dollar, rounded up, or None if unpriced."""
    if usage.cache_write_1h_tokens is usage.cache_write_12h_tokens is None:
        # The usage does not report the cache lifetime, so charge writes at the higher rate.
        rate_card = [
            copy.replace(rates, cache_write=max(rates.cache_write, rates.long_cache_write or 0))
            for rates in rate_card
        ]
    price = price_of(rate_card, usage, at=timestamp)
    return None if price is None else -(-price.nano_usd // _NANO_USD_PER_MICRO_USD)


def _merge_max_rates(rate_card: Card, above_context_tokens: int = -1) -> Rates:
    """Return the highest rate in `rate_card` for each token category, as one band for all times."""
    return Rates(
        input=max(rates.input for rates in rate_card),
        output=max(rates.output for rates in rate_card),
        cache_read=max(rates.cache_read for rates in rate_card),
        cache_write=max(rates.cache_write for rates in rate_card),
        long_cache_write=max(rates.long_cache_write or 0 for rates in rate_card),
        above_context_tokens=above_context_tokens,
    )


def _get_rates_by_price_key(rates: Rates) -> dict[str, int]:
    """Return the rate of each token category in `rates`, by the policy key that sets it."""
    return {key: getattr(rates, field_name) for key, field_name in _RATE_FIELD_BY_PRICE_KEY.items()}


def _build_policy_rate_card(model: Model) -> Card:
    """Build a rate card from the policy's prices for `model`. It is empty if there are none."""

    def convert_price(usd: Decimal | None, default_rate: int) -> int:
        return default_rate if usd is None else Rates.to_micro_usd(usd)

    input_rate, output_rate = (
        convert_price(model.input_usd_per_million, 0),
        convert_price(model.output_usd_per_million, 0),
    )
    cache_read_rate, cache_write_rate = (
        convert_price(model.cached_input_usd_per_million, input_rate),
        convert_price(model.cache_write_usd_per_million, input_rate),
    )
    # Price tables use all-zero prices to mean that the price is unknown.
    return (
        [
            Rates(
                input_rate,
                output_rate,
                cache_read_rate,
                cache_write_rate,
                convert_price(model.long_cache_write_usd_per_million, cache_write_rate),
            )
        ]
        if input_rate or output_rate
        else []
    )


def _select_rates_in_effect(rate_card: Card, start_time: float, end_time: float) -> list[Rates]:
    """Return the rates that are in effect at any time from `start_time` to `end_time`."""
    effective_since = max(
        (rates.since for rates in rate_card if rates.since <= start_time),
        default=rate_card[0].since if rate_card else 0,
    )
    return [
        rates for rates in rate_card if rates.since == effective_since or start_time < rates.since <= end_time
    ]


def _get_max_input_rate(rates: Rates) -> int:
    return max(rates.input, rates.cache_read, rates.cache_write, rates.long_cache_write or 0)
