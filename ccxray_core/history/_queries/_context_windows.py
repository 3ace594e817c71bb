"""Infer the context windows of a session from the evidence in all its turns.

Each model and role is evaluated separately, because a subagent can have a different window.
"""

import sqlite3
from typing import Final

from ...analysis import ContextWindow, context_window
from .._storage._rollups import CONTEXT_TOKENS, IS_MAIN

WindowsByModelAndRole = dict[tuple[str | None, str], ContextWindow | None]

# The rollups hold the evidence of main turns, so this query does not scan the session's turns.
_MAIN_ROLE_QUERY: Final = """
    SELECT model, 'main', MAX(context_window), MAX(context_window_hint), MAX(peak_tokens)
    FROM sums WHERE session_id = ?1 GROUP BY model
"""
_OTHER_ROLES_QUERY: Final = f"""
    SELECT model, role, MAX(context_window), MAX(context_window_hint), MAX({CONTEXT_TOKENS})
    FROM turns WHERE session_id = ?1 AND NOT {IS_MAIN} GROUP BY model, role
"""


def read_context_windows(
    db: sqlite3.Connection, session_id: str, *, main_only: bool = False
) -> WindowsByModelAndRole:
    """Return the window of each `(model, role)` in the session. An unknown role counts as `main`."""
    query = _MAIN_ROLE_QUERY if main_only else f"{_MAIN_ROLE_QUERY} UNION ALL {_OTHER_ROLES_QUERY}"
    return {
        (model, role): context_window(model, declared=declared, hint=hint, peak_tokens=peak_tokens)
        for model, role, declared, hint, peak_tokens in db.execute(query, (session_id,))
    }
