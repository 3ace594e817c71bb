"""The `quotas` table, which holds the latest sample of each usage window of each account."""

import sqlite3
from collections.abc import Iterable
from typing import Final

from ...quota import Quota

_FIELDS: Final = (
    "agent",
    "account",
    "window_minutes",
    "limit",
    "used_percent",
    "resets_at",
    "observed_at",
    "plan",
)
_UPSERT_QUOTA: Final = """
    INSERT INTO quotas VALUES (?, ?, IFNULL(?, 0), ?, ?, ?, ?, ?)
    ON CONFLICT (agent, account, window_minutes, name) DO UPDATE SET
    used_percent = excluded.used_percent, resets_at = excluded.resets_at, observed_at = excluded.observed_at,
    plan = COALESCE(excluded.plan, plan) WHERE excluded.observed_at >= observed_at
"""


def upsert_quotas(db: sqlite3.Connection, quotas: Iterable[Quota]) -> None:
    """Store `quotas`, ignoring a sample that is older than the stored sample of the same window."""
    db.executemany(_UPSERT_QUOTA, ([getattr(quota, name) for name in _FIELDS] for quota in quotas))


def read_quotas(db: sqlite3.Connection) -> list[Quota]:
    rows = [dict(zip(_FIELDS, row, strict=True)) for row in db.execute("SELECT * FROM quotas")]
    return [Quota(**{**row, "window_minutes": row["window_minutes"] or None}) for row in rows]
