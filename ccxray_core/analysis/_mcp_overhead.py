"""Token overhead of each MCP server's tool schemas, compared with the server's usage."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Final, Literal

import attrs

from ..turn import ToolSchema
from ._resolved_turn import BYTES_PER_TOKEN, Step, TurnTokenCounts, iter_token_counts
from ._turn_summary import parse_mcp_server

Recommendation = Literal["deferred", "observe", "keep", "defer candidate", "filter candidate", "review"]
"""The suggested action for an MCP server, given its schema size and its use."""

_MIN_SESSIONS: Final = 5
_LARGE_SCHEMA_TOKENS: Final = 1_000
_KEEP_MIN_SESSION_PERCENT: Final = 50
_DEFER_MAX_SESSION_PERCENT: Final = 10
_FILTER_MAX_TOOL_PERCENT: Final = 25


@attrs.frozen(kw_only=True)
class Footprint:
    """The schema overhead and usage of one MCP server.

    Attributes:
        server: The server's name.
        schema_tokens: The estimated tokens that its latest non-deferred schemas add to every request.
        tools: The number of tools that it offers.
        tools_used: The number of distinct tools that were called.
        sessions: The number of sessions whose tool list included the server.
        sessions_used: The number of those sessions that called the server.
        calls: The total number of calls.
    """

    server: str
    schema_tokens: int
    tools: int
    tools_used: int
    sessions: int
    sessions_used: int
    calls: int

    @property
    def verdict(self) -> Recommendation:
        """An experimental recommendation. With fewer than five sessions it is `observe` or `deferred`."""
        has_large_schemas = self.schema_tokens >= _LARGE_SCHEMA_TOKENS
        if not self.schema_tokens:
            return "deferred"
        if self.sessions < _MIN_SESSIONS:
            return "observe"
        if self.sessions_used * 100 >= self.sessions * _KEEP_MIN_SESSION_PERCENT:
            return "keep"
        if has_large_schemas and self.sessions_used * 100 <= self.sessions * _DEFER_MAX_SESSION_PERCENT:
            return "defer candidate"
        has_few_used_tools = self.tools_used * 100 <= self.tools * _FILTER_MAX_TOOL_PERCENT
        return "filter candidate" if has_large_schemas and has_few_used_tools else "review"

    def to_json(self) -> dict[str, object]:
        """Convert the value to JSON-serializable types.

        Returns:
            The fields and `verdict`, as a dict.
        """
        return attrs.asdict(self) | {"verdict": self.verdict}


def footprint(steps: Iterable[Step | TurnTokenCounts]) -> list[Footprint]:
    """Compute the schema overhead and usage of each MCP server.

    Args:
        steps: Turns in chronological order, as `History.steps()` yields them.

    Returns:
        One entry for each server in a recorded tool list, in descending order of `schema_tokens`.
    """
    schemas_by_server: dict[str, dict[str, ToolSchema]] = defaultdict(dict)
    offering_sessions, calling_sessions = defaultdict(set), defaultdict(set)
    call_counts: dict[str, Counter[str]] = defaultdict(Counter)
    prompt_by_session: dict[str | None, object] = {}
    for turn in iter_token_counts(steps):
        session_id = turn.session_id
        if turn.prompt is not None and prompt_by_session.get(session_id) is not turn.prompt:
            prompt_by_session[session_id] = turn.prompt
            for tool in turn.prompt.tools:
                if tool.server:
                    schemas_by_server[tool.server][tool.name] = tool
                    offering_sessions[tool.server].add(session_id)
        for _, names, _, _ in turn.calls:
            for name in names:
                if server := parse_mcp_server(name):
                    call_counts[server][name] += 1
                    calling_sessions[server].add(session_id)
    overheads = [
        Footprint(
            server=server,
            schema_tokens=sum(tool.size_bytes for tool in tools.values() if not tool.is_deferred)
            // BYTES_PER_TOKEN,
            tools=len(tools),
            tools_used=len(call_counts[server]),
            sessions=len(offering_sessions[server]),
            sessions_used=len(calling_sessions[server] & offering_sessions[server]),
            calls=call_counts[server].total(),
        )
        for server, tools in schemas_by_server.items()
    ]
    return sorted(overheads, key=lambda overhead: (-overhead.schema_tokens, overhead.server))
