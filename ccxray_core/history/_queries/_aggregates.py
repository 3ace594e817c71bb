"""Aggregate queries: totals, groups, sessions and tool use.

Token and cost totals all use the rollup aggregation, so every front end reports the same figures.
"""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any, Final

from ...analysis import Totals
from ...errors import RecordError
from ...frozen_value import FrozenValue
from ...text import escape_for_display, replace_surrogates
from .._storage._rollups import QUARTER_SECONDS, build_rollup_query
from ._filters import PROJECT_PATH, TurnFilter
from ._validation import require_choice

PERIOD_FORMATTERS: Final[dict[str, Callable[[datetime], str]]] = {
    "hour": lambda timestamp: f"{timestamp:%Y-%m-%dT%H}:00",
    "day": lambda timestamp: timestamp.date().isoformat(),
    "week": lambda timestamp: (timestamp.date() - timedelta(days=timestamp.weekday())).isoformat(),
    "month": lambda timestamp: f"{timestamp:%Y-%m}",
}
GROUP_COLUMNS: Final = {
    "model": "model",
    "project": PROJECT_PATH,
    "branch": "git_branch",
    "agent": "agent",
    "session": "NULLIF(session_id, '')",
}
GROUPINGS: Final = (*PERIOD_FORMATTERS, *GROUP_COLUMNS)
"""The values that `History.groups` accepts for `by`."""

TOTALS_COLUMNS: Final = ", ".join(f"IFNULL(SUM({name}), 0)" for name in Totals.field_names)
_MAX_SUGGESTIONS: Final = 5


class Session(FrozenValue):
    """A session with the totals of its turns that match a query.

    Attributes:
        id: The id that the agent assigned to the session.
        agent: The agent's name, or None if it is unknown.
        project: The directory in which the session started, or None if it is unknown.
        title: The session's title, or None if none is stored.
        first_at: The start of the first matching turn, in Unix seconds, or None if it is unknown.
        last_at: The start of the last matching turn, in Unix seconds, or None if it is unknown.
        totals: The token counts and cost of the matching turns.
    """

    id: str
    agent: str | None
    project: str | None
    title: str | None
    first_at: float | None
    last_at: float | None
    totals: Totals


class ToolUse(FrozenValue):
    """The call counts of one tool or skill.

    Attributes:
        name: The normalized name of the tool, or the name of the skill.
        calls: The number of calls.
        failures: The number of calls that are known to have failed.
        unknown: The number of calls whose outcome is unknown. It includes the calls in a failed script that
            uses several tools, because the failure cannot be attributed to one of them.
        is_lower_bound: Whether `calls` may undercount, because a script's calls were not recognized.
    """

    name: str
    calls: int
    failures: int
    unknown: int
    is_lower_bound: bool


def sum_totals_rows(rows: Iterable[Sequence[int]]) -> Totals:
    """Sum `rows` of `TOTALS_COLUMNS`, without constructing a `Totals` for each row."""
    return Totals(*map(sum, zip(*rows, strict=True)))


def read_totals(db: sqlite3.Connection, turn_filter: TurnFilter) -> Totals:
    from_clause, parameters = turn_filter.build_rollups_clause()
    return Totals(*db.execute(f"SELECT {TOTALS_COLUMNS} FROM {from_clause}", parameters).fetchone())


def read_session_totals_since(db: sqlite3.Connection, session_id: str, since: float) -> Totals:
    """Sum the turns of the session `session_id` that started at or after `since`."""
    subquery = (
        f"SELECT * FROM sums WHERE 0 UNION ALL {build_rollup_query('session_id = ? AND started_at >= ?')}"
    )
    return Totals(*db.execute(f"SELECT {TOTALS_COLUMNS} FROM ({subquery})", (session_id, since)).fetchone())


def format_period(quarter: int, period: str, tz: tzinfo | None) -> str:
    """Return the label of the `period` that contains the 15-minute interval `quarter`, in `tz`."""
    return PERIOD_FORMATTERS[period](datetime.fromtimestamp(quarter * QUARTER_SECONDS, tz))


