"""Paginated lists of projects, sessions and turns, and time series of totals."""

import copy
import json
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, Final

import attrs

from ...analysis import (
    MAIN_ROLES,
    Brief,
    Summary,
    Totals,
    compute_context_percent,
    detect_cache_miss,
)
from ...errors import InvalidArgumentError
from ...text import escape_for_display, replace_surrogates
from .._storage._database import query_in_batches
from .._storage._rollups import QUARTER_SECONDS
from ._aggregates import GROUP_COLUMNS, PERIOD_FORMATTERS, TOTALS_COLUMNS, format_period, sum_totals_rows
from ._context_windows import read_context_windows
from ._filters import PROJECT_PATH, TurnFilter
from ._session_summary import build_session_summary
from ._turn_summaries import read_turn_summaries
from ._validation import require_choice

_MAX_PAGE_SIZE: Final = 10_000
_MAX_HOURLY_SERIES_STEPS: Final = 20_000
_MAX_HALF_DAY_SERIES_STEPS: Final = 200_000
_QUARTERS_PER_HOUR: Final = 3_600 // QUARTER_SECONDS
# A series starts at most this long before its first turn, however early `since` is.
_MAX_LEADING_QUARTERS: Final = 366 * 24 * _QUARTERS_PER_HOUR
_MAX_TITLE_QUERY_WORDS: Final = 20
_MAX_SQLITE_INTEGER: Final = 2**63 - 1
_MAX_LABEL_CHARS: Final = 120
_SORT_COLUMNS: Final = {"latest": "latest_at", "costliest": "all_nano_usd"}
_TURN_PREDICATES: Final[dict[str, Callable[[Brief], bool]]] = {
    "error": lambda turn: turn.has_error,
    "subagent": lambda turn: turn.is_subagent,
    "mcp": lambda turn: turn.has_mcp_call,
    "skill": lambda turn: turn.has_skill_call,
    "starred": lambda turn: turn.is_starred,
}


@attrs.frozen
class Page[Item]:
    """One page of a cursor-paginated list.

    Attributes:
        items: The items on this page.
        next: The opaque cursor to pass as `after` for the next page, or None on the last page.
    """

    items: list[Item]
    next: str | None


@attrs.frozen
class Project:
    """A project directory with the totals of its turns that match a query.

    Attributes:
        path: The project's directory, or None for turns whose project is unknown.
        sessions: The number of sessions that have matching turns.
        last_at: The start of the last matching turn, in Unix seconds, or None if it is unknown.
        totals: The token counts and cost of the matching turns.
        is_starred: Whether the project is starred.
    """

    path: str | None
    sessions: int
    last_at: float | None
    totals: Totals
    is_starred: bool


@attrs.frozen
class SeriesLine:
    """One line of a time series.

    Attributes:
        name: The model, project, agent, branch or session, or None if it is unknown.
        totals: The sum of `points`.
        points: The totals for each item of `Series.periods`.
    """

    name: str | None
    totals: Totals
    points: list[Totals]


@attrs.frozen
class Series:
    """A time series of totals.

    Attributes:
        periods: The labels of consecutive periods in ISO 8601 format, including periods with no turns.
        lines: One line for each group, in descending order of cost.
    """

    periods: list[str]
    lines: list[SeriesLine]


def require_page_size(limit: int) -> None:
    """Raise `InvalidArgumentError` unless `limit` is from 1 to `_MAX_PAGE_SIZE`."""
    if not 0 < limit <= _MAX_PAGE_SIZE:
        raise InvalidArgumentError(f"`limit` must be from 1 to {_MAX_PAGE_SIZE:,}, got {limit:,}.")


def build_page[Item](items: Sequence[Item], limit: int, get_cursor: Callable[[Item], object]) -> Page[Item]:
    """Return the first `limit` of `items` as a page.

    `items` must be longer than `limit` if another page follows. The page's `next` is then the result of
    `get_cursor` for its last item, as JSON.
    """
    return Page(list(items[:limit]), json.dumps(get_cursor(items[limit - 1])) if len(items) > limit else None)


def parse_cursor(after: str, *expected_types: type) -> list[Any]:
    """Decode the untrusted cursor `after` into one value of each of `expected_types`, safe to bind in SQL.

    Raises:
        InvalidArgumentError: `after` is not a cursor that `build_page` could have returned for this list.
    """
    try:
        cursor = json.loads(after)
        if all(
            isinstance(part, expected_type)
            for part, expected_type in zip(cursor, expected_types, strict=True)
        ):
            return [
                replace_surrogates(part) if isinstance(part, str) else min(max(part, -1), _MAX_SQLITE_INTEGER)
                for part in cursor
            ]
    except ValueError, TypeError, RecursionError:
        pass
    raise InvalidArgumentError(
        f'Invalid pagination cursor after="{escape_for_display(after, 80)}". '
        "Pass `next` from the previous page, or omit `after`."
    )


