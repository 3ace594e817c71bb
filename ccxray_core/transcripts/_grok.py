"""Parser for Grok's session directories.

`updates.jsonl` has one usage row for each user prompt, with no response ids. A subagent has a separate
session. If it finishes during its parent's prompt, the parent's row includes its usage, which this parser
subtracts.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import msgspec

from ..text import replace_surrogates
from ..timestamps import parse_timestamp
from ..turn import Prompt, ToolResult, Turn
from ..wire import as_count, as_object, as_text, build_disjoint_usage, parse_json_object, parse_request
from ..wire.tools import build_tool_call, measure_text_bytes, parse_tool_result
from ._discovery import GROK_SUMMARY_FILENAME, GROK_UPDATES_FILENAME, TranscriptFile
from ._jsonl import READ_ERRORS, JsonLinesDecoder, iter_line_blocks, open_jsonl, read_optional_text
from ._parser import (
    ABSENT,
    MAX_PENDING_CALLS,
    Count,
    TranscriptParser,
    TranscriptStruct,
    decode_raw_text,
    deserialize_calls,
    serialize_calls,
)
from ._text_segments import (
    SegmentKind,
    TextSegment,
    build_call_segment,
    iter_prompt_segments,
    iter_result_segments,
)

_IGNORED_UPDATE_TYPES: Final = frozenset(
    {
        *("agent_message_chunk", "agent_thought_chunk", "available_commands_update", "background_tasks"),
        *("config_option_update", "current_mode_update", "plan", "session_info_update"),
    }
)
_STATUS_BY_STOP_REASON: Final[dict[str, Any]] = {
    "end_turn": "completed",
    "max_tokens": "incomplete",
    "error": "failed",
}
_SEGMENT_KIND_BY_UPDATE_TYPE: Final[dict[str | None, SegmentKind]] = {
    "user_message_chunk": "prompt",
    "agent_thought_chunk": "thinking",
    "agent_message_chunk": "text",
}
_MAX_SEGMENT_CHARACTERS: Final = 50_000
_MAX_SUBAGENTS: Final = 500
_MAX_SUBAGENT_DEPTH: Final = 10


class _TokenCounts(TranscriptStruct, rename="camel"):
    """Grok's token and request counts. `input_tokens` includes the cached tokens."""

    input_tokens: Count | None = None
    cached_read_tokens: Count | None = None
    cache_creation_tokens: Count | None = None
    output_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    model_calls: Count | None = None


class _Usage(_TokenCounts, rename="camel"):
    """The usage of one user prompt.

    Attributes:
        model_usage: The counts for each model.
        num_turns: The number of model calls that the session made itself, excluding its subagents'.
    """

    model_usage: dict[str, _TokenCounts] | None = None
    num_turns: Count | None = None


class _ToolOutput(TranscriptStruct):
    """The raw output of a tool call."""

    output_for_prompt: str | None = None
    exit_code: int | None = None


class _Update(TranscriptStruct):
    """A session update, with the fields of every update type."""

    kind: str | None = msgspec.field(name="sessionUpdate", default=None)
    call_id: str | None = msgspec.field(name="toolCallId", default=None)
    raw_input: msgspec.Raw = msgspec.field(name="rawInput", default=ABSENT)
    raw_output: _ToolOutput | str | None = msgspec.field(name="rawOutput", default=None)
    meta: dict[str, Any] | None = msgspec.field(name="_meta", default=None)
    title: str | None = None
    status: str | None = None
    content: Any = None
    prompt_id: str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    elapsed_ms: Count | None = None
    child_session_id: str | None = None
    parent_prompt_id: str | None = None


class _EventMetadata(TranscriptStruct, rename="camel"):
    """The id and timestamp of an event."""

    event_id: str | None = None
    agent_timestamp_ms: float | None = None


class _Params(TranscriptStruct):
    """The parameters of a session update notification."""

    update: _Update | None = None
    meta: _EventMetadata | None = msgspec.field(name="_meta", default=None)


class _Row(TranscriptStruct):
    """One line of `updates.jsonl`."""

    timestamp: float | str | None = None
    params: _Params | None = None

    @property
    def unix_time(self) -> float | None:
        """The time of the row in Unix seconds, or `None` if unknown."""
        meta = self.params and self.params.meta
        return parse_timestamp((meta and meta.agent_timestamp_ms) or self.timestamp)

    @property
    def original_session_id(self) -> str | None:
        """The session that first wrote the row, from the event id, the only id that a fork preserves."""
        meta = self.params and self.params.meta
        return (meta.event_id or "").rpartition("-")[0] or None if meta else None


