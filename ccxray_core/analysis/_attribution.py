"""Attribution of token usage to its sources.

Every request is billed for its entire context, so the cost of any content is its size times the number of
requests that include it. Providers report tokens only per request. The components of a request's input are
therefore estimated from their byte sizes and scaled to the reported count, so the shares always sum to the
reported total.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from heapq import nlargest
from typing import Final, Literal

import attrs

from ._prompt_cache import detect_cache_miss
from ._resolved_turn import BYTES_PER_TOKEN, PromptMetadata, Step, TurnTokenCounts, iter_token_counts
from ._turn_summary import MAIN_ROLES, parse_mcp_server

ShareKind = Literal[
    "system_prompt",
    "tool_schemas",
    "mcp_server",
    "opening",
    "tool_result",
    "conversation",
    "subagent",
    "side_call",
    "output",
    "unsplit",
]
"""The source to which a `TokenShare` attributes tokens."""
ShareKey = tuple[ShareKind, str]

_EXACT_KINDS: Final = ("subagent", "side_call", "output", "unsplit")
# A context smaller than this fraction of the previous one is assumed to be compacted or cleared.
_CONTEXT_RESET_RATIO: Final = 0.7
_MAX_REPORTED_RESULTS: Final = 5
_MAX_SESSION_RESULTS: Final = 20
_SAVING_SUGGESTIONS: Final[dict[ShareKind, str]] = {
    "system_prompt": "Shorten the instruction files that every request carries.",
    "tool_schemas": "Turn off built-in tools that this work does not need.",
    "mcp_server": "Turn this server off where it is not needed, or defer its tools.",
    "opening": "Shorten instruction files and drop unused MCP servers. A live recording can split this.",
    "tool_result": "Filter tool output, read line ranges, and start a new session when the task is done.",
    "conversation": "Start a new session for each task, or compact sooner.",
    "subagent": "Give subagents narrower tasks, or a cheaper model.",
    "side_call": "Turn off titles and summaries that you do not read, and compact less often.",
    "output": "Lower the reasoning effort for routine work.",
    "unsplit": "Record live, as this agent's transcripts sum several requests.",
}


@attrs.frozen(kw_only=True)
class TokenShare:
    """The tokens attributed to one source.

    Attributes:
        kind: The type of source. `opening` is a session's first context, used when the system prompt is
            unknown. `unsplit` is the input of turns that sum several responses or have no session.
        name: The tool, the MCP server or the side call's purpose. Empty for the other kinds.
        tokens: The number of tokens.
    """

    kind: ShareKind
    name: str = ""
    tokens: int

    @property
    def is_estimate(self) -> bool:
        """Whether `tokens` is estimated from byte sizes, and not reported by the provider."""
        return self.kind not in _EXACT_KINDS

    @property
    def saving(self) -> str:
        """A sentence that suggests how to reduce this share."""
        return _SAVING_SUGGESTIONS[self.kind]


@attrs.define(kw_only=True)
class LargeResult:
    """A tool result that accounts for many input tokens.

    Attributes:
        tool: The tool's normalized name.
        arguments: The call's stored arguments, or `None` if no text was stored.
        size_tokens: The result's estimated size.
        requests: The number of requests whose context included the result.
        turn_id: The id of the turn that made the call.
        call_id: The call's id, or `None` if it has none.
    """

    tool: str
    arguments: str | None
    size_tokens: int
    requests: int = 0
    turn_id: str = ""
    call_id: str | None = None


@attrs.frozen(kw_only=True)
class Attribution:
    """Token usage broken down by source.

    Attributes:
        shares: The tokens of each source, largest first. They sum to `total_tokens`.
        largest_results: Up to five tool results, in descending order of size times request count.
        cache_miss_tokens: Input that the previous request included but that was not read from the cache. It
            overlaps `shares`.
        cache_miss_causes: `cache_miss_tokens` by likely cause: `idle`, `prompt_changed`, `model_changed` or
            `other`.
    """

    shares: tuple[TokenShare, ...]
    largest_results: tuple[LargeResult, ...]
    cache_miss_tokens: int
    cache_miss_causes: dict[str, int]

    @property
    def total_tokens(self) -> int:
        """The sum of all shares."""
        return sum(share.tokens for share in self.shares)

    def to_json(self) -> dict[str, object]:
        """Convert the attribution to JSON-serializable values.

        Returns:
            The fields as a dict, in which each share also has `is_estimate` and `saving`.
        """
        shares = [
            attrs.asdict(share) | {"is_estimate": share.is_estimate, "saving": share.saving}
            for share in self.shares
        ]
        return attrs.asdict(self) | {"shares": shares}


@attrs.frozen
class ContextSample:
    """The composition of the context at one turn.

    Attributes:
        turn_id: The turn's id.
        started_at: The turn's start in Unix seconds, or `None` if unknown.
        context_tokens: The turn's total input tokens.
        parts: Estimated tokens by `TokenShare.kind`. They sum to `context_tokens`.
    """

    turn_id: str
    started_at: float | None
    context_tokens: int
    parts: dict[str, int]


@attrs.frozen
class Makeup:
    """The context composition of a session's main conversation over time.

    Attributes:
        points: A sample for each main turn, except those with no usage or that sum several responses.
        largest: Up to 20 tool results, in descending order of size times request count.
    """

    points: list[ContextSample]
    largest: list[LargeResult]


class _ContextTracker:
    """Tracks the contents of one session's context as its turns are processed in order."""

    def __init__(self) -> None:
        self.previous_turn: TurnTokenCounts | None = None
        self._opening_tokens = self._request_count = 0
        self._prompt_tokens: dict[ShareKey, int] = {}
        self._result_tokens: dict[ShareKey, int] = {}
        # Each entry is (size_tokens, added_at_request, tool, arguments, turn_id, call_id).
        self._results_in_context: list[tuple[int, int, str, str | None, str, str | None]] = []
        self.largest_results: list[LargeResult] = []

    def split_input_tokens(self, turn: TurnTokenCounts, *, is_counted: bool) -> dict[ShareKey, int]:
        """Split the input tokens of `turn` by source, then add its tool results to the context.

        A context that has shrunk below `_CONTEXT_RESET_RATIO` first loses its earlier tool results.
        `is_counted` is false for a turn before the reporting period, which does not count as a request.
        """
        context_tokens, previous_turn = turn.context_tokens, self.previous_turn
        if previous_turn is None:
            self._opening_tokens = context_tokens
        elif context_tokens < previous_turn.context_tokens * _CONTEXT_RESET_RATIO:
            self.flush_results()
        self._request_count += is_counted
        if previous_turn is None or turn.prompt is not previous_turn.prompt:
            self._prompt_tokens = (
                _estimate_prompt_tokens(turn.prompt)
                if turn.prompt
                else {("opening", ""): self._opening_tokens}
            )
        prompt_tokens = _scale_to_fit(self._prompt_tokens, context_tokens)
        result_tokens = _scale_to_fit(self._result_tokens, context_tokens - sum(prompt_tokens.values()))
        tokens_by_key = prompt_tokens | result_tokens
        for key in prompt_tokens.keys() & result_tokens.keys():
            tokens_by_key[key] += prompt_tokens[key]
        tokens_by_key["conversation", ""] = context_tokens - sum(tokens_by_key.values())
        self.previous_turn = turn
        self._add_results(turn)
        return tokens_by_key

    def flush_results(self) -> None:
        """Remove all tool results from the context, merging the costliest into `largest_results`."""
        request_count = self._request_count
        costliest = nlargest(
            _MAX_SESSION_RESULTS,
            self._results_in_context,
            key=lambda entry: entry[0] * (request_count - entry[1]),
        )
        results = [
            LargeResult(
                tool=tool,
                arguments=arguments,
                size_tokens=size_tokens,
                requests=request_count - added_at_request,
                turn_id=turn_id,
                call_id=call_id,
            )
            for size_tokens, added_at_request, tool, arguments, turn_id, call_id in costliest
        ]
        self.largest_results = _select_largest_results(self.largest_results + results)
        self._result_tokens, self._results_in_context = {}, []

    def _add_results(self, turn: TurnTokenCounts) -> None:
        """Add the tool results of `turn`, dividing a script's result evenly among its tools."""
        for call_id, names, arguments, size_bytes in turn.calls:
            if size_bytes and names:
                size_tokens = size_bytes // BYTES_PER_TOKEN
                for key in map(_get_result_key, names):
                    self._result_tokens[key] = self._result_tokens.get(key, 0) + size_tokens // len(names)
                self._results_in_context.append(
                    (size_tokens, self._request_count, names[0], arguments, turn.id, call_id)
                )


