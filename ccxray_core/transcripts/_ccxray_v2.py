"""Parser for a ccxray 2.x log directory: an index with one line per turn, and separate body files."""

import re
from pathlib import Path
from typing import Any, Final

import msgspec

from ..agents import AGENTS
from ..stop_reasons import classify_stop_reason
from ..timestamps import parse_timestamp
from ..turn import ToolCall, ToolResult, Turn, Usage
from ..wire import as_list, as_object, as_text, build_disjoint_usage, parse_json_object
from ..wire.tools import build_tool_call
from ._jsonl import JsonLinesDecoder, read_optional_text
from ._parser import MAX_PENDING_CALLS, Count, TranscriptParser, TranscriptStruct

_TURN_ID_PATTERN: Final = re.compile(r"([\d-]{10}T\d\d)-(\d\d)-(\d\d)-(\d{3})")
_LONG_CONTEXT_TOKENS: Final = 1_000_000
_PLACEHOLDER_SESSION_IDS: Final = ("direct-api", "codex-raw", "grok-raw")


class _CacheWrites(TranscriptStruct):
    """The cache writes of a turn, by lifetime."""

    ephemeral_1h_input_tokens: Count | None = None


class _Usage(TranscriptStruct):
    """A turn's usage. `is_disjoint` is true if ccxray removed the cached tokens from `input_tokens`."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _CacheWrites | None = None
    service_tier: str | None = None
    is_disjoint: bool | None = msgspec.field(name="_ccxrayUsageNormalized", default=None)


class _ToolResult(TranscriptStruct, rename="camel"):
    """The outcome of one tool call."""

    call_id: str | None = None
    tool_fail: bool | None = None


class _ResponseMetadata(TranscriptStruct):
    """The part of a response's metadata that holds its id."""

    id: str | None = None


class _Row(TranscriptStruct, rename="camel"):
    """One line of `index.ndjson`."""

    id: str | None = None
    received_at: float | None = None
    elapsed: str | float | None = None
    session_id: str | None = None
    parent_session_id: str | None = None
    cwd: str | None = None
    provider: str | None = None
    agent: str | None = None
    usage: _Usage | None = None
    response_id: str | None = None
    response_metadata: _ResponseMetadata | None = None
    turn_tool_calls: dict[str, Count] | None = None
    turn_tool_call_ids: dict[str, str] | None = None
    turn_tool_results: list[_ToolResult] | None = None
    has_long_context_beta: bool | None = msgspec.field(name="beta1m", default=None)
    model: str | None = None
    status: int | None = None
    stop_reason: str | None = None
    is_subagent: bool | None = None
    conv_id: str | None = None
    imported: bool | None = None