class _Subagent(TranscriptStruct, array_like=True):
    """A spawned subagent, with the id of the parent's prompt that spawned it."""

    spawned_at: float
    prompt_id: str | None
    has_finished: bool = False


class _State(msgspec.Struct, omit_defaults=True):
    """The parser state that is stored in the cursor. Field names are part of the stored format.

    Attributes:
        model: The session's current model.
        has_first_prompt: Whether a title has been derived from the first prompt.
        calls: The serialized tool calls whose turn has no usage yet.
        subagents: The subagents, by session id, whose usage a later row may include.
    """

    model: str | None = None
    has_first_prompt: bool = False
    calls: list[dict[str, Any]] = []
    subagents: dict[str, _Subagent] = {}


class GrokParser(TranscriptParser[_Row, _State]):
    """Parses one Grok session into one turn for each user prompt and model."""

    decoder = JsonLinesDecoder(_Row)
    state_type = _State

    def __init__(self, transcript_file: TranscriptFile, saved_state: bytes | None = None) -> None:
        super().__init__(transcript_file, saved_state)
        self._pending_calls = deserialize_calls(self.state.calls)
        self._session_directory = Path(transcript_file.path).parent
        self._directory_session_id = replace_surrogates(self._session_directory.name)
        summary = _read_summary(self._session_directory)
        self._is_subagent = _is_subagent_summary(summary)
        self._root_session_id = (
            self._find_root_session_id() if self._is_subagent else self._directory_session_id
        )
        self._summary = summary
        signals = parse_json_object(read_optional_text(self._session_directory / "signals.json"))
        self._context_window = as_count(signals.get("contextWindowTokens")) or None
        self._prompt: Prompt | None = None
        if not self._is_subagent:
            self.record_title(
                self._root_session_id, as_text(summary.get("generated_title")), is_explicit=True
            )

    def feed(self, rows: list[_Row]) -> None:
        state = self.state
        for row in rows:
            update = (row.params and row.params.update) or _Update()
            if self.include_text and update.kind in _SEGMENT_KIND_BY_UPDATE_TYPE:
                self._buffer_text_chunk(
                    _SEGMENT_KIND_BY_UPDATE_TYPE[update.kind],
                    as_text(as_object(update.content).get("text")) or "",
                )
            match update.kind:
                case "tool_call":
                    self._handle_tool_call(update)
                case "tool_call_update":
                    self._handle_tool_result(update)
                case "user_message_chunk":
                    state.model = as_text(as_object(update.meta).get("modelId")) or state.model
                    if not state.has_first_prompt and not self._is_subagent:
                        text = as_text(as_object(update.content).get("text"))
                        state.has_first_prompt = self.record_title(
                            self._root_session_id, text, is_explicit=False
                        )
                case "subagent_spawned":
                    if update.child_session_id and len(state.subagents) < _MAX_SUBAGENTS:
                        state.subagents[update.child_session_id] = _Subagent(
                            row.unix_time or 0, update.parent_prompt_id
                        )
                case "subagent_finished":
                    if subagent := state.subagents.get(update.child_session_id or ""):
                        subagent.has_finished = True
                case "turn_completed":
                    self._handle_turn_completed(row, update)
                case update_type if update_type not in _IGNORED_UPDATE_TYPES:
                    self.count_unknown(update_type)

    def flush(self) -> None:
        """Save the pending calls to `state`."""
        self.state.calls = serialize_calls(self._pending_calls)

    def _buffer_text_chunk(self, kind: SegmentKind, text: str) -> None:
        """Buffer `text`, appending it to the last segment if that is model output of the same `kind`."""
        last_segment = self.pending_segments[-1] if self.pending_segments else None
        if kind == "prompt":
            self.buffer_segments(iter_prompt_segments(text))
        elif last_segment is None or last_segment.kind != kind:
            self.buffer_segments([TextSegment(kind, text)] if text else [])
        elif len(last_segment.text) < _MAX_SEGMENT_CHARACTERS:
            self.pending_segments[-1] = TextSegment(kind, last_segment.text + text)

    def _handle_tool_call(self, update: _Update) -> None:
        """Add the call in `update` to the pending calls, unless it has no name or they are at the limit."""
        name = as_text(as_object(as_object(update.meta).get("x.ai/tool")).get("name")) or update.title
        if name and len(self._pending_calls) < MAX_PENDING_CALLS:
            self._pending_calls.append(
                build_tool_call(update.call_id, name, arguments=decode_raw_text(update.raw_input))
            )
            if self.include_text:
                self.buffer_segments([build_call_segment(self._pending_calls[-1])])

    def _handle_tool_result(self, update: _Update) -> None:
        """Record the result in `update` if its tool call has finished."""
        if not update.call_id or update.status not in ("completed", "failed"):
            return
        output = update.raw_output if isinstance(update.raw_output, _ToolOutput) else _ToolOutput()
        display_content = update.content if isinstance(update.content, list) else []
        display_parts = [
            part for item in display_content if (part := as_object(as_object(item).get("content")))
        ]
        item = {"type": "function_call_output", "call_id": update.call_id, "output": output.output_for_prompt}
        parsed_result = parse_tool_result(item, "grok")
        if self.include_text and (result_content := output.output_for_prompt or display_parts):
            self.buffer_segments(iter_result_segments(update.call_id, result_content))
        has_failed = (
            update.status == "failed" or output.exit_code or (parsed_result and parsed_result.failures)
        )
        self.results.append(
            ToolResult(
                call_id=update.call_id,
                failures=int(bool(has_failed)),
                size_bytes=measure_text_bytes(output.output_for_prompt or display_parts or None),
            )
        )

    def _handle_turn_completed(self, row: _Row, update: _Update) -> None:
        """Append a turn for each model with usage in `update`, after subtracting the subagents' usage.

        The first turn receives the pending tool calls, which are discarded if no turn is appended. A model
        with no input or output count is counted as a damaged line.
        """
        calls, self._pending_calls = tuple(self._pending_calls), []
        if update.usage is None:
            return
        usage_by_model = self._get_usage_by_model(update.usage)
        self._subtract_subagent_usage(usage_by_model, row, update)
        ended_at, original_session_id = row.unix_time, row.original_session_id
        is_copy = original_session_id not in (None, self._directory_session_id)
        duration_seconds = None if update.elapsed_ms is None else update.elapsed_ms / 1000
        # Sort the session's model first, so that its turn receives the tool calls.
        for model, tokens in sorted(usage_by_model.items(), key=lambda pair: pair[0] != self.state.model):
            total_input_tokens, output_tokens = tokens.input_tokens, tokens.output_tokens
            if total_input_tokens is None or output_tokens is None:
                self.damaged_lines += 1
            elif total_input_tokens or output_tokens:
                self.turns.append(
                    Turn(
                        provider="xai",
                        model=model or None,
                        status=_STATUS_BY_STOP_REASON.get(update.stop_reason or ""),
                        stop_reason=update.stop_reason,
                        usage=build_disjoint_usage(
                            total_input_tokens=total_input_tokens,
                            output_tokens=output_tokens,
                            cache_read_tokens=tokens.cached_read_tokens,
                            cache_write_tokens=tokens.cache_creation_tokens,
                            reasoning_tokens=tokens.reasoning_tokens,
                        ),
                        tool_calls=calls,
                        agent="grok",
                        account=self.transcript_file.account,
                        session_id=original_session_id
                        if is_copy and not self._is_subagent
                        else self._root_session_id,
                        thread_id=(original_session_id or self._directory_session_id)
                        if self._is_subagent
                        else None,
                        prompt_id=update.prompt_id,
                        role="subagent" if self._is_subagent else "main",
                        cwd=as_text(as_object(self._summary.get("info")).get("cwd")),
                        git_branch=as_text(self._summary.get("head_branch")),
                        prompt=self._read_system_prompt_and_tools(),
                        context_window=self._context_window,
                        started_at=ended_at and ended_at - (duration_seconds or 0),
                        duration_seconds=duration_seconds,
                        import_key=f"grok:{update.prompt_id or original_session_id}:{ended_at}:{model}",
                        is_copy=is_copy,
                        responses=tokens.model_calls or 1,
                    )
                )
                calls = ()
                self.assign_pending_segments(self.turns[-1])

    def _get_usage_by_model(self, usage: _Usage) -> dict[str, _TokenCounts]:
        """Return the counts of each model, or else all of `usage` under the session's current model."""
        return usage.model_usage or {self.state.model or "": usage}

    def _subtract_subagent_usage(
        self, usage_by_model: dict[str, _TokenCounts], row: _Row, update: _Update
    ) -> None:
        """Subtract from `usage_by_model`, in place, the usage of the subagents that `update` includes.

        A subagent is included if its model calls fit within those that the parent did not make itself. If
        that number is unknown, it is included if the same prompt spawned it. Every subagent that has finished
        or has reported usage is removed from `state.subagents`, whether or not it is included.
        """
        usage, subagents = update.usage or _Usage(), self.state.subagents
        subagent_call_count = None if usage.num_turns is None else (usage.model_calls or 0) - usage.num_turns
        for subagent_id, subagent in sorted(
            subagents.items(), key=lambda pair: pair[1].prompt_id != update.prompt_id
        ):
            subagent_usages = self._read_subagent_usage(subagent_id, subagent.spawned_at, row.unix_time or 0)
            call_count = sum(subagent_usage.model_calls or 1 for subagent_usage in subagent_usages)
            if (
                subagent.prompt_id == update.prompt_id
                if subagent_call_count is None
                else call_count <= subagent_call_count
            ):
                subagent_call_count = subagent_call_count and subagent_call_count - call_count
                for subagent_usage in subagent_usages:
                    for model, tokens in self._get_usage_by_model(subagent_usage).items():
                        _subtract_tokens(usage_by_model.get(model), tokens)
            if subagent_usages or subagent.has_finished:
                del subagents[subagent_id]

    def _read_subagent_usage(self, subagent_id: str, start_time: float, end_time: float) -> list[_Usage]:
        """Return the usage that `subagent_id` reported in the time range, or `[]` if it is unreadable."""
        session_directory = self._find_session_directory(subagent_id)
        if session_directory is None:
            return []
        with suppress(*READ_ERRORS), open_jsonl(str(session_directory / GROK_UPDATES_FILENAME)) as file:
            return [
                update.usage
                for block, _ in iter_line_blocks(file)
                for row in self.decoder.decode(block or b"")[0]
                if (update := row.params and row.params.update)
                and update.kind == "turn_completed"
                and update.usage
                and start_time <= (row.unix_time or 0) <= end_time
            ]
        return []

    def _find_session_directory(self, session_id: str) -> Path | None:
        """Return the directory of `session_id`, or `None` if there is none.

        Every project is searched, because a subagent in a worktree is stored under a different project than
        its parent.
        """
        if Path(session_id).name != session_id or "\0" in session_id:
            return None
        return next(
            (
                project_directory / session_id
                for project_directory in self._list_project_directories()
                if os.path.isdir(project_directory / session_id)
            ),
            None,
        )

    def _list_project_directories(self) -> list[Path]:
        """List the entries of Grok's `sessions` directory, with this session's project first."""
        project_directory = self._session_directory.parent
        return sorted(project_directory.parent.iterdir(), key=lambda other: other != project_directory)

    def _find_root_session_id(self) -> str:
        """Follow the parent links in the `meta.json` files from this subagent to its root session.

        If a link is missing, the result is the last session reached, which may be this one.
        """
        session_id = self._directory_session_id
        for _ in range(_MAX_SUBAGENT_DEPTH):
            metadata_candidates = (
                parse_json_object(
                    read_optional_text(Path(session_entry.path, "subagents", session_id, "meta.json"))
                )
                for project_directory in self._list_project_directories()
                if os.access(project_directory, os.R_OK | os.X_OK) and project_directory.is_dir()
                for session_entry in list(os.scandir(project_directory))
            )
            parent_id = as_text(next(filter(None, metadata_candidates), {}).get("parent_session_id"))
            session_directory = self._find_session_directory(parent_id) if parent_id else None
            session_id = parent_id or session_id
            if not session_directory or not _is_subagent_summary(_read_summary(session_directory)):
                break
        return session_id

    def _read_system_prompt_and_tools(self) -> Prompt | None:
        """Return the session's system prompt and tools, reading their files on first use."""
        if self._prompt is None:
            system = read_optional_text(self._session_directory / "system_prompt.txt")
            definitions_json = read_optional_text(self._session_directory / "tool_definitions.json")
            definitions = parse_json_object(f'{{"tools":{definitions_json}}}').get("tools")
            tools = (
                [as_object(tool).get("function", tool) for tool in definitions]
                if isinstance(definitions, list)
                else []
            )
            self._prompt = parse_request({"instructions": system or None, "tools": tools}).prompt
        return self._prompt


def _read_summary(session_directory: Path) -> dict[str, Any]:
    """Return the session's `summary.json`, or an empty dict if it is missing or invalid."""
    return parse_json_object(read_optional_text(session_directory / GROK_SUMMARY_FILENAME))


def _is_subagent_summary(summary: dict[str, Any]) -> bool:
    """Return whether the `session_kind` in `summary` is `subagent` or a variant with that prefix."""
    return (as_text(summary.get("session_kind")) or "").startswith("subagent")


def _subtract_tokens(total: _TokenCounts | None, subtrahend: _TokenCounts) -> None:
    """Subtract each count of `subtrahend` from `total`, if there is one, in place and down to zero."""
    if total is not None:
        for field in _TokenCounts.__struct_fields__:
            if (count := getattr(total, field)) is not None:
                setattr(total, field, max(0, count - (getattr(subtrahend, field) or 0)))
