"""Parser for Claude Code's transcripts.

A response has one row for each content block, each with the cumulative usage, and tool results may be
interleaved with those rows. Requests outside the conversation, such as compaction, are in a `.jsonl.record`
file of the same format.
"""

import os
from typing import Any, Final

import msgspec

from ..stop_reasons import classify_stop_reason
from ..text import replace_surrogates
from ..timestamps import parse_timestamp
from ..turn import Prompt, Role, ToolCall, ToolResult, Turn, Usage
from ..wire import parse_message_usage, parse_request
from ..wire.tools import build_tool_call, measure_text_bytes
from ._discovery import TranscriptFile
from ._jsonl import JsonLinesDecoder
from ._parser import ABSENT, Count, TranscriptParser, TranscriptStruct, decode_raw_text
from ._text_segments import build_call_segment, iter_item_segments

_IGNORED_ROW_TYPES: Final = frozenset(
    {
        *("agent-color", "agent-name", "agent-setting", "api-request-blob", "atis-latch"),
        *("attribution-snapshot", "bridge-session", "call-started", "content-replacement", "cost-state"),
        *("file-history-delta", "file-history-snapshot", "fork-context-ref", "last-prompt", "mode"),
        *("permission-mode", "pr-link", "progress"),
        *("started", "result", "summary", "tag", "tools-used", "worktree-state"),
    }
)
_PURPOSE_BY_CALL_SOURCE: Final = {"compact": "compaction", "generate_session_title": "title"}
_IS_SUBSCRIPTION_BY_CREDENTIAL: Final[dict[str | None, bool]] = {"key": False, "login": True}
_LONG_CONTEXT_TOKENS: Final = 1_000_000
_MAX_TRACKED_REQUESTS: Final = 16


class _CacheWrites(TranscriptStruct):
    """The cache writes of a response, by lifetime."""

    ephemeral_1h_input_tokens: Count | None = None


class _OutputDetails(TranscriptStruct):
    """The breakdown of a response's output tokens."""

    thinking_tokens: Count | None = None


