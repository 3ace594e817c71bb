"""The values that describe one model response. An unknown value is always None, never zero."""

from typing import Final, Literal

import attrs

__all__ = ["Prompt", "Role", "ToolResult", "ToolSchema"]

MAX_TOKEN_COUNT: Final = 10**15
"""The largest plausible token count. The bound keeps a sum of counts within a 64-bit integer."""

Role = Literal["main", "subagent", "side"]
"""The origin of a turn: the main conversation, a subagent, or a side call such as a title request."""


# An import creates millions of `Usage`, `ToolCall`, `ToolResult` and `Turn` instances, and a frozen class
# without slots is instantiated in half the time.
@attrs.frozen(kw_only=True, slots=False)
class Usage:
    """The token counts of a response, as the provider reported them.

    Input, cache read and cache write tokens are disjoint. An optional count is None if it was not reported.

    Attributes:
        input_tokens: Input tokens that were not reported as a cache read or a cache write.
        output_tokens: Output tokens, including reasoning tokens.
        cache_read_tokens: Input tokens read from the prompt cache.
        cache_write_tokens: Input tokens written to the prompt cache.
        reasoning_tokens: The part of `output_tokens` used for reasoning.
        cache_write_1h_tokens: The part of `cache_write_tokens` that Anthropic caches for one hour. The
            remainder is cached for five minutes.
        cache_write_12h_tokens: The part of `cache_write_tokens` that OpenAI caches for twelve hours. The
            remainder is cached for thirty minutes.

    Raises:
        ValueError: A count is not a non-negative integer.
    """

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    cache_write_12h_tokens: int | None = None

    def __attrs_post_init__(self) -> None:
        for name, count in vars(self).items():
            if count is None and name not in ("input_tokens", "output_tokens"):
                continue
            if type(count) is not int or count < 0:
                raise ValueError(f"{name} must be a non-negative integer, got {count!r}")

    @property
    def context_tokens(self) -> int:
        """All input tokens, cached or not. Unreported cache tokens are part of `input_tokens`."""
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)

    @property
    def total_tokens(self) -> int:
        """The sum of `context_tokens` and `output_tokens`."""
        return self.context_tokens + self.output_tokens


@attrs.frozen(kw_only=True, slots=False)
class ToolCall:
    """A tool call that the model asked the client to execute.

    Attributes:
        call_id: The id that pairs the call with its result, or None if it has none.
        name: The tool's name, as sent on the wire.
        namespace: The tool's namespace, or None if it has none.
        arguments: The arguments as text, usually JSON, or None if they are not available.
        counts_as: The normalized tool names that reports use, which are the same for every agent. A script
            has one name for each call that it contains. The default is `(name,)`.
        is_lower_bound: Whether `counts_as` may undercount. A script in which no call was recognized may have
            made any number of calls.
        skill: The name of the skill that the call invokes, or None if it invokes none.
    """

    call_id: str | None
    name: str
    namespace: str | None = None
    arguments: str | None = None
    counts_as: tuple[str, ...] = attrs.Factory(lambda call: (call.name,), takes_self=True)
    is_lower_bound: bool = False
    skill: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class ToolResult:
    """The outcome of a tool call. It arrives after the turn that made the call.

    Attributes:
        call_id: The `ToolCall.call_id` of the call.
        failures: The number of failed calls: 0 for success, or None if it is unknown. A script can contain
            several failed calls.
        size_bytes: The size of the result that was sent to the model, excluding images, or None if it is
            unknown.
    """

    call_id: str
    failures: int | None
    size_bytes: int | None = None


@attrs.frozen(kw_only=True)
class ToolSchema:
    """The name and size of one tool definition in a request.

    The `repr` is hashed into stored prompt keys, so the class name and field names are a storage format.

    Attributes:
        name: The tool's name.
        server: The MCP server that provides the tool, or None for any other tool.
        size_bytes: The size of the definition.
        is_deferred: Whether the definition stays out of the context until the model requests it.
    """

    name: str
    server: str | None = None
    size_bytes: int
    is_deferred: bool = False


@attrs.frozen(kw_only=True)
class Prompt:
    """The parts of a request other than its conversation.

    The `repr` is hashed into stored prompt keys, so the class name and field names are a storage format.

    Attributes:
        system: The system prompt.
        tools: The tool definitions.
    """

    system: str
    tools: tuple[ToolSchema, ...] = ()


@attrs.frozen(kw_only=True, slots=False)
class Turn:
    """One provider response, with the metadata of its request.

    An optional field is None if it was not observed, unless its description gives None another meaning.

    Attributes:
        response_id: The provider's id for the response.
        request_id: The provider's id for the request, from the response headers.
        provider: The provider that served the request.
        model: The model's name.
        service_tier: The service tier as the provider named it, or `fast` for Anthropic's fast speed.
        region: The inference region that the provider reported, which can affect the price.
        status: How the response ended, or None if it was interrupted before its terminal event.
        stop_reason: The provider's reason for ending the response.
        usage: The token counts.
        tool_calls: The tool calls in the response. It is empty if there were none.
        unknown_events: The number of stream events of an unrecognized type.
        agent: The agent that sent the request, such as `claude`.
        agent_version: The agent's version.
        account: `default`, or the alias of another agent home, such as `work` for `~/.claude-work`.
        is_subscription: Whether the request used a subscription and not an API key.
        session_id: The session's id. A subagent's turn has the id of its root session.
        thread_id: The id of a subagent's own conversation, or None for the main conversation.
        prompt_id: Grok's id for all the requests that answer one user prompt.
        role: `main` for the main conversation, `subagent`, or `side` for an auxiliary request.
        purpose: The purpose of a request that is not a step of the task, such as `title` or `compaction`. It
            is None for an ordinary request.
        launch_id: The id of the launch that recorded the turn.
        cwd: The agent's working directory.
        git_branch: The Git branch of the working directory.
        prompt: The request's system prompt and tool definitions.
        context_window: The context window in tokens, as declared on the wire or in the transcript.
        context_window_hint: The context window in tokens according to the agent's local settings, which may
            differ from what the provider served.
        started_at: When the request started, in Unix seconds.
        first_token_seconds: The time from the request to the first output token.
        duration_seconds: The time from the request to the end of the response.
        import_key: The deduplication key of an imported turn that has no `response_id`. All copies of the
            turn have the same key, and no other turn has it.
        is_copy: Whether the turn is known to be replayed in another session's transcript, as in a fork. If
            so, `session_id` does not identify the session that it came from.
        responses: The number of responses that the turn aggregates. Grok's transcripts have one row for all
            the responses to a user prompt.
    """

    response_id: str | None = None
    request_id: str | None = None
    provider: Literal["anthropic", "openai", "xai"] | None = None
    model: str | None = None
    service_tier: str | None = None
    region: str | None = None
    status: Literal["completed", "incomplete", "failed"] | None = None
    stop_reason: str | None = None
    usage: Usage | None = None
    tool_calls: tuple[ToolCall, ...] | None = None
    unknown_events: int = 0

    agent: str | None = None
    agent_version: str | None = None
    account: str | None = None
    is_subscription: bool | None = None
    session_id: str | None = None
    thread_id: str | None = None
    prompt_id: str | None = None
    role: Role | None = None
    purpose: str | None = None
    launch_id: str | None = None
    cwd: str | None = None
    git_branch: str | None = None

    prompt: Prompt | None = None
    context_window: int | None = None
    context_window_hint: int | None = None

    started_at: float | None = None
    first_token_seconds: float | None = None
    duration_seconds: float | None = None

    import_key: str | None = None
    is_copy: bool = False
    responses: int = 1
