"""Parsers for Codex's rollout files and its index of thread names.

A response's items precede its usage. Current rollouts report usage in a `token_usage_record` with the
response id. Older rollouts have only `token_count` events, which may repeat and which forks replay. In those,
a turn is a change in the cumulative total, and its import key is its thread id with that total.
"""

from typing import Any, Final

import attrs
import msgspec

from ..quota import Quota
from ..timestamps import parse_timestamp
from ..turn import Prompt, Role, ToolResult, Turn, Usage
from ..wire import as_object, as_text, build_disjoint_usage, parse_request
from ..wire.tools import build_tool_call, parse_tool_result
from ._codex_forks import read_inherited_totals
from ._codex_rows import (
    IGNORED_EVENT_TYPES,
    IGNORED_ITEM_TYPES,
    IGNORED_ROW_TYPES,
    ROLLOUT_DECODER,
    Payload,
    RateLimits,
    RolloutRow,
    TextPart,
    TokenUsage,
)
from ._discovery import TranscriptFile, parse_filename_session_id
from ._jsonl import JsonLinesDecoder
from ._parser import (
    ABSENT,
    MAX_PENDING_CALLS,
    TranscriptParser,
    TranscriptStruct,
    decode_raw_text,
    decode_raw_value,
    deserialize_calls,
    serialize_calls,
)
from ._text_segments import build_call_segment, iter_item_segments, iter_result_segments
lazy from ..agents import CODEX_PURPOSE_BY_THREAD_SOURCE

# A fork writes its replayed events in one burst, and no model responds within a second of that burst.
_REPLAY_GAP_SECONDS: Final = 1
_MAX_RESPONSE_SECONDS: Final = 900
_MAX_ANCESTORS: Final = 50
_TOOL_ITEM_TYPES: Final = ("CommandExecution", "FileChange", "McpToolCall")
_INCOMPLETE_ERROR_PREFIX: Final = "Incomplete response returned, reason: "
_RATE_LIMIT_MARKERS: Final = ("usage_limit_exceeded", "rate_limit_exceeded", "'http_status_code': 429")


class _State(msgspec.Struct, omit_defaults=True):
    """The parser state that is stored in the cursor. Field names are part of the stored format.

    The fields from `thread_id` to `is_subscription` hold the current values for the next `Turn`.

    Attributes:
        has_first_prompt: Whether a title has been derived from the first prompt.
        has_records: Whether a `token_usage_record` was read, after which `token_count` events add no turns.
        total: The latest cumulative usage.
        asked_at: The timestamp of the row that preceded the current request.
        calls: The serialized tool calls whose turn has no usage yet.
        scripts: The call ids of the running `exec` scripts.
        script_failures: The number of failed calls in the running script, or `None` if no call has ended.
        first_own_ordinal: The ordinal of a subagent's first row that is not copied from its parent.
        ancestors: The threads whose usage the next events may replay, parent first. The first event that is
            not a replay clears the list.
        forked_at: The time of the rollout's header, in Unix seconds.
        replayed_at: The time of the latest replayed event, in Unix seconds.
        refers_to_parent: Whether the fork starts from its parent's total but contains none of its rows.
    """

    thread_id: str | None = None
    session_id: str | None = None
    role: Role = "main"
    purpose: str | None = None
    version: str | None = None
    cwd: str | None = None
    git_branch: str | None = None
    model: str | None = None
    service_tier: str | None = None
    context_window: int | None = None
    is_subscription: bool | None = None
    has_first_prompt: bool = False

    has_records: bool = False
    total: TokenUsage | None = None
    asked_at: str | float | None = None
    calls: list[dict[str, Any]] = []
    scripts: list[str] = []
    script_failures: int | None = None

    first_own_ordinal: int = 0
    ancestors: list[str] = []
    forked_at: float | None = None
    replayed_at: float | None = None
    refers_to_parent: bool = False