class _Usage(TranscriptStruct):
    """A Messages API usage object, or one entry of its `iterations`."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _CacheWrites | None = None
    output_tokens_details: _OutputDetails | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: list[_Usage] | None = None
    type: str | None = None


class _ContentBlock(TranscriptStruct):
    """One content block of a message."""

    type: str | None = None
    id: str | None = None
    name: str | None = None
    server_name: str | None = None
    input: msgspec.Raw = ABSENT
    text: msgspec.Raw = ABSENT
    thinking: msgspec.Raw = ABSENT
    tool_use_id: str | None = None
    is_error: Any = None
    content: Any = None


class _Message(TranscriptStruct):
    """The user or assistant message in a row."""

    id: str | None = None
    model: str | None = None
    content: list[_ContentBlock] | str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _RequestParams(TranscriptStruct):
    """The model and beta features of a request."""

    model: str | None = None
    betas: list[str] | None = None


class _ModelCallResponse(TranscriptStruct):
    """The response in a `model_call` attachment."""

    request_id: str | None = msgspec.field(name="requestId", default=None)
    stop_reason: str | None = None
    usage: _Usage | None = None


class _ModelIdentity(TranscriptStruct, rename="camel"):
    """The selected model in a `model` attachment."""

    model_id: str | None = None


class _Attachment(TranscriptStruct):
    """A `model` or `model_call` attachment. `sent` is the request, and `came` is the response."""

    type: str | None = None
    source: str | None = None
    sent: _RequestParams | None = None
    came: _ModelCallResponse | None = None
    identity: _ModelIdentity | None = None


class _Error(TranscriptStruct):
    """The API error in a `system` row."""

    status: int | None = None


class _Row(TranscriptStruct, rename="camel"):
    """One transcript line, with the fields of every row type."""

    parent_uuid: str | None = None
    is_sidechain: bool | None = None
    cwd: str | None = None
    session_id: str | None = None
    version: str | None = None
    git_branch: str | None = None
    type: str | None = None
    message: _Message | None = None
    uuid: str | None = None
    timestamp: str | float | None = None
    request_id: str | None = None
    request_ref: str | None = None
    agent_id: str | None = None
    forked_from: msgspec.Raw = ABSENT
    is_meta: bool | None = None
    is_compact_summary: bool | None = None
    is_api_error_message: bool | None = None
    api_error_status: int | None = None
    error: _Error | str | None = None
    attachment: _Attachment | None = None
    id: str | None = None
    params: _RequestParams | None = None
    shape: msgspec.Raw = ABSENT
    credential: str | None = None
    custom_title: str | None = None
    ai_title: str | None = None


class _Request(TranscriptStruct, array_like=True):
    """A recorded request. `asks_for_a_million` is true if it enabled the 1M-token context beta."""

    sent_at: float | None
    model: str | None
    asks_for_a_million: bool


class _State(msgspec.Struct, omit_defaults=True):
    """The parser state that is stored in the cursor. Field names are part of the stored format.

    Attributes:
        requests: The most recent requests, by the id with which their responses refer to them.
        first_queued_at: The time of the first queued prompt. Earlier responses were copied by a fork.
        million_model: The model that is selected with the `[1m]` suffix, if any.
        is_subscription: Whether the credential is a subscription login, or `None` if unknown.
        has_first_prompt: Whether a title has been derived from the first prompt.
        has_custom_title: Whether the user has set a title, which generated titles do not replace.
    """

    requests: dict[str, _Request] = {}
    first_queued_at: float | None = None
    million_model: str | None = None
    is_subscription: bool | None = None
    has_first_prompt: bool = False
    has_custom_title: bool = False


class ClaudeParser(TranscriptParser[_Row, _State]):
    """Parses one Claude Code transcript, merging the rows of each response into one turn."""

    decoder = JsonLinesDecoder(_Row)
    state_type = _State
    prompt_markers = (b'"api-request-shape"',)

    def __init__(self, transcript_file: TranscriptFile, saved_state: bytes | None = None) -> None:
        super().__init__(transcript_file, saved_state)
        self._prompt: Prompt | None = None
        # The current response: its first row, its row with the most output tokens, and its tool calls.
        self._first_row: _Row | None = None
        self._max_output_row: _Row | None = None
        self._calls: dict[str | int, ToolCall] = {}
        path_parts = replace_surrogates(transcript_file.path).split(os.sep)
        is_subagent_file = "subagents" in path_parts[-5:-1]
        self._parent_session_id = (
            path_parts[-path_parts[::-1].index("subagents") - 2] if is_subagent_file else None
        )
        self._file_stem = path_parts[-1].partition(".")[0]

    def feed(self, rows: list[_Row]) -> None:
        for row in rows:
            row_type, message = row.type, row.message
            if row_type == "assistant" and message:
                self._handle_assistant_row(row, message)
            elif row_type == "user" and message:
                self._handle_user_row(row, message)
            elif row_type not in _IGNORED_ROW_TYPES:
                self._handle_metadata_row(row)

    def load_prompt(self, row: _Row) -> None:
        self._prompt = parse_request(bytes(row.shape)).prompt

    def _handle_assistant_row(self, row: _Row, message: _Message) -> None:
        """Merge `row` into the current response, or start a new response if `message.id` differs.

        An API error or synthetic message adds no turn, and is recorded only if it is a rate limit.
        """
        if row.is_api_error_message or message.model == "<synthetic>":
            if row.api_error_status == 429 or row.error == "rate_limit":
                self._record_rate_limit(row)
            return
        previous_message = self._max_output_row.message if self._max_output_row else None
        if previous_message is None or message.id is None or message.id != previous_message.id:
            self.flush()
            self._first_row = self._max_output_row = row
        elif _get_output_tokens(message) >= _get_output_tokens(previous_message):
            self._max_output_row = row
        if isinstance(message.content, list):
            for block in message.content:
                if block.name and block.type and block.type.endswith("tool_use"):
                    self._calls[block.id or len(self._calls)] = call = build_tool_call(
                        block.id,
                        block.name,
                        namespace=block.server_name and f"mcp__{block.server_name}",
                        arguments=decode_raw_text(block.input),
                    )
                    if self.include_text:
                        self.buffer_segments([build_call_segment(call)])
                elif self.include_text:
                    self.buffer_segments(iter_item_segments(_to_block_dict(block)))

    def flush(self) -> None:
        """End the current response, if any, and append it to `turns` with the pending text."""
        first_row, max_output_row = self._first_row, self._max_output_row
        if first_row and max_output_row and (message := max_output_row.message):
            request = self.state.requests.get(first_row.request_ref) if first_row.request_ref else None
            self._add_turn(first_row, max_output_row, message, request, tuple(self._calls.values()))
            self._first_row = self._max_output_row = None
            if self.turns:
                self.assign_pending_segments(self.turns[-1])
            self._calls = {}

    def _add_turn(
        self,
        first_row: _Row,
        max_output_row: _Row,
        message: _Message,
        request: _Request | None,
        calls: tuple[ToolCall, ...] | None,
        purpose: str | None = None,
    ) -> None:
        """Append a turn from `first_row` and `message`, or count a damaged line if neither has an id."""
        state, usage, written_at = self.state, message.usage, parse_timestamp(first_row.timestamp)
        fallback_id = None if message.id else first_row.request_id or first_row.uuid
        if not message.id and not fallback_id:
            self.damaged_lines += 1
            return
        role: Role = "main"
        thread_id = None
        if purpose:
            role = "side"
        elif first_row.is_sidechain or self._parent_session_id:
            role, thread_id = "subagent", first_row.agent_id or self._file_stem.removeprefix("agent-")
            if thread_id.startswith("acompact-"):
                role, purpose, thread_id = "side", "compaction", None
        sent_at = request and request.sent_at
        ended_at = sent_at and parse_timestamp(max_output_row.timestamp)
        stop_reason = message.stop_reason
        has_long_context = (request and request.asks_for_a_million) or (
            state.million_model and (message.model or "").startswith(state.million_model)
        )
        self.turns.append(
            Turn(
                response_id=message.id or None,
                request_id=first_row.request_id,
                provider="anthropic",
                model=message.model,
                service_tier=usage and ("fast" if usage.speed == "fast" else usage.service_tier),
                region=(usage and usage.inference_geo) or None,
                status=classify_stop_reason(stop_reason),
                stop_reason=stop_reason,
                usage=usage and _convert_usage(usage),
                tool_calls=calls,
                agent="claude",
                agent_version=first_row.version,
                account=self.transcript_file.account,
                is_subscription=state.is_subscription,
                session_id=first_row.session_id or self._parent_session_id or self._file_stem,
                thread_id=thread_id,
                role=role,
                purpose=purpose,
                cwd=first_row.cwd,
                git_branch=first_row.git_branch or None,
                prompt=self._prompt if request else None,
                context_window_hint=_LONG_CONTEXT_TOKENS if has_long_context else None,
                started_at=sent_at or written_at,
                duration_seconds=max(0, ended_at - sent_at) if sent_at and ended_at else None,
                import_key=fallback_id and f"claude:{fallback_id}",
                # A fork copies response rows under its own session id, but not their request rows.
                is_copy=request is None
                and (
                    first_row.request_ref is not None
                    or first_row.forked_from is not ABSENT
                    or (written_at or 0) < (state.first_queued_at or 0)
                ),
            )
        )

    def _handle_user_row(self, row: _Row, message: _Message) -> None:
        """Record the tool results in `message`, and derive a title from the first prompt."""
        content = message.content
        if self.include_text:
            self._buffer_user_text(row, content)
        if isinstance(content, list):
            for block in content:
                if block.tool_use_id:
                    is_error = block.is_error
                    self.results.append(
                        ToolResult(
                            call_id=block.tool_use_id,
                            failures=1 if is_error is True else 0 if is_error in (None, False) else None,
                            size_bytes=measure_text_bytes(block.content),
                        )
                    )
        state = self.state
        if content and not state.has_first_prompt:
            if row.is_sidechain or row.is_meta or row.is_compact_summary:
                return
            texts = (
                [content] if isinstance(content, str) else (decode_raw_text(block.text) for block in content)
            )
            state.has_first_prompt = any(
                self.record_title(row.session_id, text, is_explicit=False) for text in texts
            )

    def _buffer_user_text(self, row: _Row, content: list[_ContentBlock] | str | None) -> None:
        """Buffer the prompts and tool results in `content`. A prompt ends the current response."""
        parts = [{"text": content}] if isinstance(content, str) else map(_to_block_dict, content or ())
        for text_segment in (
            text_segment for part in parts for text_segment in iter_item_segments(part, "user")
        ):
            if text_segment.kind == "result":
                # Attach the result to the current response without flushing, as more of its rows may follow.
                self.buffer_segments([text_segment])
            elif not (row.is_meta or row.is_compact_summary):
                self.flush()
                self.buffer_segments([text_segment])

    def _handle_metadata_row(self, row: _Row) -> None:
        """End the current response, then update the state from a `row` that has no message."""
        self.flush()  # Flush first, because `row` may change the state that applies to the current response.
        state = self.state
        match row.type:
            case "api-request":
                self._record_request(row.id, row, row.params or _RequestParams())
            case "api-request-shape":
                self.load_prompt(row)
                self.prompt_change_count += 1
            case "api-request-route":
                state.is_subscription = _IS_SUBSCRIPTION_BY_CREDENTIAL.get(row.credential)
            case "queue-operation":
                state.first_queued_at = state.first_queued_at or parse_timestamp(row.timestamp)
            case "custom-title":
                state.has_custom_title = self.record_title(row.session_id, row.custom_title, is_explicit=True)
            case "ai-title":
                if not state.has_custom_title:
                    self.record_title(row.session_id, row.ai_title, is_explicit=True)
            case "system":
                if isinstance(row.error, _Error) and row.error.status == 429:
                    self._record_rate_limit(row)
            case "attachment":
                self._handle_attachment(row, row.attachment or _Attachment())
            case "assistant" | "user":
                self.damaged_lines += 1
            case _:
                self.count_unknown(row.type)

    def _handle_attachment(self, row: _Row, attachment: _Attachment) -> None:
        """Record a change of model, or the request or response of a side call."""
        if attachment.type == "model" and attachment.identity:
            model, suffix, _ = (attachment.identity.model_id or "").lower().partition("[1m]")
            self.state.million_model = model if suffix else None
        elif attachment.type == "model_call":
            call_source = attachment.source or "other"
            if attachment.sent:
                # No id links a model call to its response, and other rows may intervene, so `call_source` is
                # the key.
                self._record_request(call_source, row, attachment.sent)
            if (response := attachment.came) and response.usage:
                request = self.state.requests.get(call_source) or _Request(None, None, False)
                row.request_id = response.request_id
                message = _Message(
                    model=request.model, stop_reason=response.stop_reason, usage=response.usage
                )
                self._add_turn(
                    row, row, message, request, None, _PURPOSE_BY_CALL_SOURCE.get(call_source, call_source)
                )

    def _record_request(self, key: str | None, row: _Row, params: _RequestParams) -> None:
        """Store the request in `row` under `key`, evicting the oldest beyond `_MAX_TRACKED_REQUESTS`."""
        requests = self.state.requests
        has_long_context_beta = any(beta.startswith("context-1m") for beta in params.betas or ())
        requests[key or ""] = _Request(parse_timestamp(row.timestamp), params.model, has_long_context_beta)
        if len(requests) > _MAX_TRACKED_REQUESTS:
            del requests[next(iter(requests))]

    def _record_rate_limit(self, row: _Row) -> None:
        if row.session_id and (timestamp := parse_timestamp(row.timestamp)):
            self.rate_limited.append((row.session_id, timestamp))


def _to_block_dict(block: _ContentBlock) -> dict[str, Any]:
    """Convert `block` to the dict form that `iter_item_segments` accepts."""
    texts = {"text": decode_raw_text(block.text), "thinking": decode_raw_text(block.thinking)}
    return {"type": block.type, "tool_use_id": block.tool_use_id, "content": block.content, **texts}


def _get_output_tokens(message: _Message) -> int:
    """Return the output tokens of `message`, or -1 if it reports none."""
    tokens = message.usage and message.usage.output_tokens
    return -1 if tokens is None else tokens


def _convert_usage(usage: _Usage) -> Usage | None:
    """Convert `usage` as `parse_message_usage` does, but several times faster for plain messages."""
    if usage.iterations and any(iteration.type != "message" for iteration in usage.iterations):
        return parse_message_usage(msgspec.to_builtins(usage))
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_input_tokens,
        cache_write_tokens=usage.cache_creation_input_tokens,
        cache_write_1h_tokens=usage.cache_creation and usage.cache_creation.ephemeral_1h_input_tokens,
        reasoning_tokens=usage.output_tokens_details and usage.output_tokens_details.thinking_tokens,
    )
