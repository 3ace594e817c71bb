"""Stream turns for export and analysis, with their tool results, prompts and context windows."""

import copy
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cache, lru_cache, partial
from typing import Any, Final

import attrs

from ...analysis import (
    Attribution,
    Footprint,
    PromptMetadata,
    Step,
    TurnTokenCounts,
    attribute,
    context_window,
    footprint,
)
from ...turn import ToolResult, ToolSchema
from .._storage._database import query_in_batches
from .._storage._turn_rows import ROW_COLUMNS, TurnRow, build_turn
from ._context_windows import read_context_windows
from ._filters import PROJECT_PATH, TurnFilter

_ROWS_PER_FETCH: Final = 2_000
_PROMPT_CACHE_SIZE: Final = 1_000
_WINDOW_CACHE_SIZE: Final = 1_000
_TOKEN_COUNT_COLUMNS: Final = """
    key, NULLIF(session_id, ''), role, purpose, responses, provider, model, started_at,
    IFNULL(input_tokens, 0) + IFNULL(cache_read_tokens, 0) + IFNULL(cache_write_tokens, 0), output_tokens,
    cache_read_tokens, IFNULL(NULLIF(cache_write_1h_tokens, 0), cache_write_12h_tokens),
    prompt, IFNULL(calls, '[]')
"""
_RESULT_SIZES_QUERY: Final = "SELECT call_id, size_bytes FROM results WHERE call_id IN ({})"
_PASSTHROUGH_COLUMNS: Final[dict[str, type]] = {
    **dict.fromkeys(("response_id", "request_id", "agent", "agent_version", "account", "thread_id"), str),
    **dict.fromkeys(("role", "purpose", "launch_id", "cwd", "git_branch"), str),
    **dict.fromkeys(("provider", "model", "service_tier", "status", "stop_reason"), str),
    **dict.fromkeys(("responses", "input_tokens", "cache_read_tokens", "cache_write_tokens"), int),
    **dict.fromkeys(("cache_write_1h_tokens", "output_tokens", "reasoning_tokens", "unknown_events"), int),
    **dict.fromkeys(("first_token_seconds", "duration_seconds"), float),
}
TURN_COLUMNS: Final[dict[str, type]] = {
    "started_at": datetime,
    **dict.fromkeys(("id", "session_id", "title", "project", "source"), str),
    **_PASSTHROUGH_COLUMNS,
    **dict.fromkeys(("is_subagent", "is_subscription", "cost_is_estimate"), bool),
    "cost_usd": float,
    "context_window": int,
    "context_window_source": str,
    "system_hash": str,
    "tool_calls": dict,
    "tool_calls_is_lower_bound": bool,
    "tool_failures": int,
    "tool_outcomes_unknown": int,
}


def compute_attribution(db: sqlite3.Connection, turn_filter: TurnFilter) -> Attribution:
    """Attribute the tokens of the selected turns to their sources.

    Each session is read from its start, because content from before `turn_filter.since` is still in its
    context.
    """
    from_clause, parameters = turn_filter.build_rollups_clause()
    session_ids = [
        session_id
        for (session_id,) in db.execute(f"SELECT DISTINCT session_id FROM {from_clause}", parameters)
    ]
    session_filters = (
        copy.replace(turn_filter, since=None, session_id=session_id) for session_id in session_ids
    )
    return attribute(query_token_counts(db, session_filters), since=turn_filter.since)


def compute_mcp_overhead(db: sqlite3.Connection, turn_filter: TurnFilter) -> list[Footprint]:
    """Compute each MCP server's overhead, reading only sessions whose prompts include an MCP tool."""
    from_clause, parameters = turn_filter.build_turns_clause()
    mcp_prompts_query = (
        "SELECT hash FROM prompts, json_each(tools) WHERE json_extract(value, '$[1]') NOT NULL"
    )
    query = (
        f"SELECT session_id FROM {from_clause} AND prompt IN ({mcp_prompts_query}) "
        "GROUP BY 1 ORDER BY MAX(started_at)"
    )
    session_ids = [session_id for (session_id,) in db.execute(query, parameters)]
    return footprint(
        query_token_counts(
            db,
            (copy.replace(turn_filter, session_id=session_id) for session_id in session_ids),
            with_sizes=False,
        )
    )


def query_token_counts(
    db: sqlite3.Connection, turn_filters: Iterable[TurnFilter], *, with_sizes: bool = True
) -> Iterator[TurnTokenCounts]:
    """Yield the token counts of the turns of each of `turn_filters`, in chronological order per filter.

    If `with_sizes` is False, the sizes of tool results are not queried and are None.
    """
    get_prompt_metadata = lru_cache(_PROMPT_CACHE_SIZE)(
        lambda prompt_hash: prompt_hash and read_prompt_metadata(db, prompt_hash)
    )
    for turn_filter in turn_filters:
        from_clause, parameters = turn_filter.build_turns_clause()
        cursor = db.execute(
            f"SELECT {_TOKEN_COUNT_COLUMNS} FROM {from_clause} ORDER BY started_at, id", parameters
        )
        while page := cursor.fetchmany(_ROWS_PER_FETCH):
            calls_by_turn = json.loads(f"[{','.join([row[-1] for row in page])}]")
            call_ids = [call[0] for turn_calls in calls_by_turn for call in turn_calls] if with_sizes else []
            sizes = dict(query_in_batches(db, _RESULT_SIZES_QUERY, call_ids))
            for row, turn_calls in zip(page, calls_by_turn, strict=True):
                sized_calls = [
                    (call_id, names, arguments, sizes.get(call_id))
                    for call_id, names, _, _, arguments in turn_calls
                ]
                *fields, prompt_hash, _ = row
                fields += get_prompt_metadata(prompt_hash), sized_calls
                yield TurnTokenCounts(*fields)