def read_grouped_totals(db: sqlite3.Connection, turn_filter: TurnFilter, by: str) -> dict[str | None, Totals]:
    """Sum the selected turns for each value of `by`. The key is None for an unknown value.

    Periods are in chronological order, and other groups are in descending order of cost.
    """
    require_choice("by", by, GROUPINGS)
    from_clause, parameters = turn_filter.build_rollups_clause()
    column = GROUP_COLUMNS.get(by, "quarter")
    rows = db.execute(
        f"SELECT {column}, {TOTALS_COLUMNS} FROM {from_clause} GROUP BY 1 ORDER BY 1", parameters
    )
    if by in GROUP_COLUMNS:
        group_totals = ((key, Totals(*sums)) for key, *sums in rows)
        return dict(sorted(group_totals, key=lambda group: (-group[1].nano_usd, -group[1].total_tokens)))
    periods: dict[str | None, list[list[int]]] = {}
    for quarter, *sums in rows:
        periods.setdefault(
            None if quarter is None else format_period(quarter, by, turn_filter.tz), []
        ).append(sums)
    return {key: sum_totals_rows(quarters) for key, quarters in periods.items()}


def list_sessions(db: sqlite3.Connection, turn_filter: TurnFilter) -> list[Session]:
    """Return the sessions that have selected turns, most recent first. Omit turns with no session."""
    from_clause, parameters = turn_filter.build_rollups_clause()
    query = (
        f"SELECT session_id, MAX(agent), project, title, MIN(first_at), MAX(last_at), {TOTALS_COLUMNS} "
        f"FROM {from_clause} AND session_id != '' GROUP BY session_id ORDER BY 6 DESC"
    )
    return [
        Session(session_id, agent, project, title, first_at, last_at, Totals(*sums))
        for session_id, agent, project, title, first_at, last_at, *sums in db.execute(query, parameters)
    ]


def resolve_session_id(db: sqlite3.Connection, turn_filter: TurnFilter, selector: str) -> str:
    """Return the id of the one session that `selector` matches.

    An exact id matches regardless of `turn_filter`. Otherwise `selector` is tried against the selected
    sessions as `latest` or `costliest`, an id prefix, a whole title and part of a title, in that order.

    Raises:
        RecordError: No session or more than one session matches.
    """
    if (
        selector
        and db.execute("SELECT 1 FROM sums WHERE session_id = ?", (replace_surrogates(selector),)).fetchone()
    ):
        return selector
    candidates, normalized_selector = list_sessions(db, turn_filter), selector.strip().casefold()
    if normalized_selector == "costliest":
        candidates.sort(key=lambda session: (-session.totals.nano_usd, -session.totals.total_tokens))
    if normalized_selector in ("latest", "costliest"):
        matches = candidates[:1]
    else:
        matches = (
            [session for session in candidates if session.id.casefold().startswith(normalized_selector)]
            or [session for session in candidates if normalized_selector == (session.title or "").casefold()]
            or [session for session in candidates if normalized_selector in (session.title or "").casefold()]
        )
    if len(matches) == 1 and normalized_selector:
        return matches[0].id
    if not candidates:
        raise RecordError(
            "No session matches the filters. Run an agent, such as `ccxray claude`, or widen the filters."
        )
    if not matches:
        raise RecordError(
            f'No session matches "{escape_for_display(selector, 80)}". '
            "`ccxray usage --by session` lists them."
        )
    suggestions = "".join(
        f"\n  {escape_for_display(session.id)}  {escape_for_display(session.title or '', 40)}"
        for session in matches[:_MAX_SUGGESTIONS]
    )
    raise RecordError(
        f'{len(matches)} sessions match "{escape_for_display(selector, 80)}". '
        f"Use one of their ids:{suggestions}"
    )


def count_tool_calls(
    db: sqlite3.Connection, turn_filter: TurnFilter, *, by_skill: bool = False
) -> list[ToolUse]:
    """Count the selected turns' calls by tool, or by skill if `by_skill` is set, most called first."""
    from_clause, parameters = turn_filter.build_turns_clause()
    # One result covers a whole script, so its failures can be attributed only if it calls a single tool.
    query = f"""
        SELECT name, SUM(calls), SUM(MIN(calls, failures) * is_one_tool),
               SUM(calls * (failures IS NULL OR (failures AND NOT is_one_tool))), MAX(is_lower_bound)
        FROM (SELECT {"skill" if by_skill else "name"} AS name, COUNT(*) AS calls, failures, is_lower_bound,
                     COUNT(*) = calls_in_script AS is_one_tool
              FROM tool_calls WHERE turn IN (SELECT id FROM {from_clause}) GROUP BY turn, position, 1)
        WHERE name IS NOT NULL GROUP BY name ORDER BY 2 DESC, 1
    """
    rows: list[Any] = db.execute(query, parameters).fetchall()
    return [
        ToolUse(name, calls, failures or 0, unknown, bool(is_lower_bound))
        for name, calls, failures, unknown, is_lower_bound in rows
    ]
