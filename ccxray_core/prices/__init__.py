"""Token prices. A model or service tier with no known price is unpriced, never free."""

from ._catalog import get_catalog_signature as get_catalog_signature, library_card
from ._rates import (
    Card,
    Price,
    Rates,
    apply_regional_surcharge as apply_regional_surcharge,
    compute_price_breakdown as compute_price_breakdown,
    deserialize_rate_card as deserialize_rate_card,
    price_of,
    serialize_rate_card as serialize_rate_card,
    standard_tier,
)
lazy from ._rates import TokenCounts

__all__ = ["Card", "Price", "Rates", "TokenCounts", "library_card", "price_of", "standard_tier"]