def iter_resolved_turns(db: sqlite3.Connection, turn_filter: TurnFilter) -> Iterator[Step]:
    """Iterate over the selected turns with their results, prompts and costs, in chronological order."""
    return (resolved_turn for resolved_turn, _row, _extra_columns in _iter_joined_turns(db, turn_filter))


def iter_export_rows(db: sqlite3.Connection, turn_filter: TurnFilter) -> Iterator[dict[str, Any]]:
    """Yield a dict with the keys of `TURN_COLUMNS` for each selected turn, in chronological order."""
    read_windows = lru_cache(_WINDOW_CACHE_SIZE)(partial(read_context_windows, db))
    for resolved_turn, row, (is_estimate, title, project) in _iter_joined_turns(db, turn_filter):
        turn, calls = resolved_turn.turn, list(resolved_turn.calls())
        if row.session_id:
            window = read_windows(row.session_id)[row.model, row.role or "main"]
        else:
            peak_tokens = turn.usage.context_tokens if turn.usage else None
            window = context_window(row.model, declared=row.context_window, peak_tokens=peak_tokens)
        failures = [result.failures if result else None for _, result in calls]
        has_call_data = turn.tool_calls is not None
        yield {
            "started_at": None if row.started_at is None else datetime.fromtimestamp(row.started_at, UTC),
            "id": row.key,
            "session_id": turn.session_id,
            "title": title,
            "project": project,
            "source": "live" if row.source == "live" else "import",
            **{name: getattr(row, name) for name in _PASSTHROUGH_COLUMNS},
            "is_subagent": row.role == "subagent",
            "is_subscription": turn.is_subscription,
            "cost_is_estimate": None if is_estimate is None else bool(is_estimate),
            "cost_usd": None if resolved_turn.nano_usd is None else resolved_turn.nano_usd / 1e9,
            "context_window": window and window.size_tokens,
            "context_window_source": window and window.source,
            "system_hash": resolved_turn.prompt and resolved_turn.prompt.system_hash,
            "tool_calls": dict(Counter(name for call, _ in calls for name in call.counts_as))
            if has_call_data
            else None,
            "tool_calls_is_lower_bound": any(call.is_lower_bound for call, _ in calls),
            "tool_failures": sum(filter(None, failures)) if has_call_data else None,
            "tool_outcomes_unknown": failures.count(None) if has_call_data else None,
        }


def read_prompt_metadata(db: sqlite3.Connection, prompt_hash: str) -> PromptMetadata:
    """Read the metadata of the prompt `prompt_hash`, which must be stored."""
    query = "SELECT system_hash, system_bytes, tools FROM prompts WHERE hash = ?"
    system_hash, system_bytes, tools = db.execute(query, (prompt_hash,)).fetchone()
    fields = attrs.fields_dict(ToolSchema)
    schemas = tuple(ToolSchema(**dict(zip(fields, tool, strict=True))) for tool in json.loads(tools))
    return PromptMetadata(system_hash=system_hash, system_bytes=system_bytes, tools=schemas)


def _iter_joined_turns(
    db: sqlite3.Connection, turn_filter: TurnFilter
) -> Iterator[tuple[Step, TurnRow, tuple[Any, ...]]]:
    """Yield each selected turn with its `TurnRow` and its `(is_estimate, title, project)` columns."""
    get_prompt_metadata = cache(partial(read_prompt_metadata, db))
    from_clause, parameters = turn_filter.build_turns_clause()
    query = (
        f"SELECT {ROW_COLUMNS}, nano_usd, is_estimate, title, {PROJECT_PATH} "
        f"FROM {from_clause} ORDER BY started_at, id"
    )
    cursor = db.execute(query, parameters)
    while page := cursor.fetchmany(_ROWS_PER_FETCH):
        rows = [TurnRow(*columns[:-4]) for columns in page]
        turns = [build_turn(row) for row in rows]
        call_ids = [call.call_id for turn in turns for call in turn.tool_calls or ()]
        results = {
            call_id: ToolResult(call_id=call_id, failures=failures, size_bytes=size)
            for call_id, failures, size in query_in_batches(
                db, "SELECT * FROM results WHERE call_id IN ({})", call_ids
            )
        }
        for columns, row, turn in zip(page, rows, turns, strict=True):
            yield (
                Step(
                    turn,
                    columns[-4],
                    get_prompt_metadata(row.prompt) if row.prompt else None,
                    results,
                    row.key,
                ),
                row,
                columns[-3:],
            )
