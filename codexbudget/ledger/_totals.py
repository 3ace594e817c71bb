"""Access to the `totals` table within one transaction.

The operations of a group commit mostly use the same few rows, so each row is read once and written once. A
row's `span` is an ISO day, an ISO month, `run`, or `held` for holds in flight.
"""

from collections.abc import Iterable, Sequence
from datetime import date
from functools import lru_cache
from itertools import product
from typing import Final

from ..budget import Bucket, Charge, Period
from ._store import Connection, format_placeholders, iter_row_batches

_AMOUNT_COLUMNS: Final = ("tokens", "micro_usd", "requests", "unpriced_tokens")
_SELECT_SQL: Final = f"SELECT span, holder, pool, model, bucket, {', '.join(_AMOUNT_COLUMNS)} FROM totals"
_UPSERT_ASSIGNMENTS: Final = ", ".join(
    f"{name} = totals.{name} + excluded.{name}" for name in _AMOUNT_COLUMNS
)
_IN_FLIGHT_SPAN: Final = "held"
_RUN_SPAN: Final = "run"

_RowKey = tuple[str, str, Bucket]
"""The pool, model and bucket of a row."""
_Amounts = tuple[int, int, int, int]
"""The values of `_AMOUNT_COLUMNS`."""
_AmountsByKey = dict[_RowKey, _Amounts]
"""The amounts of one span and holder, keyed by pool, model and bucket."""


class TotalsTable:
    """The `totals` table, with a read cache and buffered writes."""

    def __init__(self, connection: Connection, prefetch_holders: Iterable[str]) -> None:
        self._execute, self._prefetch_holders = connection.execute, set(prefetch_holders)
        self._cache: dict[tuple[str, str], _AmountsByKey] = {}
        self._pending_deltas: dict[tuple[str, str], _AmountsByKey] = {}

    def read_charges(self, days: Sequence[date], holders: Sequence[str]) -> list[Charge]:
        """Return the totals of `holders` for `days`, their months, whole runs and holds in flight."""
        iso_dates = [day.isoformat() for day in days]
        spans = [_IN_FLIGHT_SPAN, _RUN_SPAN, *iso_dates, *sorted({day[:7] for day in iso_dates})]
        cache_keys = [(span, holder) for span in spans for holder in holders]
        if missing_holders := {holder for span, holder in cache_keys if (span, holder) not in self._cache}:
            uncached_holders = sorted(missing_holders | self._prefetch_holders)
            self._prefetch_holders = set()
            rows = self._select_rows(
                f"span IN ({format_placeholders(spans)}) "
                f"AND holder IN ({format_placeholders(uncached_holders)})",
                *spans,
                *uncached_holders,
            )
            for cache_key in product(spans, uncached_holders):
                self._cache[cache_key] = dict(self._pending_deltas.get(cache_key, ()))
            for span, holder, key, amounts in rows:
                _add_amounts(self._cache[span, holder], key, amounts, 1)
        return [
            _build_charge(*cache_key, key, amounts)
            for cache_key in cache_keys
            for key, amounts in self._cache[cache_key].items()
        ]

    def read_charges_by_holder_kind(self, kind: str, day: date, period: Period) -> list[Charge]:
        """Return the totals of every holder `KIND:*` for the `period` that contains `day`."""
        self.flush()
        rows = self._select_rows(
            "span = ? AND holder > ? AND holder < ?",
            _format_span(day, period, is_in_flight=False),
            f"{kind}:",
            f"{kind};",
        )
        return [_build_charge(*row) for row in rows]

    def add_charges(self, charges: Iterable[Charge], sign: int) -> None:
        """Buffer the addition (`sign=1`) or subtraction (`sign=-1`) of `charges`."""
        for charge in charges:
            cache_key = _format_span(charge.day, charge.period, charge.bucket == "reserved"), charge.holder
            key = charge.scope, charge.model, charge.bucket
            amounts = charge.tokens, charge.micro_usd, charge.requests, charge.unpriced_tokens
            _add_amounts(self._pending_deltas.setdefault(cache_key, {}), key, amounts, sign)
            if cache_key in self._cache:
                _add_amounts(self._cache[cache_key], key, amounts, sign)

    def flush(self) -> None:
        """Add the buffered deltas to the table in batched statements."""
        delta_rows = [
            (*cache_key, *key, *amounts)
            for cache_key, amounts_by_key in self._pending_deltas.items()
            for key, amounts in amounts_by_key.items()
            if any(amounts)
        ]
        for placeholders, values in iter_row_batches(delta_rows):
            self._execute(
                f"INSERT INTO totals VALUES {placeholders} "
                f"ON CONFLICT (span, holder, pool, model, bucket) DO UPDATE SET {_UPSERT_ASSIGNMENTS}",
                values,
            )
        # Delete the in-flight rows that reached zero, because otherwise every run would leave one behind.
        if run_holders := [
            holder
            for (span, holder), deltas in self._pending_deltas.items()
            if span == _IN_FLIGHT_SPAN
            and holder.startswith("run:")
            and any(requests < 0 for _, _, requests, _ in deltas.values())
        ]:
            query = (
                "DELETE FROM totals WHERE span = ? "
                f"AND holder IN ({format_placeholders(run_holders)}) AND requests = 0"
            )
            self._execute(query, (_IN_FLIGHT_SPAN, *run_holders))
        self._pending_deltas.clear()

    def _select_rows(self, condition: str, *parameters: object) -> list[tuple[str, str, _RowKey, _Amounts]]:
        """Return the span, holder, key and amounts of each row that satisfies the SQL `condition`."""
        rows = self._execute(f"{_SELECT_SQL} WHERE {condition}", parameters).fetchall()
        return [
            (span, holder, (pool, model, bucket), tuple(amounts))
            for span, holder, pool, model, bucket, *amounts in rows
        ]


def _add_amounts(amounts_by_key: _AmountsByKey, key: _RowKey, amounts: _Amounts, sign: int) -> None:
    tokens, micro_usd, requests, unpriced_tokens = amounts_by_key.get(key, (0, 0, 0, 0))
    amounts_by_key[key] = (
        tokens + sign * amounts[0],
        micro_usd + sign * amounts[1],
        requests + sign * amounts[2],
        unpriced_tokens + sign * amounts[3],
    )


@lru_cache(maxsize=64)
def _format_span(day: date | None, period: Period, is_in_flight: bool) -> str:
    """Return the value of the `span` column for `day` and `period`."""
    if day is None:
        return _IN_FLIGHT_SPAN if is_in_flight else _RUN_SPAN
    return day.isoformat()[: 7 if period == "month" else 10]


@lru_cache(maxsize=64)
def _parse_span(span: str) -> tuple[date | None, Period]:
    """Return the first day, if any, and the period that the column value `span` denotes."""
    period: Period = "run" if span == _RUN_SPAN else "month" if len(span) == len("2027-03") else "day"
    return None if span in (_IN_FLIGHT_SPAN, _RUN_SPAN) else date.fromisoformat(f"{span}-01"[:10]), period


def _build_charge(span: str, holder: str, key: _RowKey, amounts: _Amounts) -> Charge:
    day, period = _parse_span(span)
    return Charge(day, *key, *amounts, period, holder)
