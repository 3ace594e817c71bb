"""Read the details of one turn, and a session's thread timelines and system prompts."""

import sqlite3
from collections.abc import Iterator, Sequence
from compression import zstd
from typing import Final

import attrs

from ...analysis import (
    Brief,
    ContextUse,
    Cost,
    Lane,
    RequestDiff,
    RequestSnapshot,
    Totals,
    build_thread_timelines,
    diff_requests,
)
from ...observation import Bodies
from ...transcripts import extract_request_segments, extract_response_segments
from ...turn import ToolSchema
from ...wire import parse_json_object
from .._settings import Settings
from .._storage import _bodies
from .._storage._pricing import TurnPricer
from .._storage._rollups import TOTALS_OF_TURNS
from .._storage._turn_rows import ROW_COLUMNS, TurnRow
from ._context_windows import read_context_windows
from ._listings import add_labels, get_conversation_key, read_session_turns
from ._tool_results import find_tool_results
from ._turn_iterators import read_prompt_metadata
from ._turn_summaries import read_turn_summaries

_SYSTEM_PROMPT_QUERY: Final = "SELECT system FROM prompts WHERE system_hash = ? AND system NOT NULL"
_TEXT_NOT_STORED_MESSAGE: Final = (
    "This turn's text is not stored: it was recorded as counters only, or was pruned."
)
_IMPORTED_MESSAGE: Final = (
    "This turn was imported from a transcript, which has no {}. Run the agent through ccxray for that."
)


@attrs.frozen
class TimelineEntry:
    """One item of a turn's timeline.

    Attributes:
        kind: `prompt`, `thinking`, `text` (a reply) or `tool_call`.
        text: The item's text. For a tool call, its arguments.
        name: The tool's name, or None if the item is not a tool call.
        call_id: The tool call's id, or None if there is none.
        result: The tool call's result, or None if none is stored.
        failures: The number of failed calls: 0 for success, or None if it is unknown.
        is_clipped: Whether `text` or `result` was truncated when it was stored.
    """

    kind: str
    text: str
    name: str | None = None
    call_id: str | None = None
    result: str | None = None
    failures: int | None = None
    is_clipped: bool = False


@attrs.frozen
class TurnDetail:
    """Everything that is stored about one turn, except its raw bodies.

    Attributes:
        brief: The turn's summary.
        context: The turn's context size and context window.
        costs: The cost of `input`, `cache_read`, `cache_write` and `output` tokens, or None if the turn is
            unpriced.
        timeline: The turn's prompts, reasoning, replies and tool calls, in order.
        system_hash: The hash of the system prompt, or None if the prompt is unknown.
        tools: The tool definitions in the request. It is also empty if they are unknown.
        change: The differences from the conversation's previous request, or None if none is stored.
        is_edited: Whether the user edited the request before it was sent.
        missing: The reason that each view is empty or partial. The possible keys are `timeline`, `results`,
            `timing`, `system`, `change` and `raw`.
    """

    brief: Brief
    context: ContextUse
    costs: dict[str, Cost] | None
    timeline: list[TimelineEntry]
    system_hash: str | None
    tools: tuple[ToolSchema, ...]
    change: RequestDiff | None
    is_edited: bool
    missing: dict[str, str]


@attrs.frozen
class PromptVersion:
    """One system prompt, as used by one role in a session.

    Attributes:
        system_hash: The hash to pass to `History.system_prompt` or `History.prompt_diff`.
        role: `main`, `subagent` or `side`.
        first_turn_id: The id of the first turn that used the prompt.
        first_at: The start of that turn, in Unix seconds, or None if it is unknown.
        turns: The number of turns that used the prompt.
        size_bytes: The size of the prompt in UTF-8.
        has_text: Whether the prompt's text is stored.
    """

    system_hash: str
    role: str
    first_turn_id: str
    first_at: float | None
    turns: int
    size_bytes: int
    has_text: bool


