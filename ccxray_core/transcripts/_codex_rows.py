"""Structs for the decoded fields of a Codex rollout, and the row types that are ignored."""

from typing import Any, Final

import msgspec

from ._jsonl import JsonLinesDecoder
from ._parser import ABSENT, Count, TranscriptStruct

# The earliest rollouts have no envelope, so item types also occur as row types.
IGNORED_ROW_TYPES: Final = frozenset(
    {
        *("inter_agent_communication", "inter_agent_communication_metadata", "world_state"),
        *("function_call", "function_call_output", "message", "reasoning"),
    }
)
IGNORED_ITEM_TYPES: Final = frozenset(
    {
        "agent_message",
        "compaction",
        "compaction_trigger",
        "configuration_update",
        "ghost_snapshot",
        "reasoning",
    }
)
IGNORED_EVENT_TYPES: Final = frozenset(
    {
        *("agent_message", "agent_reasoning", "agent_reasoning_raw_content", "context_compacted"),
        *("entered_review_mode", "exited_review_mode", "thread_goal_updated", "thread_rolled_back"),
        *("turn_aborted", "undo_completed", "view_image_tool_call", "guardian_assessment"),
        "raw_response_completed",
    }
)


class TokenUsage(msgspec.Struct, frozen=True, gc=False):
    """Codex's token counts. `input_tokens` includes the cached tokens."""

    input_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    cache_write_input_tokens: Count | None = None
    output_tokens: Count | None = None
    reasoning_output_tokens: Count | None = None


class TokenUsageInfo(TranscriptStruct):
    """The usage in a `token_count` event: the cumulative total and the last response's."""

    total_token_usage: TokenUsage | None = None
    last_token_usage: TokenUsage | None = None
    model_context_window: Count | None = None


class RateLimitWindow(TranscriptStruct):
    """The utilization and reset time of one rate limit window."""

    used_percent: float | None = None
    window_minutes: Count | None = None
    resets_at: float | str | None = None
    resets_in_seconds: float | None = None


class RateLimits(TranscriptStruct):
    """The rate limits in a `token_count` event."""

    limit_id: str | None = None
    limit_name: str | None = None
    primary: RateLimitWindow | None = None
    secondary: RateLimitWindow | None = None
    plan_type: str | None = None


class TextPart(TranscriptStruct):
    """A content part, of which only the text is decoded."""

    text: str | None = None


class CompletedItem(TranscriptStruct):
    """The item in an `item_completed` event."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    exit_code: int | None = None
    content: list[TextPart] | str | None = None


class ThreadSettings(TranscriptStruct):
    """The settings in a `thread_settings_applied` event."""

    model: str | None = None
    service_tier: str | None = None


class GitInfo(TranscriptStruct):
    """The repository state in a rollout's header."""

    branch: str | None = None


class Payload(TranscriptStruct):
    """The payload fields of every row type. One struct decodes much faster than a tagged union."""

    type: str | None = None
    # Items
    name: str | None = None
    namespace: str | None = None
    arguments: msgspec.Raw = ABSENT
    input: msgspec.Raw = ABSENT
    call_id: str | None = None
    output: Any = None
    status: str | None = None
    tools: Any = None
    role: msgspec.Raw = ABSENT
    content: msgspec.Raw = ABSENT
    summary: msgspec.Raw = ABSENT
    # Events
    info: TokenUsageInfo | None = None
    rate_limits: RateLimits | None = None
    item: CompletedItem | None = None
    message: msgspec.Raw = ABSENT
    error: Any = None
    codex_error_info: Any = None
    thread_name: str | None = None
    thread_settings: ThreadSettings | None = None
    model_context_window: Count | None = None
    # Usage records, turn contexts and compactions
    thread_id: str | None = None
    session_id: str | None = None
    response_id: str | None = None
    model: str | None = None
    service_tier: str | None = None
    usage: TokenUsage | None = None
    cwd: str | None = None
    compaction_response_id: str | None = None
    # The session's header
    id: str | None = None
    forked_from_id: str | None = None
    parent_thread_id: str | None = None
    subagent_history_start_ordinal: Count | None = None
    history_base: msgspec.Raw = ABSENT
    cli_version: str | None = None
    source: Any = None
    thread_source: str | None = None
    model_provider: str | None = None
    creator_account_id: msgspec.Raw = ABSENT
    git: GitInfo | None = None
    base_instructions: TextPart | str | None = None


class RolloutRow(TranscriptStruct):
    """One line of a rollout."""

    timestamp: str | float | None = None
    ordinal: int | None = None
    type: str | None = None
    payload: Payload | None = None


ROLLOUT_DECODER: Final = JsonLinesDecoder(RolloutRow)
