"""Adapter to the genai-prices catalog, which is imported lazily because it takes 0.3 s to load."""

import os
from contextlib import suppress
from datetime import UTC, datetime, time
from decimal import Decimal
from importlib.util import find_spec
from typing import Any, Final

lazy from genai_prices.data_snapshot import get_snapshot

from ._rates import Card, Rates

_DATA_PATH: Final = "genai_prices/data.py"
_PROVIDER_IDS: Final = ("openai", "anthropic", "x-ai")
_PRICE_FIELDS: Final = (
    "input_mtok",
    "output_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
)
_EARLIEST_START: Final = datetime(2000, 1, 1, tzinfo=UTC)


def get_catalog_signature() -> str:
    """Return a signature for invalidating cached rates, without loading the catalog.

    It consists of the package version, the size of the catalog's data file, and the hash of that file that
    the installer recorded. `importlib.metadata` and hashing the file would each slow start-up measurably. The
    modification time is excluded, so that two installations of one version can share a history.

    Returns:
        Text that changes whenever another catalog is installed.
    """
    module_spec = find_spec("genai_prices")
    if module_spec is None or module_spec.origin is None:
        raise ModuleNotFoundError("No module named 'genai_prices'", name="genai_prices")
    site_directory = os.path.dirname(os.path.dirname(module_spec.origin))
    parts = [str(os.path.getsize(os.path.join(site_directory, _DATA_PATH)))]
    for name in sorted(name for name in os.listdir(site_directory) if name.startswith("genai_prices-")):
        parts.append(name.removesuffix(".dist-info"))
        # The packaging standard lets a system package manager omit `RECORD`.
        with suppress(OSError), open(os.path.join(site_directory, name, "RECORD")) as record:
            parts += [line.split(",")[1] for line in record if line.startswith(f"{_DATA_PATH},")]
    return " ".join(parts)


def library_card(model: str, tier: str) -> Card:
    """Look up a model's rate card in the genai-prices catalog.

    Args:
        model: The model name. Case and a `[1m]` suffix are ignored.
        tier: The service tier as `standard_tier` normalizes it, such as `standard`, `flex` or `fast`.

    Returns:
        The rates for every date range and context band, ordered by start time and then by context size. The
            sequence is empty if the model or tier is unpriced.
    """
    catalog_model = _find_catalog_model(model.lower().removesuffix("[1m]"))
    if catalog_model is None:
        return ()
    tier_names = {"fast": ("fast", "priority")}.get(tier, (tier,))
    variants = [
        variant
        for variant in catalog_model.price_variants or ()
        if any(value in tier_names for value in variant.when.values())
    ]
    # genai-prices would fall back to standard rates for a tier that it does not list.
    if tier != "standard" and not variants:
        return ()
    price_context = variants[0].when if tier != "standard" else None
    tier_start = (
        min(map(_get_start_time, variants), default=_EARLIEST_START) if price_context else _EARLIEST_START
    )
    dated_prices = [*(catalog_model.prices if isinstance(catalog_model.prices, list) else ()), *variants]
    rate_card = []
    for start_time in sorted({_EARLIEST_START, *map(_get_start_time, dated_prices)}):
        prices = catalog_model.get_prices(max(start_time, tier_start), price_context)
        band_thresholds = sorted(
            {
                -1,
                *(
                    band.start
                    for field_name in _PRICE_FIELDS
                    for band in getattr(getattr(prices, field_name), "tiers", ())
                ),
            }
        )
        for threshold_tokens in band_thresholds:
            input_rate, output_rate, cache_read_rate, cache_write_rate, long_cache_write_rate = (
                _get_band_rate(getattr(prices, field_name), threshold_tokens) for field_name in _PRICE_FIELDS
            )
            # Only embedding models have no output rate. Any other zero rate means that the model is unpriced.
            if not input_rate or not (output_rate or "embedding" in catalog_model.id):
                return ()
            output_rate = output_rate or 0
            if long_cache_write_rate is None and catalog_model.id.startswith("claude"):
                long_cache_write_rate = 2 * input_rate
            cache_read_rate, cache_write_rate = (
                input_rate if cache_read_rate is None else cache_read_rate,
                input_rate if cache_write_rate is None else cache_write_rate,
            )
            rate_card.append(
                Rates(
                    input=input_rate,
                    output=output_rate,
                    cache_read=cache_read_rate,
                    cache_write=cache_write_rate,
                    long_cache_write=long_cache_write_rate,
                    above_context_tokens=threshold_tokens,
                    since=start_time.timestamp(),
                    is_estimate=start_time < tier_start,
                )
            )
    return rate_card


def _find_catalog_model(model: str) -> Any:
    """Return the catalog's entry for `model` at OpenAI, Anthropic or xAI, or `None`."""
    providers = [provider for provider in get_snapshot().providers if provider.id in _PROVIDER_IDS]
    return next(filter(None, (provider.find_model(model) for provider in providers)), None)


def _get_start_time(dated_price: Any) -> datetime:
    """Return the UTC time from which `dated_price` applies, or `_EARLIEST_START` if it has no date."""
    start_date = getattr(dated_price.constraint, "start_date", None)
    return datetime.combine(start_date, time(), UTC) if start_date else _EARLIEST_START


def _get_band_rate(price: Any, threshold_tokens: int) -> int | None:
    """Return the rate of `price` for contexts above `threshold_tokens`, or `None` if it is unlisted."""
    if price is None or isinstance(price, Decimal):
        return None if price is None else Rates.to_micro_usd(price)
    return Rates.to_micro_usd(
        [price.base, *(band.price for band in price.tiers if band.start <= threshold_tokens)][-1]
    )