class CodexParser(TranscriptParser[RolloutRow, _State]):
    """Parses one Codex rollout, excluding the usage that a fork replays from its ancestors."""

    decoder = ROLLOUT_DECODER
    state_type = _State
    prompt_markers = (b'"session_meta"', b'"additional_tools"')

    def __init__(self, transcript_file: TranscriptFile, saved_state: bytes | None = None) -> None:
        super().__init__(transcript_file, saved_state)
        self._pending_calls = deserialize_calls(self.state.calls)
        self._prompt: Prompt | None = None
        self._latest_rate_limits: dict[str | None, tuple[RolloutRow, RateLimits]] = {}
        self._inherited_totals: dict[str, set[TokenUsage]] | None = None
        # This id is used if the header is damaged.
        self._filename_session_id = parse_filename_session_id(transcript_file.path)

    def feed(self, rows: list[RolloutRow]) -> None:
        state = self.state
        for row in rows:
            row_type, payload = row.type, row.payload
            if payload is None:
                if row_type not in IGNORED_ROW_TYPES:
                    self.count_unknown(row_type)
            elif state.first_own_ordinal and row.ordinal and row.ordinal < state.first_own_ordinal:
                self._handle_replayed_row(row, payload)
            elif row_type == "response_item":
                self._handle_item(row, payload)
            elif row_type == "event_msg":
                self._handle_event(row, payload)
            elif row_type == "token_usage_record":
                self._handle_usage_record(row, payload)
            elif row_type == "turn_context":
                state.model, state.cwd = payload.model or state.model, payload.cwd or state.cwd
                state.service_tier = payload.service_tier or state.service_tier
                state.asked_at = row.timestamp
            elif row_type == "session_meta":
                self._handle_header(row, payload)
            elif row_type == "compacted":
                self._mark_compaction(payload.compaction_response_id)
            elif row_type not in IGNORED_ROW_TYPES:
                self.count_unknown(row_type)

    def load_prompt(self, row: RolloutRow) -> None:
        payload, prompt = row.payload or Payload(), self._prompt or Prompt(system="")
        instructions = payload.base_instructions
        if system := instructions.text if isinstance(instructions, TextPart) else instructions:
            self._prompt = attrs.evolve(prompt, system=system)
        elif tools_prompt := parse_request({"tools": payload.tools}).prompt:
            self._prompt = attrs.evolve(prompt, tools=tools_prompt.tools)
        self.prompt_change_count += 1

    def flush(self) -> None:
        """Save the pending calls to `state`, and convert the latest rate limits to quotas."""
        self.state.calls = serialize_calls(self._pending_calls)
        for row, rate_limits in self._latest_rate_limits.values():
            self._add_quotas(row, rate_limits)
        self._latest_rate_limits = {}

    def _handle_header(self, row: RolloutRow, header: Payload) -> None:
        """Initialize `state` from the first `session_meta` row, or add a later one's ancestors."""
        state = self.state
        self.load_prompt(row)
        if state.thread_id:  # Any later header is an ancestor's, replayed by a fork.
            if state.ancestors:
                thread_ids = filter(None, (*state.ancestors, header.id, header.forked_from_id))
                state.ancestors = [
                    thread_id for thread_id in dict.fromkeys(thread_ids) if thread_id != state.thread_id
                ]
                del state.ancestors[_MAX_ANCESTORS:]
            return
        subagent_source = as_object(header.source).get("subagent")
        spawn = as_object(as_object(subagent_source).get("thread_spawn"))
        parent_id = header.parent_thread_id or as_text(spawn.get("parent_thread_id"))
        state.thread_id = header.id or header.session_id or self._filename_session_id
        state.session_id = header.session_id or parent_id or state.thread_id
        if header.thread_source is not None and header.thread_source not in ("user", "subagent"):
            state.role = "side"
            state.purpose = CODEX_PURPOSE_BY_THREAD_SOURCE.get(header.thread_source, header.thread_source)
        elif subagent_source or header.thread_source == "subagent":
            state.role = "subagent"
        state.version, state.cwd = header.cli_version, header.cwd
        state.git_branch = header.git.branch if header.git else None
        if header.model_provider == "openai" and header.creator_account_id not in (ABSENT, None):
            state.is_subscription = True
        state.first_own_ordinal = header.subagent_history_start_ordinal or 0
        state.ancestors = list(filter(None, [header.forked_from_id or parent_id]))
        state.forked_at = state.replayed_at = parse_timestamp(row.timestamp)
        state.refers_to_parent = header.history_base != ABSENT

    def _handle_replayed_row(self, row: RolloutRow, payload: Payload) -> None:
        """Inherit the prompt, model and cumulative usage from a `row` copied from the parent."""
        state = self.state
        if row.type == "session_meta" or payload.type == "additional_tools":
            self.load_prompt(row)
        state.model = payload.model or state.model
        state.total = (payload.info and payload.info.total_token_usage) or state.total

    def _handle_item(self, row: RolloutRow, item: Payload) -> None:
        """Record the tool call, tool result, text or tool list in a `response_item` row."""
        item_type, state = item.type or "", self.state
        if self.include_text and item_type in ("message", "reasoning"):
            raw_fields = {"role": item.role, "content": item.content, "summary": item.summary}
            self.buffer_segments(
                iter_item_segments(
                    {"type": item_type}
                    | {name: decode_raw_value(raw_value) for name, raw_value in raw_fields.items()}
                )
            )
        if item_type in IGNORED_ITEM_TYPES:
            return
        if item_type.endswith("_call"):
            name = item.name or item_type.removesuffix("_call")
            call = build_tool_call(
                item.call_id or item.id,
                name,
                namespace=item.namespace,
                arguments=decode_raw_text(item.input if item.arguments is ABSENT else item.arguments),
                is_custom=item_type == "custom_tool_call",
            )
            if len(self._pending_calls) < MAX_PENDING_CALLS:
                self._pending_calls.append(call)
            if self.include_text:
                self.buffer_segments([build_call_segment(call)])
            if name == "exec" and call.call_id:
                state.scripts, state.script_failures = [*state.scripts[-1:], call.call_id], None
        elif item_type.endswith("_output"):
            output = item.tools if item.output is None else item.output
            fields = {"type": item_type, "call_id": item.call_id, "output": output, "status": item.status}
            if result := parse_tool_result(fields, "codex"):
                self.results.append(self._merge_script_failures(result) if state.scripts else result)
            if self.include_text:
                self.buffer_segments(iter_result_segments(item.call_id, output))
            if not self._pending_calls:
                state.asked_at = row.timestamp
        elif item_type == "additional_tools":
            self.load_prompt(row)
        elif item_type != "message":
            self.count_unknown(f"response_item/{item_type}")

    def _merge_script_failures(self, result: ToolResult) -> ToolResult:
        """Return `result` with the failure count of the calls in its script, and stop tracking the script.

        A script's output has only the printed values, but the rollout records the outcome of each call. Any
        other result is returned unchanged.
        """
        state = self.state
        if result.call_id not in state.scripts:
            return result
        state.scripts.remove(result.call_id)
        failures, state.script_failures = state.script_failures, None
        if failures is None or state.scripts:
            # With two scripts running, the failures cannot be attributed to either.
            return result
        return attrs.evolve(result, failures=max(failures, result.failures or 0))

    def _handle_event(self, row: RolloutRow, event: Payload) -> None:
        """Dispatch an `event_msg` row by `event.type`."""
        event_type, state = event.type or "", self.state
        if event_type == "token_count":
            self._handle_token_count(row, event)
        elif event_type == "item_completed":
            self._handle_item_completed(event)
        elif event_type == "user_message":
            if not state.has_first_prompt:
                self._record_first_prompt(decode_raw_text(event.message))
        elif event_type in ("task_started", "turn_started"):
            state.context_window = event.model_context_window or state.context_window
            # Any pending calls belong to an interrupted response or to a replay, so discard them.
            self._pending_calls, state.scripts, state.asked_at = [], [], row.timestamp
        elif event_type == "thread_settings_applied" and (settings := event.thread_settings):
            state.model, state.service_tier = settings.model or state.model, settings.service_tier
        elif event_type == "thread_name_updated":
            self.record_title(event.thread_id or state.thread_id, event.thread_name, is_explicit=True)
        elif event_type in ("task_complete", "turn_complete", "error"):
            self._handle_error(row, as_object(event.error) or {"codex_error_info": event.codex_error_info})
        elif event_type not in IGNORED_EVENT_TYPES and not event_type.endswith(("_begin", "_end")):
            self.count_unknown(f"event_msg/{event_type}")

    def _handle_error(self, row: RolloutRow, error: dict[str, Any]) -> None:
        """Record a rate limit, or mark the last turn as incomplete, according to `error`."""
        error_info, message = str(error.get("codex_error_info")), as_text(error.get("message")) or ""
        if any(marker in error_info for marker in _RATE_LIMIT_MARKERS) and (
            timestamp := parse_timestamp(row.timestamp)
        ):
            self.rate_limited.append((self.state.session_id or self._filename_session_id, timestamp))
        elif message.startswith(_INCOMPLETE_ERROR_PREFIX) and self.turns:
            reason = message.removeprefix(_INCOMPLETE_ERROR_PREFIX)[:80]
            self.turns[-1] = attrs.evolve(self.turns[-1], status="incomplete", stop_reason=reason)

    def _handle_item_completed(self, event: Payload) -> None:
        """Record the user prompt or the tool outcome in an `item_completed` event."""
        state, item = self.state, event.item
        if item and item.type == "UserMessage" and isinstance(item.content, list):
            for part in item.content:
                self._record_first_prompt(part.text)
        elif item and item.id and item.type in _TOOL_ITEM_TYPES and item.status in ("completed", "failed"):
            failure_count = int(item.status == "failed" or bool(item.exit_code))
            if item.id.startswith("exec-"):
                state.script_failures = (state.script_failures or 0) + failure_count
            elif item.type != "CommandExecution":
                # A command is excluded because the output of the call that observed its exit has the code.
                self.results.append(ToolResult(call_id=item.id, failures=failure_count))

    def _record_first_prompt(self, text: str | None) -> None:
        """Use `text` as the session's title if it is the main thread's first prompt."""
        state = self.state
        if state.role == "main" and not state.has_first_prompt:
            state.has_first_prompt = self.record_title(state.session_id, text, is_explicit=False)

    def _mark_compaction(self, response_id: str | None) -> None:
        """Set the purpose of the turn `response_id` to `compaction`.

        If that is not the last buffered turn, append a turn with only the id and purpose, which the history
        merges into the stored one.
        """
        if response_id:
            # The compaction's usage record precedes this row, possibly in an earlier batch.
            if self.turns and self.turns[-1].response_id == response_id:
                self.turns[-1] = attrs.evolve(self.turns[-1], purpose="compaction")
            elif self.state.has_records:
                self.turns.append(Turn(response_id=response_id, purpose="compaction", is_copy=True))

    def _handle_usage_record(self, row: RolloutRow, record: Payload) -> None:
        """Append the turn in a `token_usage_record` row, or count a damaged line if it has no usage."""
        state, usage = self.state, _convert_usage(record.usage)
        state.has_records = True
        if usage is None:
            self.damaged_lines += 1
            return
        ended_at, requested_at = parse_timestamp(row.timestamp), parse_timestamp(state.asked_at)
        if not (ended_at and requested_at and 0 <= ended_at - requested_at <= _MAX_RESPONSE_SECONDS):
            requested_at = None
        is_copy = bool(record.thread_id and state.thread_id and record.thread_id != state.thread_id)
        state.model = record.model or state.model
        self._add_turn(
            usage,
            response_id=record.response_id or None,
            import_key=None
            if record.response_id
            else f"{record.thread_id}:{_format_token_key(record.usage)}:{ended_at}",
            started_at=requested_at or ended_at,
            duration_seconds=ended_at - requested_at if ended_at and requested_at and not is_copy else None,
            copied_from=(record.session_id or record.thread_id) if is_copy else None,
        )
        state.asked_at = row.timestamp

    def _handle_token_count(self, row: RolloutRow, event: Payload) -> None:
        """Record the rate limits of a `token_count` event and, in an older rollout, its turn.

        A replayed event whose turn is in an ancestor's rollout adds none, and discards the pending calls and
        text segments.
        """
        state, info, rate_limits = self.state, event.info, event.rate_limits
        total, previous_total = info and info.total_token_usage, state.total
        timestamp = parse_timestamp(row.timestamp)
        is_replayed = bool(state.ancestors) and not state.has_records and self._is_replayed(total, timestamp)
        if rate_limits and (rate_limits.primary or rate_limits.secondary) and not is_replayed:
            self._latest_rate_limits[rate_limits.limit_id] = (row, rate_limits)
            state.is_subscription = True if rate_limits.plan_type else state.is_subscription
        if info is None:
            return
        state.context_window = info.model_context_window or state.context_window
        state.total = total or previous_total
        if state.has_records or (total and total == previous_total):
            return
        turn_tokens = info.last_token_usage or _subtract_totals(total, previous_total)
        usage = _convert_usage(turn_tokens)
        if usage is None or not (usage.output_tokens or usage.context_tokens):
            return  # After compaction, the event has only an estimate of the context size.
        parent_id = state.ancestors[0] if is_replayed else None
        if is_replayed and (state.refers_to_parent or self._is_inherited(total)):
            self._pending_calls, self.pending_segments = [], []
            return
        if not is_replayed:
            state.ancestors = []
        thread_id = parent_id or state.thread_id or self._filename_session_id
        import_key = f"{thread_id}:{_format_token_key(total) or timestamp}:{_format_token_key(turn_tokens)}"
        self._add_turn(usage, import_key=import_key, started_at=timestamp, copied_from=parent_id)

    def _is_inherited(self, total: TokenUsage | None) -> bool:
        """Return whether an ancestor reached the cumulative usage `total` before the fork."""
        state = self.state
        if self._inherited_totals is None:
            self._inherited_totals = read_inherited_totals(
                self.transcript_file, state.ancestors, state.forked_at
            )
        return any(total in totals for totals in self._inherited_totals.values())

    def _is_replayed(self, total: TokenUsage | None, timestamp: float | None) -> bool:
        """Return whether a `token_count` event is a replay, and if so update `state.replayed_at`."""
        state = self.state
        is_in_burst = timestamp is not None and timestamp - (state.replayed_at or 0) <= _REPLAY_GAP_SECONDS
        if total and self._is_inherited(total):
            is_replayed = True
        else:  # Fall back on timing only if there is no total, or the parent's rollout is missing.
            is_replayed = is_in_burst and not (total and state.ancestors[0] in (self._inherited_totals or ()))
        if is_replayed:
            state.replayed_at = timestamp
        return is_replayed

    def _add_turn(
        self,
        usage: Usage,
        *,
        response_id: str | None = None,
        import_key: str | None,
        started_at: float | None,
        duration_seconds: float | None = None,
        copied_from: str | None,
    ) -> None:
        """Append a turn, and move the pending calls and text segments to it.

        `copied_from` is the original session of a copy, or `None` for the rollout's own turn.
        """
        state = self.state
        self.turns.append(
            Turn(
                response_id=response_id,
                provider="openai",
                model=state.model,
                service_tier=state.service_tier,
                status="completed",
                usage=usage,
                tool_calls=tuple(self._pending_calls),
                agent="codex",
                agent_version=state.version,
                account=self.transcript_file.account,
                is_subscription=state.is_subscription,
                session_id=copied_from or state.session_id or self._filename_session_id,
                thread_id=None if copied_from or state.role == "main" else state.thread_id,
                role=None if copied_from else state.role,
                purpose=None if copied_from else state.purpose,
                cwd=state.cwd,
                git_branch=state.git_branch,
                prompt=self._prompt,
                context_window=state.context_window,
                started_at=started_at,
                duration_seconds=duration_seconds,
                import_key=import_key and f"codex:{import_key}",
                is_copy=copied_from is not None,
            )
        )
        self._pending_calls = []
        self.assign_pending_segments(self.turns[-1])

    def _add_quotas(self, row: RolloutRow, rate_limits: RateLimits) -> None:
        """Record a quota for each window of `rate_limits`, observed at the time of `row`."""
        observed_at = parse_timestamp(row.timestamp)
        limit_name = (
            ""
            if rate_limits.limit_id in (None, "codex")
            else rate_limits.limit_name or rate_limits.limit_id or ""
        )
        for window in (rate_limits.primary, rate_limits.secondary):
            if observed_at and window and window.used_percent is not None:
                reset_delay_seconds = window.resets_in_seconds
                self.quotas[limit_name, window.window_minutes] = Quota(
                    agent="codex",
                    account=self.transcript_file.account,
                    window_minutes=window.window_minutes,
                    limit=limit_name,
                    used_percent=window.used_percent,
                    resets_at=parse_timestamp(
                        window.resets_at if reset_delay_seconds is None else observed_at + reset_delay_seconds
                    ),
                    observed_at=observed_at,
                    plan=rate_limits.plan_type,
                )


