"""A cache of the price catalog's rates in the state directory, because the catalog is slow to import."""

import json
from contextlib import suppress
from typing import Final

from ccxray_core.prices import (
    Card,
    deserialize_rate_card,
    get_catalog_signature,
    library_card,
    serialize_rate_card,
)

from ..errors import Refused
from ..state_directory import StateDirectory

_CACHE_FILE: Final = "library-prices.json"


class PriceCache:
    """A `PriceCatalog` that caches each rate card on disk until the catalog's version changes."""

    def __init__(self, state_directory: StateDirectory) -> None:
        self._state_directory, self._catalog_version = state_directory, get_catalog_signature()
        self._rate_cards: dict[str, Card] = {}
        with suppress(Refused, LookupError, TypeError, AttributeError):
            stored_cards = state_directory.read_json(_CACHE_FILE)[self._catalog_version]
            self._rate_cards = {
                key: deserialize_rate_card(rate_card) for key, rate_card in stored_cards.items()
            }

    def __call__(self, model: str, tier: str) -> Card:
        if (rate_card := self._rate_cards.get(key := f"{model} {tier}")) is None:
            rate_card = library_card(model, tier)
            self._rate_cards = rate_cards = {**self._rate_cards, key: rate_card}
            stored_cards = {name: serialize_rate_card(card) for name, card in rate_cards.items()}
            # Ignore a failed write: it only makes the next startup slower.
            with suppress(Refused):
                self._state_directory.write(
                    _CACHE_FILE, json.dumps({self._catalog_version: stored_cards}).encode()
                )
        return rate_card
