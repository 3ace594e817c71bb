"""Stars, which protect projects, sessions and turns from pruning and retention."""

import sqlite3
import time
from typing import Final

import attrs

from ...errors import RecordError
from ...text import escape_for_display, replace_surrogates
from .._settings import get_path_aliases
from ._filters import PROJECT_PATH
from ._validation import require_choice

_TARGET_CLAUSES: Final = {
    "project": f"sums LEFT JOIN sessions USING (session_id) WHERE {PROJECT_PATH} = ?1",
    "session": "sums WHERE session_id = ?1",
    "turn": "turns WHERE key = ?1",
}
IS_STARRED: Final = "({})".format(
    " OR ".join(
        f"IFNULL({column} IN (SELECT name FROM stars WHERE kind = '{kind}'), 0)"
        for kind, column in (("project", PROJECT_PATH), ("session", "session_id"), ("turn", "key"))
    )
)
"""The SQL condition that a turn, its session or its project is starred. It requires a join to `sessions`."""


@attrs.frozen
class Star:
    """A starred project, session or turn.

    Attributes:
        kind: `project`, `session` or `turn`.
        name: The project's path, or the session's or turn's id.
        starred_at: When the star was added, in Unix seconds.
        title: The title of the session, or of the turn's session. It is None for a project or an untitled
            session.
    """

    kind: str
    name: str
    starred_at: float
    title: str | None


def set_star(db: sqlite3.Connection, kind: str, name: str, *, is_starred: bool) -> str:
    """Add or remove the star on the project, session or turn `name`, and return the stored name.

    Raises:
        RecordError: `name` is neither in the history nor starred.
    """
    require_choice("kind", kind, _TARGET_CLAUSES)
    candidates = map(replace_surrogates, (name, *get_path_aliases(name)) if kind == "project" else (name,))
    query = (
        f"SELECT 1 FROM stars WHERE kind = ?2 AND name = ?1 UNION ALL SELECT 1 FROM {_TARGET_CLAUSES[kind]}"
    )
    stored_name = next(
        (candidate for candidate in candidates if db.execute(query, (candidate, kind)).fetchone()), None
    )
    if stored_name is None:
        list_command = "ccxray export" if kind == "turn" else f"ccxray usage --by {kind}"
        raise RecordError(
            f'The history has no {kind} "{escape_for_display(name)}". `{list_command}` lists them.'
        )
    if is_starred:
        db.execute("INSERT OR IGNORE INTO stars VALUES (?, ?, ?)", (kind, stored_name, time.time()))
    else:
        db.execute("DELETE FROM stars WHERE kind = ? AND name = ?", (kind, stored_name))
    return stored_name


def list_stars(db: sqlite3.Connection) -> list[Star]:
    """Return all stars, most recently added first."""
    query = """
        SELECT kind, name, starred_at, title FROM stars
        LEFT JOIN turns ON kind = 'turn' AND key = name
        LEFT JOIN sessions ON sessions.session_id = IIF(kind = 'session', name, turns.session_id)
        ORDER BY starred_at DESC
    """
    return [Star(*row) for row in db.execute(query)]