def attribute(steps: Iterable[Step | TurnTokenCounts], *, since: float | None = None) -> Attribution:
    """Attribute token usage to its sources.

    Args:
        steps: The turns of any number of sessions in chronological order, as `History.steps()` yields them.
            Turns with no usage are skipped.
        since: The start of the reporting period, in Unix seconds. Earlier turns are not counted, and only
            establish what the context already contained. `None` counts every turn.

    Returns:
        The tokens of each source, the costliest tool results and the cache misses.
    """
    total_by_key: dict[ShareKey, int] = defaultdict(int)
    missed_tokens_by_cause: Counter[str] = Counter()
    trackers: dict[object, _ContextTracker] = defaultdict(_ContextTracker)
    for turn in iter_token_counts(steps):
        context_tokens, output_tokens = turn.context_tokens, turn.output_tokens
        if output_tokens is None:
            continue
        is_counted = since is None or (turn.started_at or 0) >= since
        if turn.role == "subagent":
            tokens_by_key: dict[ShareKey, int] = {("subagent", ""): context_tokens + output_tokens}
        elif turn.role == "side" or turn.purpose:
            tokens_by_key = {("side_call", turn.purpose or ""): context_tokens + output_tokens}
        elif turn.responses > 1 or turn.session_id is None:
            tokens_by_key = {("unsplit", ""): context_tokens, ("output", ""): output_tokens}
        else:
            tracker = trackers[turn.session_id]
            if (
                is_counted
                and tracker.previous_turn
                and (miss := detect_cache_miss(tracker.previous_turn, turn))
            ):
                missed_tokens_by_cause[miss.cause] += miss.tokens
            tokens_by_key = tracker.split_input_tokens(turn, is_counted=is_counted)
            tokens_by_key["output", ""] = output_tokens
        if is_counted:
            for key, count in tokens_by_key.items():
                total_by_key[key] += count
    for tracker in trackers.values():
        tracker.flush_results()
    return Attribution(
        shares=tuple(
            TokenShare(kind=kind, name=name, tokens=count)
            for (kind, name), count in Counter(total_by_key).most_common()
            if count
        ),
        largest_results=tuple(
            _select_largest_results(
                [
                    result
                    for session_tracker in trackers.values()
                    for result in session_tracker.largest_results
                ]
            )[:_MAX_REPORTED_RESULTS]
        ),
        cache_miss_tokens=missed_tokens_by_cause.total(),
        cache_miss_causes=dict(missed_tokens_by_cause.most_common()),
    )


