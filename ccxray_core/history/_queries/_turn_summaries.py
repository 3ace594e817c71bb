"""Read turn summaries.

The Herdr badge uses this module, so it must not import anything that is slow to load.
"""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any, Final

from ...analysis import Brief, Cost, ToolCallSummary
from .._storage._database import query_in_batches
from .._storage._rollups import CONTEXT_TOKENS

_SUMMARY_COLUMNS: Final = f"""
    key, session_id, IIF(source = 'live', 'live', 'import'), started_at, duration_seconds,
    first_token_seconds, role, purpose, thread_id, provider, model, status, stop_reason, prompt, responses,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens,
    IFNULL(cache_write_1h_tokens, cache_write_12h_tokens), reasoning_tokens, {CONTEXT_TOKENS},
    nano_usd, is_estimate, calls
"""
_RESPONSES_INDEX: Final = Brief.field_names.index("responses")
_NO_RESULT: Final = (None, None)


def read_turn_summaries(
    db: sqlite3.Connection, where_clause: str, parameters: Sequence[object]
) -> list[Brief]:
    """Return summaries of the turns selected by `where_clause`, the SQL text after `WHERE`.

    `context_percent`, `label`, `is_starred`, `is_edited` and `broke_cache` are left at their defaults.
    """
    rows = db.execute(f"SELECT {_SUMMARY_COLUMNS} FROM turns WHERE {where_clause}", parameters).fetchall()
    calls_by_turn: list[list[Any]] = json.loads(f"[{','.join(row[-1] or '[]' for row in rows)}]")
    call_ids = [call[0] for turn_calls in calls_by_turn for call in turn_calls]
    results = {
        row[0]: row[1:]
        for row in query_in_batches(db, "SELECT * FROM results WHERE call_id IN ({})", call_ids)
    }
    summaries = []
    for row, turn_calls in zip(rows, calls_by_turn, strict=True):
        nano_usd, is_estimate, _ = row[-3:]
        cost = Cost.from_turn(nano_usd, is_estimate, row[_RESPONSES_INDEX])
        call_summaries = [
            ToolCallSummary(call_id, tuple(names), skill, arguments, *results.get(call_id, _NO_RESULT))
            for call_id, names, _, skill, arguments in turn_calls
        ]
        # Passing every field by position avoids the slower binding of defaults.
        fields = row[:-3] + (cost, tuple(call_summaries), None, None, False, False, False)  # noqa: RUF005
        summaries.append(Brief(*fields))
    return summaries
