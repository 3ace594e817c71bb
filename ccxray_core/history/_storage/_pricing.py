"""Compute the cost that is stored with each turn, so that queries need not load the price catalog.

The cost is derived data: when the catalog or the user's prices change, every turn is repriced.
"""

import json
import sqlite3

from ...analysis import Cost
from ...prices import (
    Card,
    apply_regional_surcharge,
    compute_price_breakdown,
    deserialize_rate_card,
    get_catalog_signature,
    library_card,
    price_of,
    serialize_rate_card,
    standard_tier,
)
from .._settings import Settings
from ._rollups import rebuild_rollups
lazy from ._turn_rows import ROW_COLUMNS, TurnRow


class TurnPricer:
    """Prices turns within the transaction `db`, using `settings.prices` and the price catalog."""

    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db, self._user_prices = db, settings.prices
        self._rate_cards: dict[tuple[str | None, ...], Card] = {}

    def is_current(self) -> bool:
        """Return whether the stored costs were computed with the current catalog and user prices."""
        query = "SELECT 1 FROM notes WHERE name = 'prices' AND value = ?"
        return self._db.execute(query, (self._get_price_version(),)).fetchone() is not None

    def reprice_if_stale(self) -> None:
        """Reprice every stored turn if prices have changed. This requires a write transaction."""
        if self.is_current():
            return
        self._db.execute("DELETE FROM cards")
        if self._db.execute("SELECT 1 FROM turns").fetchone():
            self._reprice_turns()
        self._db.execute("INSERT OR REPLACE INTO notes VALUES ('prices', ?)", (self._get_price_version(),))

    def _reprice_turns(self) -> None:
        """Recompute the cost of every stored turn, and rebuild the rollups."""
        last_id = 0
        query = f"SELECT id, {ROW_COLUMNS} FROM turns WHERE id > ? ORDER BY id LIMIT 10000"
        while page := self._db.execute(query, (last_id,)).fetchall():
            prices = [(*self.price_turn(TurnRow(*columns[1:])), columns[0]) for columns in page]
            self._db.executemany("UPDATE turns SET nano_usd = ?, is_estimate = ? WHERE id = ?", prices)
            last_id = page[-1][0]
        rebuild_rollups(self._db)

    def price_turn(self, row: TurnRow) -> tuple[int | None, bool | None]:
        """Return `(nano_usd, is_estimate)` for `row`, or `(None, None)` if it cannot be priced."""
        price = price_of(self._get_rate_card(row), row, at=row.started_at, responses=row.responses)
        return (None, None) if price is None else (price.nano_usd, price.is_estimate)

    def compute_cost_breakdown(self, row: TurnRow) -> dict[str, Cost] | None:
        """Return the cost of `row` by token type, or None if it cannot be priced.

        `row` must be a stored turn. Its rate card is then stored too, so a read transaction is sufficient.
        """
        parts = compute_price_breakdown(
            self._get_rate_card(row), row, timestamp=row.started_at, response_count=row.responses
        )
        return (
            {
                name: Cost.from_turn(price.nano_usd, price.is_estimate, row.responses)
                for name, price in parts.items()
            }
            if parts
            else None
        )

    def _get_rate_card(self, row: TurnRow) -> Card:
        """Return the rate card for the model, tier and region of `row`, cached in memory."""
        cache_key = model, tier, provider, region = row.model, row.service_tier, row.provider, row.region
        if (rate_card := self._rate_cards.get(cache_key)) is None:
            rate_card = self._load_rate_card((model or "").lower(), standard_tier(tier, provider))
            rate_card = self._rate_cards[cache_key] = apply_regional_surcharge(rate_card, provider, region)
        return rate_card

    def _load_rate_card(self, model: str, tier: str) -> Card:
        """Return the user's rates, or else the catalog's, inserting those into `cards` on first use."""
        if (model, tier) in self._user_prices:
            return [self._user_prices[model, tier]]
        query = "SELECT rates FROM cards WHERE model = ? AND tier = ?"
        if stored_row := self._db.execute(query, (model, tier)).fetchone():
            return deserialize_rate_card(json.loads(stored_row[0]))
        rate_card = library_card(model, tier) if model else ()
        rates_json = json.dumps(serialize_rate_card(rate_card))
        self._db.execute("INSERT INTO cards VALUES (?, ?, ?)", (model, tier, rates_json))
        return rate_card

    def _get_price_version(self) -> str:
        """Return a string that changes whenever the catalog or the user's prices change."""
        return f"{get_catalog_signature()} {sorted(self._user_prices.items())}"