def _convert_usage(tokens: TokenUsage | None) -> Usage | None:
    """Convert `tokens` to a `Usage`, or return `None` if the input or output count is missing."""
    if tokens is None or tokens.input_tokens is None or tokens.output_tokens is None:
        return None
    return build_disjoint_usage(
        total_input_tokens=tokens.input_tokens,
        output_tokens=tokens.output_tokens,
        cache_read_tokens=tokens.cached_input_tokens,
        cache_write_tokens=tokens.cache_write_input_tokens,
        reasoning_tokens=tokens.reasoning_output_tokens,
    )


def _subtract_totals(total: TokenUsage | None, previous_total: TokenUsage | None) -> TokenUsage | None:
    """Return `total` minus `previous_total`, or `total` itself if any count decreased."""
    if total is None or previous_total is None:
        return total
    pairs = list(zip(msgspec.structs.astuple(total), msgspec.structs.astuple(previous_total), strict=True))
    if any(current is not None and current < (previous or 0) for current, previous in pairs):
        return total  # The cumulative count was reset.
    return TokenUsage(
        *(None if current is None else current - (previous or 0) for current, previous in pairs)
    )


def _format_token_key(tokens: TokenUsage | None) -> str:
    """Format `tokens` for an import key. The format is stored, so it must not change."""
    return f"{tokens.input_tokens},{tokens.cached_input_tokens or 0},{tokens.output_tokens}" if tokens else ""


class _ThreadNameRow(TranscriptStruct):
    """One line of `session_index.jsonl`."""

    id: str | None = None
    thread_name: str | None = None


class CodexTitlesParser(TranscriptParser[_ThreadNameRow, TranscriptStruct]):
    """Parses `session_index.jsonl`, in which Codex stores the names of threads."""

    decoder = JsonLinesDecoder(_ThreadNameRow)
    state_type = TranscriptStruct

    def feed(self, rows: list[_ThreadNameRow]) -> None:
        for row in rows:
            self.record_title(row.id, row.thread_name, is_explicit=True)