def read_turn_detail(db: sqlite3.Connection, settings: Settings, key: str) -> TurnDetail | None:
    """Return the details of the turn `key`, or None if there is no such turn."""
    columns = db.execute(f"SELECT {ROW_COLUMNS} FROM turns WHERE key = ?", (key,)).fetchone()
    if columns is None:
        return None
    row = TurnRow(*columns)
    turns = read_session_turns(db, row.session_id)
    turn_index = next(index for index, turn in enumerate(turns) if turn.id == key)
    (turn_summary,) = add_labels(db, [turns[turn_index]])
    conversation_key = get_conversation_key(turn_summary)
    earlier_turns = [
        turn
        for turn in turns[:turn_index]
        if conversation_key is not None and get_conversation_key(turn) == conversation_key
    ]
    previous = next((turn for turn in reversed(earlier_turns) if turn.output_tokens is not None), None)
    bodies = _bodies.load_bodies(db, key)
    snapshot = _build_request_snapshot(db, turn_summary, bodies)
    timeline = (
        _build_timeline_from_bodies(db, snapshot, bodies, turns[turn_index + 1 :])
        if bodies
        else _read_indexed_timeline(db, key)
    )
    missing = dict(_explain_missing_views(db, snapshot, bodies, timeline, has_previous=previous is not None))
    failures = {call.call_id: call.failures for call in turn_summary.calls}
    timeline = timeline or [
        TimelineEntry("tool_call", call.arguments or "", ", ".join(call.names), call.call_id, is_clipped=True)
        for call in turn_summary.calls
    ]
    previous_snapshot = previous and _build_request_snapshot(
        db, previous, _bodies.load_bodies(db, previous.id)
    )
    window = read_context_windows(db, row.session_id)[row.model, row.role or "main"]
    return TurnDetail(
        brief=turn_summary,
        context=ContextUse(turn_summary.context_tokens, window),
        costs=TurnPricer(db, settings).compute_cost_breakdown(row),
        timeline=[attrs.evolve(entry, failures=failures.get(entry.call_id or "")) for entry in timeline],
        system_hash=snapshot.prompt.system_hash if snapshot.prompt else None,
        tools=snapshot.prompt.tools if snapshot.prompt else (),
        change=diff_requests(previous_snapshot, snapshot) if previous_snapshot else None,
        is_edited=turn_summary.is_edited,
        missing=missing,
    )


def _build_request_snapshot(db: sqlite3.Connection, turn: Brief, bodies: Bodies | None) -> RequestSnapshot:
    prompt = read_prompt_metadata(db, turn.prompt_hash) if turn.prompt_hash else None
    return RequestSnapshot(turn, prompt, parse_json_object(bodies.request) if bodies else None)


def _build_timeline_from_bodies(
    db: sqlite3.Connection, snapshot: RequestSnapshot, bodies: Bodies, later_turns: Sequence[Brief]
) -> list[TimelineEntry]:
    """Build a live turn's timeline from its `bodies`, with tool results from `later_turns`."""
    response_segments = extract_response_segments(bodies.response)
    results = find_tool_results(db, snapshot.turn_summary, response_segments, later_turns)
    return [
        TimelineEntry(
            segment.kind, segment.text, segment.name, segment.call_id, results.get(segment.call_id or "")
        )
        for segment in extract_request_segments(snapshot.body or {}) + response_segments
        if segment.kind != "result"
    ]


def _read_indexed_timeline(db: sqlite3.Connection, key: str) -> list[TimelineEntry]:
    """Read the timeline of the turn `key` from its stored segments. It is empty if there are none."""
    query = "SELECT kind, text, name, call_id, result, is_clipped FROM passages WHERE key = ? ORDER BY id"
    return [
        TimelineEntry(kind, text, name, call_id, result, is_clipped=bool(is_clipped))
        for kind, text, name, call_id, result, is_clipped in db.execute(query, (key,))
    ]


