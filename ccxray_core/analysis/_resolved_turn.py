"""The inputs of analysis: turns joined with their tool results, prompt metadata and cost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from ..turn import ToolCall, ToolResult, ToolSchema, Turn

BYTES_PER_TOKEN = 4
"""The ratio used for estimates, because providers report tokens only for an entire request."""


@attrs.frozen(kw_only=True)
class PromptMetadata:
    """The identity and size of a request's system prompt and tools, without their text.

    Attributes:
        system_hash: A hash of the system prompt.
        system_bytes: The size of the system prompt.
        tools: The name and size of each tool schema.
    """

    system_hash: str
    system_bytes: int
    tools: tuple[ToolSchema, ...] = ()


@attrs.frozen
class Step:
    """A resolved turn: a turn joined with its cost, prompt metadata and tool results.

    Attributes:
        turn: The turn.
        nano_usd: The cost in billionths of a dollar, or `None` if unpriced.
        prompt: The metadata of the system prompt and tools, or `None` if unknown.
        results: Tool results by call id. It may include those of other turns; `calls` selects this turn's.
        id: The turn's id in the history.
    """

    turn: Turn
    nano_usd: int | None = None
    prompt: PromptMetadata | None = None
    results: Mapping[str, ToolResult] = attrs.field(factory=dict)
    id: str = ""

    def calls(self) -> Iterator[tuple[ToolCall, ToolResult | None]]:
        """Iterate over the turn's tool calls with their results.

        Yields:
            Each call and its result, which is `None` if none is recorded.
        """
        for call in self.turn.tool_calls or ():
            yield call, self.results.get(call.call_id or "")


@attrs.frozen
class TurnTokenCounts:
    """The subset of a `Step` that token attribution requires, which is much faster to load.

    `None` means unknown, unless stated otherwise.

    Attributes:
        id: The turn's id in the history.
        session_id: The root session's id.
        role: `main`, `subagent` or `side`.
        purpose: The purpose of a call that is not a step of the task, such as `title`. Otherwise `None`.
        responses: The number of responses that the turn sums.
        provider: `anthropic`, `openai` or `xai`.
        model: The model's name.
        started_at: The start of the request, in Unix seconds.
        context_tokens: All input tokens, or 0 if the turn reported no usage.
        output_tokens: Output tokens, or `None` if the turn reported no usage.
        cache_read_tokens: Input tokens read from the cache.
        long_cache_write_tokens: Input tokens written to the cache with a 1-hour or 12-hour lifetime.
        prompt: The metadata of the system prompt and tools.
        calls: The id, normalized names, arguments and result size in bytes of each tool call.
    """

    id: str
    session_id: str | None
    role: str | None
    purpose: str | None
    responses: int
    provider: str | None
    model: str | None
    started_at: float | None
    context_tokens: int
    output_tokens: int | None
    cache_read_tokens: int | None
    long_cache_write_tokens: int | None
    prompt: PromptMetadata | None
    calls: Sequence[tuple[str | None, Sequence[str], str | None, int | None]]

    @property
    def prompt_hash(self) -> object:
        """A value that differs whenever the system prompt or the tools differ, for `CacheableTurn`."""
        return self.prompt


def iter_token_counts(turns: Iterable[Step | TurnTokenCounts]) -> Iterator[TurnTokenCounts]:
    """Iterate over `turns`, converting each `Step` to `TurnTokenCounts`."""
    return (turn if isinstance(turn, TurnTokenCounts) else _to_token_counts(turn) for turn in turns)


def _to_token_counts(resolved_turn: Step) -> TurnTokenCounts:
    turn, usage = resolved_turn.turn, resolved_turn.turn.usage
    return TurnTokenCounts(
        *(resolved_turn.id, turn.session_id, turn.role, turn.purpose, turn.responses),
        *(turn.provider, turn.model, turn.started_at),
        context_tokens=usage.context_tokens if usage else 0,
        output_tokens=usage.output_tokens if usage else None,
        cache_read_tokens=usage.cache_read_tokens if usage else None,
        long_cache_write_tokens=usage.cache_write_1h_tokens or usage.cache_write_12h_tokens
        if usage
        else None,
        prompt=resolved_turn.prompt,
        calls=[
            (call.call_id, call.counts_as, call.arguments, result.size_bytes if result else None)
            for call, result in resolved_turn.calls()
        ],
    )