def compute_context_composition(turns: Iterable[Step | TurnTokenCounts]) -> Makeup:
    """Compute the composition of one session's context at each main turn.

    Args:
        turns: The session's turns, in chronological order.

    Returns:
        The samples and the costliest tool results.
    """
    tracker, samples = _ContextTracker(), []
    for turn in iter_token_counts(turns):
        is_main_turn = turn.session_id and turn.role in MAIN_ROLES and not turn.purpose
        if is_main_turn and turn.output_tokens is not None and turn.responses == 1:
            tokens_by_kind: dict[str, int] = {}
            for (kind, _), tokens in tracker.split_input_tokens(turn, is_counted=True).items():
                tokens_by_kind[kind] = tokens_by_kind.get(kind, 0) + tokens
            samples.append(ContextSample(turn.id, turn.started_at, turn.context_tokens, tokens_by_kind))
    tracker.flush_results()
    return Makeup(samples, tracker.largest_results)


@lru_cache(1_024)
def _get_result_key(tool_name: str) -> ShareKey:
    """Return the share of a tool's results: its MCP server if it has one, and otherwise the tool."""
    return ("mcp_server", server) if (server := parse_mcp_server(tool_name)) else ("tool_result", tool_name)


def _estimate_prompt_tokens(prompt: PromptMetadata) -> dict[ShareKey, int]:
    """Estimate the tokens of the system prompt and the non-deferred tool schemas, by share."""
    sizes: Counter[ShareKey] = Counter({("system_prompt", ""): prompt.system_bytes})
    for tool in prompt.tools:
        if not tool.is_deferred:
            sizes[("mcp_server", tool.server) if tool.server else ("tool_schemas", "")] += tool.size_bytes
    return {key: size // BYTES_PER_TOKEN for key, size in sizes.items()}


def _scale_to_fit(tokens_by_key: dict[ShareKey, int], max_tokens: int) -> dict[ShareKey, int]:
    """Scale `tokens_by_key` down proportionally if its sum exceeds `max_tokens`."""
    total = sum(tokens_by_key.values())
    return (
        tokens_by_key
        if total <= max_tokens
        else {key: tokens * max_tokens // total for key, tokens in tokens_by_key.items()}
    )


def _select_largest_results(results: list[LargeResult]) -> list[LargeResult]:
    """Return the top `_MAX_SESSION_RESULTS` of `results` by size times request count, omitting zeros."""
    ranked = sorted(results, key=lambda result: -result.size_tokens * result.requests)
    return [result for result in ranked[:_MAX_SESSION_RESULTS] if result.requests and result.size_tokens]