def _explain_missing_views(
    db: sqlite3.Connection,
    snapshot: RequestSnapshot,
    bodies: Bodies | None,
    timeline: list[TimelineEntry],
    *,
    has_previous: bool,
) -> Iterator[tuple[str, str]]:
    """Yield the `(view, reason)` items of `TurnDetail.missing`."""
    turn, is_live = snapshot.turn_summary, snapshot.turn_summary.source == "live"
    if bodies is None:
        yield (
            "raw",
            _TEXT_NOT_STORED_MESSAGE if is_live else _IMPORTED_MESSAGE.format("requests or responses"),
        )
    if not timeline:
        query = "SELECT is_private OR ? IN (SELECT key FROM textless) FROM sessions WHERE session_id = ?"
        (is_private,) = db.execute(query, (turn.id, turn.session_id)).fetchone()
        if bodies is not None:
            yield "timeline", "Neither the request nor the response contains new text."
        elif is_live or is_private:
            yield "timeline", _TEXT_NOT_STORED_MESSAGE
        else:
            yield (
                "timeline",
                "The text is not indexed yet, the transcript has none, or your settings exclude it.",
            )
    elif any(entry.kind == "tool_call" and entry.result is None for entry in timeline):
        yield "results", "A tool result has not arrived yet, or is in no stored request or transcript."
    elif any(entry.is_clipped for entry in timeline):
        yield "results", "Long text from a transcript is truncated."
    if turn.first_token_seconds is None:
        yield (
            "timing",
            "No token was streamed." if is_live else _IMPORTED_MESSAGE.format("time to first token"),
        )
    if snapshot.prompt is None:
        yield (
            "system",
            "The request had no system prompt." if is_live else _IMPORTED_MESSAGE.format("system prompt"),
        )
    elif not _has_prompt_text(db, snapshot.prompt.system_hash):
        yield "system", _TEXT_NOT_STORED_MESSAGE
    if not has_previous:
        yield "change", "No earlier request of this conversation is stored."


def read_thread_timelines(db: sqlite3.Connection, session_id: str) -> list[Lane]:
    """Return the timelines of the session's main conversation, subagents and side calls."""
    query = (
        f"SELECT IFNULL(role, 'main'), IIF(role = 'subagent', thread_id, NULL), {TOTALS_OF_TURNS} "
        "FROM turns WHERE session_id = ? GROUP BY 1, 2"
    )
    totals = {(role, thread_id): Totals(*sums) for role, thread_id, *sums in db.execute(query, (session_id,))}
    return build_thread_timelines(
        add_labels(db, read_turn_summaries(db, "session_id = ? ORDER BY started_at, id", (session_id,))),
        totals,
    )


def list_prompt_versions(db: sqlite3.Connection, session_id: str) -> list[PromptVersion]:
    """Return one entry for each system prompt and role in the session, in order of first use."""
    query = """
        SELECT system_hash, IFNULL(role, 'main'), key, MIN(started_at), SUM(responses), system_bytes
        FROM turns JOIN prompts ON hash = prompt WHERE session_id = ? GROUP BY 1, 2 ORDER BY 4
    """
    return [
        PromptVersion(
            system_hash, role, key, first_at, turn_count, size_bytes, _has_prompt_text(db, system_hash)
        )
        for system_hash, role, key, first_at, turn_count, size_bytes in db.execute(query, (session_id,))
    ]


def _has_prompt_text(db: sqlite3.Connection, system_hash: str) -> bool:
    return db.execute(_SYSTEM_PROMPT_QUERY, (system_hash,)).fetchone() is not None


def load_system_prompt(db: sqlite3.Connection, system_hash: str) -> str | None:
    """Return the text of the system prompt `system_hash`, or None if it is not stored."""
    row = db.execute(_SYSTEM_PROMPT_QUERY, (system_hash,)).fetchone()
    return zstd.decompress(row[0]).decode(errors="replace") if row else None