class CcxrayParser(TranscriptParser[_Row, TranscriptStruct]):
    """Parses the `index.ndjson` of ccxray 2.x."""

    decoder = JsonLinesDecoder(_Row)
    state_type = TranscriptStruct

    def feed(self, rows: list[_Row]) -> None:
        for row in rows:
            session_id = row.parent_session_id or row.session_id
            session_id = None if session_id in _PLACEHOLDER_SESSION_IDS else session_id
            started_at = parse_timestamp(row.received_at) or _parse_id_timestamp(row)
            if row.status == 429 and session_id and started_at:
                self.rate_limited.append((session_id, started_at))
            self.results += (
                ToolResult(call_id=result.call_id, failures=int(result.tool_fail))
                for result in row.turn_tool_results or ()
                if result.call_id and result.tool_fail is not None
            )
            if row.usage and (row.status or 200) < 400:
                self._add_turn(row, row.usage, session_id, started_at)

    def _add_turn(self, row: _Row, usage: _Usage, session_id: str | None, started_at: float | None) -> None:
        """Append the turn in `row`, unless it could be counted twice or its usage is overstated."""
        agent = _infer_agent(row)
        response_id = row.response_id or (row.response_metadata and row.response_metadata.id)
        has_agent_transcript = session_id in self.transcript_file.transcribed_session_ids
        # Only Claude's transcripts always have response ids. Without one, the two copies of a turn cannot be
        # merged and would count twice.
        if has_agent_transcript and agent != "claude":
            return
        if row.imported and agent == "codex":
            # ccxray counted the reasoning tokens of imported Codex turns twice in the output.
            return
        response_id = response_id or self._read_response_id(row.id)
        if has_agent_transcript and not response_id:
            return
        if not response_id and not row.id:
            self.damaged_lines += 1
            return
        stop_reason = row.stop_reason or None
        self.turns.append(
            Turn(
                response_id=response_id,
                provider=AGENTS[agent].provider,
                model=row.model,
                service_tier=usage.service_tier,
                # A ccxray log may have the status `incomplete` in place of a stop reason.
                status="incomplete" if stop_reason == "incomplete" else classify_stop_reason(stop_reason),
                stop_reason=stop_reason,
                usage=_convert_usage(
                    usage, is_disjoint=bool(agent == "claude" or usage.is_disjoint or row.imported)
                ),
                tool_calls=_build_tool_calls(row),
                agent=agent,
                session_id=session_id,
                thread_id=row.conv_id if row.is_subagent else None,
                role=None if row.is_subagent is None else "subagent" if row.is_subagent else "main",
                cwd=row.cwd,
                context_window_hint=_LONG_CONTEXT_TOKENS if row.has_long_context_beta else None,
                started_at=started_at,
                duration_seconds=_parse_duration(row.elapsed),
                import_key=None if response_id else f"ccxray:{row.id}",
                is_copy=bool(row.imported),
            )
        )

    def _read_response_id(self, turn_id: str | None) -> str | None:
        """Read the response id from the response file of `turn_id`, or return `None`.

        Older index lines, and those of WebSocket turns, omit the id. The response file may have been pruned.
        """
        if not turn_id or not turn_id.replace("-", "").isalnum():
            return None
        body = read_optional_text(Path(self.transcript_file.path).with_name(f"{turn_id}_res.json"))
        logged_response = parse_json_object(f'{{"body":{body}}}').get("body")
        for event in map(as_object, reversed(as_list(logged_response))):
            fields: dict[str, Any] = as_object(event.get("data")) or event
            if response_id := as_text(as_object(fields.get("response", fields.get("message"))).get("id")):
                return response_id
        return as_text(as_object(logged_response).get("id"))


def _infer_agent(row: _Row) -> str:
    """Infer the agent from the fields of `row`, defaulting to `claude`.

    The agent determines whether the input count includes the cached tokens.
    """
    model = row.model or ""
    if row.agent == "grok" or model.startswith("grok"):
        return "grok"
    is_openai = row.provider == "openai" or (row.provider != "anthropic" and row.agent == "codex")
    return "codex" if is_openai or (not row.provider and model.startswith("gpt")) else "claude"


def _parse_id_timestamp(row: _Row) -> float | None:
    """Parse the time in `row.id`, which is Taipei time for every live turn and UTC for an imported one."""
    match = _TURN_ID_PATTERN.match(row.id or "")
    return (
        parse_timestamp(match.expand(r"\1:\2:\3.\4") + ("Z" if row.imported else "+08:00")) if match else None
    )


def _convert_usage(usage: _Usage, *, is_disjoint: bool) -> Usage | None:
    """Convert `usage`, whose input count includes the cached tokens unless `is_disjoint` is true."""
    cache_read_tokens, cache_write_tokens = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    if not is_disjoint:
        return build_disjoint_usage(
            total_input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
        )
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
        cache_write_1h_tokens=usage.cache_creation and usage.cache_creation.ephemeral_1h_input_tokens,
    )


def _build_tool_calls(row: _Row) -> tuple[ToolCall, ...] | None:
    """Build the calls of `row` from its call ids or its per-tool counts. Return `None` if it has neither."""
    if row.turn_tool_call_ids:
        return tuple(build_tool_call(call_id, name) for call_id, name in row.turn_tool_call_ids.items())
    if row.turn_tool_calls is None:
        return None
    call_counts = row.turn_tool_calls.items()
    return tuple(
        build_tool_call(None, name)
        for name, count in call_counts
        for _ in range(min(count, MAX_PENDING_CALLS))
    )


def _parse_duration(elapsed: str | float | None) -> float | None:
    """Return `elapsed` as a finite, non-negative number of seconds, or `None`."""
    try:
        duration_seconds = float(elapsed or "")
    except ValueError:
        return None
    return duration_seconds if 0 <= duration_seconds < float("inf") else None