def list_projects(
    db: sqlite3.Connection, turn_filter: TurnFilter, after: str | None, limit: int
) -> Page[Project]:
    """Return one page of the projects that have selected turns, most recently active first."""
    require_page_size(limit)
    from_clause, parameters = turn_filter.build_rollups_clause()
    starred_paths = {name for (name,) in db.execute("SELECT name FROM stars WHERE kind = 'project'")}
    query = (
        f"SELECT {PROJECT_PATH}, COUNT(DISTINCT session_id), MAX(last_at), {TOTALS_COLUMNS} "
        f"FROM {from_clause} GROUP BY 1"
    )
    rows = [
        Project(path, session_count, last_at, Totals(*sums), path in starred_paths)
        for path, session_count, last_at, *sums in db.execute(query, parameters)
    ]

    def get_sort_key(project: Project) -> list[Any]:
        return [project.last_at or 0.0, project.path or ""]

    rows.sort(key=get_sort_key, reverse=True)
    if after is not None:
        cursor = parse_cursor(after, float, str)
        rows = [project for project in rows if get_sort_key(project) < cursor]
    return build_page(rows, limit, get_sort_key)


def list_session_summaries(
    db: sqlite3.Connection,
    turn_filter: TurnFilter,
    *,
    project: str | None = None,
    title: str | None = None,
    starred: bool = False,
    order: str = "latest",
    after: str | None = None,
    limit: int,
    now: float,
) -> Page[Summary]:
    """Return one page of session summaries. `History.summaries` describes the arguments."""
    require_choice("order", order, _SORT_COLUMNS)
    require_page_size(limit)
    column, conditions, parameters = _SORT_COLUMNS[order], ["latest_at NOT NULL"], list[Any]()
    if not turn_filter.selects_all_turns:
        from_clause, parameters = turn_filter.build_rollups_clause()
        conditions.append(f"session_id IN (SELECT session_id FROM {from_clause})")
    if project is not None:
        conditions.append(
            "IIF(project NOT NULL, project = ?, EXISTS "
            "(SELECT 1 FROM sums WHERE session_id = listed.session_id AND IFNULL(cwd, '') = ?))"
        )
        parameters += [replace_surrogates(project)] * 2
    for word in replace_surrogates(title or "").casefold().split()[:_MAX_TITLE_QUERY_WORDS]:
        db.create_function("casefold", 1, lambda text: text and text.casefold(), deterministic=True)
        conditions.append("INSTR(casefold(title), ?)")
        parameters.append(word)
    if starred:
        conditions.append("session_id IN (SELECT name FROM stars WHERE kind = 'session')")
    if after is not None:
        conditions.append(f"({column}, session_id) < (?, ?)")
        parameters += parse_cursor(after, float if order == "latest" else int, str)
    query = (
        f"SELECT {column}, session_id FROM sessions AS listed WHERE {' AND '.join(conditions)} "
        "ORDER BY 1 DESC, 2 DESC LIMIT ?"
    )
    page = build_page(db.execute(query, [*parameters, limit + 1]).fetchall(), limit, list)
    return Page(
        [
            session_summary
            for _, session_id in page.items
            if (session_summary := build_session_summary(db, session_id, now))
        ],
        page.next,
    )


def list_turn_summaries(
    db: sqlite3.Connection, session_id: str, only: str | None, after: str | None, limit: int
) -> Page[Brief]:
    """Return one page of a session's turn summaries. `History.briefs` describes the arguments."""
    if only is not None:
        require_choice("only", only, _TURN_PREDICATES)
    require_page_size(limit)
    turns = read_session_turns(db, session_id)
    if after is not None:
        cursor_timestamp, cursor_id = parse_cursor(after, float, str)
        turn_ids = [turn.id for turn in turns]
        turns = (
            turns[turn_ids.index(cursor_id) + 1 :]
            if cursor_id in turn_ids
            else [turn for turn in turns if (turn.started_at or 0) > cursor_timestamp]
        )
    if only is not None:
        turns = list(filter(_TURN_PREDICATES[only], turns))
    page = build_page(turns, limit, lambda turn: [turn.started_at or 0.0, turn.id])
    return Page(add_labels(db, page.items), page.next)


def add_labels(db: sqlite3.Connection, turns: Sequence[Brief]) -> list[Brief]:
    """Return `turns` with each `label` set to the start of the turn's indexed prompt or reply."""
    # A turn's first segment is its prompt, if it has one. The descending order makes it the last row for its
    # key, which is the one that `dict` retains.
    query = (
        f"SELECT key, SUBSTR(text, 1, {_MAX_LABEL_CHARS * 2}) FROM passages "
        "WHERE kind IN ('prompt', 'text') AND key IN ({}) ORDER BY key, id DESC"
    )
    labels = dict(query_in_batches(db, query, [turn.id for turn in turns]))
    return [
        copy.replace(turn, label=" ".join(labels[turn.id].split())[:_MAX_LABEL_CHARS])
        if turn.id in labels
        else turn
        for turn in turns
    ]


