"""Convert between turns and `turns` rows, and merge duplicate rows of one turn.

This module does no I/O, so import workers can run it. The `calls` column is a JSON array with one `[call_id,
counts_as, is_lower_bound, skill, arguments]` array for each tool call.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Final, NamedTuple, cast

import attrs
import msgspec

from ...observation import Observation, Title
from ...quota import Quota
from ...redact import redact_text
from ...text import replace_surrogates
from ...turn import Prompt, ToolCall, Turn, Usage
from ._text_index import MAX_TIMESTAMP

# A turn above this limit is stored with unknown usage. No real turn approaches it, and it keeps every sum
# within 64 bits.
_MAX_TOKENS: Final = 10**10
_MAX_ARGUMENT_CHARS: Final = 120
_MAX_TITLE_CHARS: Final = 120
# Arguments are redacted at least this far past the truncation point, so that a secret that spans it matches.
_MIN_REDACTION_MARGIN_CHARS: Final = 120
_NO_USAGE: Final = (None,) * 7
_SOURCE_PRIORITY: Final = {"copy": 0, "import": 1, "live": 2}


class TurnRow(NamedTuple):
    """A row of the `turns` table, without its id and cost. The field names are the column names.

    Fields that are not listed here have the meaning that they have in `Turn` and `Usage`.

    Attributes:
        key: The turn's id: its response id, or else its import key, or else a random value.
        source: `live`, `import`, or `copy` for a turn replayed in another session's transcript.
        stands_in_for: For a provisional row, which is an imported row with no response id, the alias of the
            live turns that supersede it.
        session_id: The session's id, or an empty string if it is unknown.
        prompt: The hash that identifies a row of `prompts`.
        calls: The tool calls as JSON, or None if they are unknown.
    """

    key: str
    source: str
    stands_in_for: str | None
    response_id: str | None
    request_id: str | None
    session_id: str
    started_at: float | None
    agent: str | None
    agent_version: str | None
    account: str | None
    is_subscription: bool | None
    thread_id: str | None
    role: str | None
    purpose: str | None
    launch_id: str | None
    cwd: str | None
    git_branch: str | None
    provider: str | None
    model: str | None
    service_tier: str | None
    region: str | None
    status: str | None
    stop_reason: str | None
    context_window: int | None
    context_window_hint: int | None
    first_token_seconds: float | None
    duration_seconds: float | None
    unknown_events: int
    prompt: str | None
    calls: str | None
    responses: int
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    cache_write_1h_tokens: int | None
    cache_write_12h_tokens: int | None


ROW_COLUMNS: Final = ", ".join(TurnRow._fields)
_USAGE_INDEX: Final = TurnRow._fields.index("responses")
_TOKEN_FIELDS: Final = TurnRow._fields[_USAGE_INDEX + 1 :]
_TURN_FIELDS: Final = [
    name for name in TurnRow._fields if name in attrs.fields_dict(Turn) and name != "prompt"
]
_get_turn_fields: Final = attrgetter(*_TURN_FIELDS)


class WriteBatch(NamedTuple):
    """An `Observation` converted to the form in which it is written.

    Fields that are not listed here have the meaning that they have in `Observation`.

    Attributes:
        rows: One row for each turn.
        results: The `(call_id, failures, size_bytes)` of each tool result.
        titles: The titles, redacted and truncated.
        prompts: The prompts, by the hash in `TurnRow.prompt`.
        live_aliases: An `(alias, key)` pair for each alias of each live turn.
        is_live: Whether the observation was recorded live and not imported.
    """

    rows: list[TurnRow]
    results: list[tuple[str, int | None, int | None]]
    titles: list[Title]
    quotas: Sequence[Quota]
    rate_limited: Sequence[tuple[str, float]]
    prompts: dict[str, Prompt]
    live_aliases: list[tuple[str, str]]
    is_live: bool
    credentials: Sequence[bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples are pickled and unpickled several times faster than named tuples.
        return _unpickle_batch, (list(map(tuple, self.rows)), *self[1:])


def _unpickle_batch(rows: list[tuple[Any, ...]], *other_fields: Any) -> WriteBatch:
    return WriteBatch([tuple.__new__(TurnRow, row) for row in rows], *other_fields)


def build_write_batch(observation: Observation, *, is_live: bool) -> WriteBatch:
    """Convert `observation` to rows, redacting and truncating its titles and tool arguments."""
    turns, credentials = observation.turns, observation.credentials
    # Key by `id()`: many turns share one `Prompt`, and hashing it would traverse all its tools each time.
    prompts = {id(turn.prompt): turn.prompt for turn in turns if turn.prompt}
    hashes = {object_id: compute_short_hash(repr(prompt)) for object_id, prompt in prompts.items()}
    truncate_arguments = _create_argument_truncator(turns, credentials)
    rows = [_build_row(turn, is_live, hashes.get(id(turn.prompt)), truncate_arguments) for turn in turns]
    live_pairs = zip(turns, rows, strict=True) if is_live else ()
    return WriteBatch(
        rows,
        [(result.call_id, result.failures, result.size_bytes) for result in observation.results],
        [_sanitize_title(title, credentials) for title in observation.titles if title.text.strip()],
        observation.quotas,
        observation.rate_limited,
        {hashes[object_id]: prompt for object_id, prompt in prompts.items()},
        [(alias, row.key) for turn, row in live_pairs for alias in _get_aliases(turn)],
        is_live,
        credentials,
    )


def compute_short_hash(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _sanitize_title(title: Title, credentials: Sequence[bytes]) -> Title:
    """Redact `title`, collapse its whitespace and truncate it."""
    normalized_text = " ".join(redact_text(title.text[: _MAX_TITLE_CHARS * 10], credentials).split())
    return Title(
        session_id=title.session_id, text=normalized_text[:_MAX_TITLE_CHARS], is_given=title.is_given
    )


def _get_aliases(turn: Turn) -> list[str]:
    """Return the aliases that identify `turn` without a response id, most reliable first."""
    aliases = [f"request {turn.request_id}"] if turn.request_id else []
    if turn.prompt_id and turn.role != "side":
        aliases.append(f"prompt {turn.prompt_id}")
    elif usage := turn.usage:
        aliases.append(f"usage {turn.session_id} {usage.context_tokens} {usage.output_tokens}")
    return aliases


def _build_row(
    turn: Turn, is_live: bool, prompt_hash: str | None, truncate_arguments: Callable[[str], str]
) -> TurnRow:
    """Convert `turn` to a row. An out-of-range start time or token total is stored as unknown."""
    usage, started_at = turn.usage, turn.started_at
    token_counts: tuple[int | None, ...] = _NO_USAGE
    if usage is not None and usage.total_tokens + (usage.reasoning_tokens or 0) <= _MAX_TOKENS:
        token_counts = (
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            usage.reasoning_tokens,
            usage.cache_write_1h_tokens,
            usage.cache_write_12h_tokens,
        )
    return TurnRow(
        turn.response_id or turn.import_key or f"unnamed {os.urandom(12).hex()}",
        "live" if is_live else "copy" if turn.is_copy else "import",
        None if is_live or turn.response_id else next(iter(_get_aliases(turn)), None),
        turn.response_id,
        turn.request_id,
        turn.session_id or "",
        started_at if started_at is not None and 0 <= started_at < MAX_TIMESTAMP else None,
        turn.agent,
        turn.agent_version,
        turn.account,
        turn.is_subscription,
        turn.thread_id,
        turn.role,
        turn.purpose,
        turn.launch_id,
        turn.cwd and replace_surrogates(turn.cwd) if is_live else turn.cwd,
        turn.git_branch,
        turn.provider,
        turn.model,
        turn.service_tier,
        turn.region,
        turn.status,
        turn.stop_reason,
        turn.context_window,
        turn.context_window_hint,
        turn.first_token_seconds,
        turn.duration_seconds,
        turn.unknown_events,
        prompt_hash,
        None
        if turn.tool_calls is None
        else _encode_calls([_serialize_call(call, truncate_arguments) for call in turn.tool_calls]),
        turn.responses,
        *token_counts,
    )


def _create_argument_truncator(turns: Sequence[Turn], credentials: Sequence[bytes]) -> Callable[[str], str]:
    """Return a function that redacts and truncates the arguments of a tool call in `turns`.

    Redaction comes first, because a truncated secret would no longer match and its prefix would be stored.
    """
    scan_length = _MAX_ARGUMENT_CHARS + max([_MIN_REDACTION_MARGIN_CHARS, *map(len, credentials)])
    calls = (call for turn in turns for call in turn.tool_calls or ())
    # Secrets are rare, and one scan of the joined arguments is much faster than one scan per call.
    all_arguments = "\n".join([call.arguments[:scan_length] for call in calls if call.arguments])
    if redact_text(all_arguments, credentials) == all_arguments:
        return lambda arguments: arguments[:_MAX_ARGUMENT_CHARS]
    return lambda arguments: redact_text(arguments[:scan_length], credentials)[:_MAX_ARGUMENT_CHARS]


def _serialize_call(call: ToolCall, truncate_arguments: Callable[[str], str]) -> list[Any]:
    truncated_arguments = call.arguments and truncate_arguments(call.arguments)
    return [call.call_id, call.counts_as, call.is_lower_bound, call.skill, truncated_arguments]


def _encode_calls(calls: list[list[Any]]) -> str:
    """Encode `calls` as JSON. The standard library handles lone surrogates, which msgspec rejects."""
    try:
        return msgspec.json.encode(calls).decode()
    except UnicodeEncodeError:
        return json.dumps(calls)


def strip_arguments(row: TurnRow) -> TurnRow:
    """Return `row` with the arguments of its tool calls removed."""
    return row._replace(
        calls=row.calls and _encode_calls([[*call[:4], None] for call in json.loads(row.calls)])
    )


def merge_rows(old: TurnRow, new: TurnRow) -> TurnRow:
    """Merge two rows for one turn.

    Fields come from the row with the higher-priority `source` (live, import, copy), and null or empty ones
    from the other row. All token counts come from the row that `_rank_usage` ranks higher.
    """
    primary, secondary = (
        (new, old) if _SOURCE_PRIORITY[new.source] > _SOURCE_PRIORITY[old.source] else (old, new)
    )
    metadata = [
        secondary_value if primary_value is None or primary_value == "" else primary_value
        for primary_value, secondary_value in zip(primary[:_USAGE_INDEX], secondary, strict=False)
    ]
    usage_row = max(primary, secondary, key=_rank_usage)
    row = TurnRow._make((*metadata, *usage_row[_USAGE_INDEX:]))
    start_times = [
        candidate.started_at for candidate in (primary, secondary) if candidate.started_at is not None
    ]
    return row._replace(
        # Use the earliest time, because a transcript timestamps a turn when it ends, and a fork when it is
        # copied.
        started_at=min(start_times) if start_times and primary.source == secondary.source else row.started_at,
        status=usage_row.status or row.status,
        stop_reason=usage_row.stop_reason or row.stop_reason,
        thread_id=primary.thread_id if primary.role else row.thread_id,
        calls=_merge_calls(primary.calls, secondary.calls),
    )


def subtract_live_turns(provisional_rows: Sequence[TurnRow], live_rows: Iterable[TurnRow]) -> list[TurnRow]:
    """Return what remains of `provisional_rows` after subtracting the usage and calls of `live_rows`.

    The result is usually empty. A row remains, with reduced counts, if it aggregates more responses than were
    recorded live.
    """
    remaining_rows = list(provisional_rows)
    for live_row in live_rows:
        if not remaining_rows:
            break
        row = next((row for row in remaining_rows if row.model == live_row.model), remaining_rows[0])
        remaining_rows.remove(row)
        if row.responses > live_row.responses:
            pairs = zip(row[_USAGE_INDEX:], live_row[_USAGE_INDEX:], strict=True)
            counters = [
                total and max(0, total - (live_count or 0))
                for total, live_count in cast(Iterable[tuple[int | None, int | None]], pairs)
            ]
            live_call_ids = {call[0] for call in json.loads(live_row.calls or "[]")}
            calls = row.calls and _encode_calls(
                [call for call in json.loads(row.calls) if call[0] not in live_call_ids]
            )
            remaining_rows.append(TurnRow._make((*row[:_USAGE_INDEX], *counters))._replace(calls=calls))
    return remaining_rows


def _rank_usage(row: TurnRow) -> tuple[int, int, int]:
    """Return a sort key of output tokens, then context tokens, then the number of reported counts."""
    token_counts = row[_USAGE_INDEX + 1 :]
    context_tokens = (row.input_tokens or 0) + (row.cache_read_tokens or 0) + (row.cache_write_tokens or 0)
    return -1 if row.output_tokens is None else row.output_tokens, context_tokens, -token_counts.count(None)


def _merge_calls(primary_json: str | None, secondary_json: str | None) -> str | None:
    """Return the union by call id of two `calls` values, preferring the calls in `primary_json`."""
    if primary_json is None or secondary_json is None or primary_json == secondary_json:
        return primary_json or secondary_json
    primary_calls, secondary_calls = json.loads(primary_json), json.loads(secondary_json)
    primary_ids = {call[0] for call in primary_calls} - {None}
    # Calls without an id cannot be matched, so retain the longer of the two lists.
    calls_without_id = max(
        ([call for call in calls if call[0] is None] for calls in (primary_calls, secondary_calls)), key=len
    )
    calls_with_id = [call for call in primary_calls if call[0] in primary_ids] + [
        call for call in secondary_calls if call[0] is not None and call[0] not in primary_ids
    ]
    return _encode_calls(calls_with_id + calls_without_id)


def build_turn(row: TurnRow) -> Turn:
    """Convert `row` back to a `Turn`, without its prompt."""
    fields = dict(zip(_TURN_FIELDS, _get_turn_fields(row), strict=True))
    token_counts: dict[str, Any] = dict(zip(_TOKEN_FIELDS, row[_USAGE_INDEX + 1 :], strict=True))
    calls = row.calls and tuple(
        ToolCall(
            call_id=call_id,
            name=names[0] if names else "",
            counts_as=tuple(names),
            is_lower_bound=is_lower_bound,
            skill=skill,
            arguments=arguments,
        )
        for call_id, names, is_lower_bound, skill, arguments in json.loads(row.calls)
    )
    fields.update(
        session_id=row.session_id or None,
        is_subscription=None if row.is_subscription is None else bool(row.is_subscription),
        usage=None if row.output_tokens is None else Usage(**token_counts),
        tool_calls=calls,
    )
    return Turn(**fields)
