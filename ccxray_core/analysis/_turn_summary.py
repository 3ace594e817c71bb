"""Compact turn summaries for lists and session summaries. They are cheap to import and to construct."""

from typing import Final

from ..frozen_value import FrozenValue
from ._totals import Cost

MAIN_ROLES: Final = ("main", None)


class ToolCallSummary(FrozenValue):
    """A tool call with its outcome.

    Attributes:
        call_id: The call's id, or `None` if it has none.
        names: The normalized tool names that reports count. A script has one for each call in it.
        skill: The Claude skill that the call invokes, or `None`.
        arguments: A prefix of the arguments, or `None` if no text was stored.
        failures: The number of failures in the result (0 is success), or `None` if unknown.
        size_bytes: The size of the result, or `None` if unknown.
    """

    call_id: str | None
    names: tuple[str, ...]
    skill: str | None = None
    arguments: str | None = None
    failures: int | None = None
    size_bytes: int | None = None


class Brief(FrozenValue):
    """A turn summary: the metadata, usage, cost and tool calls of one turn.

    `None` means unknown, unless stated otherwise.

    Attributes:
        id: The turn's id in the history.
        session_id: The root session's id, or an empty string if unknown.
        source: `live` or `import`.
        started_at: The start of the request, in Unix seconds.
        duration_seconds: The time until the response ended.
        first_token_seconds: The time until the first output arrived.
        role: `main`, `subagent` or `side`.
        purpose: The purpose of a call that is not a step of the task, such as `title`. Otherwise `None`.
        thread_id: The subagent's thread, or `None` for the main conversation.
        provider: `anthropic`, `openai` or `xai`.
        model: The model's name.
        status: `completed`, `incomplete` or `failed`.
        stop_reason: The provider's stop reason or error code.
        prompt_hash: A hash of the system prompt and tool schemas.
        responses: The number of responses that the turn sums. It exceeds 1 only for Grok transcripts.
        input_tokens: Uncached input tokens.
        output_tokens: Output tokens, including reasoning.
        cache_read_tokens: Input tokens read from the cache.
        cache_write_tokens: Input tokens written to the cache.
        long_cache_write_tokens: The part of `cache_write_tokens` with a 1-hour or 12-hour lifetime.
        reasoning_tokens: The part of `output_tokens` used for reasoning.
        context_tokens: All input tokens. It is also `None` if `responses` exceeds 1.
        cost: The cost at API prices.
        calls: The tool calls.
        context_percent: `context_tokens` as a percentage of the context window.
        label: A prefix of the prompt, or else of the reply. `None` until the turn's text is indexed.
        is_starred: Whether the turn is starred.
        is_edited: Whether the user edited the intercepted request.
        broke_cache: Whether the turn missed the prompt cache, for any cause. It is false if that is unknown.
    """

    id: str
    session_id: str
    source: str
    started_at: float | None
    duration_seconds: float | None
    first_token_seconds: float | None
    role: str | None
    purpose: str | None
    thread_id: str | None
    provider: str | None
    model: str | None
    status: str | None
    stop_reason: str | None
    prompt_hash: str | None
    responses: int
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    long_cache_write_tokens: int | None
    reasoning_tokens: int | None
    context_tokens: int | None
    cost: Cost
    calls: tuple[ToolCallSummary, ...]
    context_percent: float | None = None
    label: str | None = None
    is_starred: bool = False
    is_edited: bool = False
    broke_cache: bool = False

    @property
    def cache_hit_rate(self) -> float | None:
        """The fraction of input that was read from the cache, or `None` if unknown."""
        if self.cache_read_tokens is None or not self.context_tokens:
            return None
        return self.cache_read_tokens / self.context_tokens

    @property
    def has_failed_call(self) -> bool:
        """Whether any tool call failed."""
        return any(call.failures for call in self.calls)

    @property
    def has_error(self) -> bool:
        """Whether the response or any tool call failed."""
        return self.status == "failed" or self.has_failed_call

    @property
    def is_subagent(self) -> bool:
        """Whether a subagent made the request."""
        return self.role == "subagent"

    @property
    def has_mcp_call(self) -> bool:
        """Whether the turn calls a tool of an MCP server."""
        return any(parse_mcp_server(name) for call in self.calls for name in call.names)

    @property
    def has_skill_call(self) -> bool:
        """Whether the turn invokes a Claude skill."""
        return any(call.skill for call in self.calls)


def parse_mcp_server(tool_name: str) -> str | None:
    """Return the server in `mcp__server__tool` or Grok's `server__tool`, or `None` for other names."""
    server, separator, _ = tool_name.removeprefix("mcp__").partition("__")
    return server if separator else None