def read_session_turns(db: sqlite3.Connection, session_id: str) -> list[Brief]:
    """Return the summaries of all turns of the session `session_id`, in chronological order.

    Each summary has `context_percent`, `is_starred`, `is_edited` and `broke_cache` filled in.
    """
    turns = read_turn_summaries(db, "session_id = ? ORDER BY started_at, id", (session_id,))
    starred_ids = {key for (key,) in db.execute("SELECT name FROM stars WHERE kind = 'turn'")}
    edited_ids = {key for (key,) in db.execute("SELECT key FROM bodies WHERE original NOT NULL")}
    windows = read_context_windows(db, session_id)
    latest_by_conversation: dict[object, Brief] = {}
    for index, turn in enumerate(turns):
        conversation = get_conversation_key(turn)
        previous = latest_by_conversation.get(conversation)
        if conversation is not None and turn.output_tokens is not None:
            latest_by_conversation[conversation] = turn
        turns[index] = copy.replace(
            turn,
            context_percent=compute_context_percent(
                turn.context_tokens, windows[turn.model, turn.role or "main"]
            ),
            is_starred=turn.id in starred_ids,
            is_edited=turn.id in edited_ids,
            broke_cache=previous is not None and detect_cache_miss(previous, turn) is not None,
        )
    return turns


def get_conversation_key(turn: Brief) -> str | None:
    """Return a key that is equal for the turns of one conversation within a session.

    It is None for a turn that continues no conversation, such as a side call.
    """
    if not turn.session_id or turn.purpose or turn.role == "side":
        return None
    return "" if turn.role in MAIN_ROLES else turn.thread_id


def build_time_series(db: sqlite3.Connection, turn_filter: TurnFilter, by: str, period: str) -> Series:
    """Sum the selected turns by `period`, with one line for each value of `by`. Omit undated turns."""
    require_choice("by", by, GROUP_COLUMNS)
    require_choice("period", period, PERIOD_FORMATTERS)
    from_clause, parameters = turn_filter.build_rollups_clause()
    query = f"SELECT MIN(quarter), MAX(quarter) FROM {from_clause}"
    first_quarter, last_quarter = db.execute(query, parameters).fetchone()
    if first_quarter is None:
        return Series([], [])
    if turn_filter.since is not None:
        first_quarter = max(int(turn_filter.since // QUARTER_SECONDS), first_quarter - _MAX_LEADING_QUARTERS)
    # Half-day steps skip no day, even one that daylight saving time shortens.
    step_quarters = _QUARTERS_PER_HOUR * (1 if period == "hour" else 12)
    max_steps = _MAX_HOURLY_SERIES_STEPS if period == "hour" else _MAX_HALF_DAY_SERIES_STEPS
    if (last_quarter - first_quarter) // step_quarters > max_steps:
        raise InvalidArgumentError(
            f'The time range has too many periods for period="{period}". '
            "Use a longer `period`, or narrow `since` and `until`."
        )
    periods = list(
        dict.fromkeys(
            format_period(quarter, period, turn_filter.tz)
            for quarter in (*range(first_quarter, last_quarter, step_quarters), last_quarter)
        )
    )
    period_indexes = {name: index for index, name in enumerate(periods)}
    query = (
        f"SELECT quarter, {GROUP_COLUMNS[by]}, {TOTALS_COLUMNS} "
        f"FROM {from_clause} AND quarter NOT NULL GROUP BY 1, 2"
    )
    rows_by_line: dict[str | None, dict[int, list[list[int]]]] = {}
    current_quarter = period_index = -1
    for quarter, name, *sums in db.execute(query, parameters):
        if quarter != current_quarter:
            current_quarter, period_index = (
                quarter,
                period_indexes[format_period(quarter, period, turn_filter.tz)],
            )
        rows_by_line.setdefault(name, {}).setdefault(period_index, []).append(sums)
    lines, empty_totals = [], Totals()
    for name, rows_by_period in rows_by_line.items():
        totals_by_period = {
            period_index: sum_totals_rows(rows) for period_index, rows in rows_by_period.items()
        }
        points = [totals_by_period.get(period_index, empty_totals) for period_index in range(len(periods))]
        lines.append(SeriesLine(name, Totals.aggregate(totals_by_period.values()), points))
    return Series(periods, sorted(lines, key=lambda line: (-line.totals.nano_usd, -line.totals.total_tokens)))
