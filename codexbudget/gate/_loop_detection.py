"""Detection of a repeating tool-call cycle in a request's conversation. No I/O.

The conversation is the only input, so each subagent is evaluated separately, and a user prompt resets the
detection.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, Final

import attrs
import msgspec

from ccxray_core.text import escape_for_display
from ccxray_core.turn import ToolCall
from ccxray_core.wire import (
    ToolRound,
    as_list,
    as_object,
    as_text,
    parse_json_object,
    parse_tool_call,
    parse_tool_result,
)

_MAX_CYCLE_LENGTH: Final = 3
_MAX_DISPLAYED_CALLS: Final = 3
_SCANNED_PREFIX_CHARACTERS: Final = 500
_COMPARED_PREFIX_CHARACTERS: Final = 100
_MAX_STATUS_RESULT_CHARACTERS: Final = 400
# Output that varies between equivalent runs of a command: client-generated ids, counters and durations.
_VOLATILE_OUTPUT_PATTERN: Final = re.compile(
    r'Chunk ID: \w++|"chunk_id": ?"\w*+"|"wall_time_seconds": ?[\d.e-]++|Wall time:? [\d.]++'
    r"|<total_tokens>[^<]*+|(?<![\d.])\d++(?:\.\d++ ?(?:s|secs?|seconds|ms)| ?ms)\b"
)
_WAIT_TOOL_PATTERN: Final = re.compile(
    r"(?:^|_)(?:wait|sleep|poll)|^(?:write_stdin|BashOutput|TaskOutput|Monitor|get_\w+_output)$"
)
_WAIT_COMMAND_PATTERN: Final = re.compile(r"(?:\b|\\n)(?:[Ss]leep[ (]++[\d$]|setTimeout\()|--watch\b")
_IN_PROGRESS_PATTERN: Final = re.compile(r"\b(?:running|pending|queued|waiting|in.progress)\b", re.IGNORECASE)


@attrs.frozen
class ToolCallLoop:
    """A cycle of tool calls that repeated with identical results.

    Attributes:
        calls: The calls of one iteration, in order.
        repeat_count: The number of iterations.
    """

    calls: tuple[ToolCall, ...]
    repeat_count: int

    def __str__(self) -> str:
        formatted_calls = ", then ".join(
            f"{escape_for_display(call.name, 60)} {escape_for_display(call.arguments or '', 200)}"
            for call in self.calls[:_MAX_DISPLAYED_CALLS]
        )
        return (
            f"The agent made the same call {self.repeat_count} times "
            f"and got the same result: {formatted_calls}."
        )


def find_loop(rounds: Iterator[ToolRound], threshold: int) -> ToolCallLoop | None:
    """Find a tool-call cycle at the end of a conversation.

    Args:
        rounds: The tool calls with their results, newest first.
        threshold: The number of identical iterations that counts as a loop.

    Returns:
        The shortest such cycle, or None if there is none or the agent is polling.
    """
    recent_rounds = list(islice(rounds, threshold * _MAX_CYCLE_LENGTH))
    for cycle_length in range(1, min(_MAX_CYCLE_LENGTH, len(recent_rounds) // threshold) + 1):
        cycle, window = recent_rounds[:cycle_length], recent_rounds[: cycle_length * threshold]
        # The cheapest comparison is first, and almost every conversation fails it immediately.
        is_repeating = all(
            _is_periodic(window, cycle_length, key)
            for key in (_build_call_keys, _normalize_result_prefixes, _normalize_results)
        )
        if (
            is_repeating
            and all(tool_round.results for tool_round in cycle)
            and not any(map(_is_polling, cycle))
        ):
            return ToolCallLoop(
                tuple(call for tool_round in reversed(cycle) for call in _parse_calls(tool_round)), threshold
            )
    return None


def _parse_calls(tool_round: ToolRound) -> list[ToolCall]:
    """Return the calls of `tool_round` oldest first, omitting those that cannot be parsed."""
    return list(filter(None, map(parse_tool_call, reversed(tool_round.calls))))


def _is_periodic(rounds: list[ToolRound], cycle_length: int, key: Callable[[ToolRound], object]) -> bool:
    """Return whether the `key` of `rounds` repeats every `cycle_length` elements."""
    cycle_keys = list(map(key, rounds[:cycle_length]))
    return all(
        key(rounds[index]) == cycle_keys[index % cycle_length] for index in range(cycle_length, len(rounds))
    )


def _build_call_keys(tool_round: ToolRound) -> list[bytes]:
    return sorted(map(_build_call_key, tool_round.calls))


def _normalize_result_prefixes(tool_round: ToolRound) -> list[str]:
    """Return the first characters of each result without volatile output, for a cheap comparison."""
    prefixes = (_extract_result_text(result)[:_SCANNED_PREFIX_CHARACTERS] for result in tool_round.results)
    return sorted(
        _VOLATILE_OUTPUT_PATTERN.sub("", prefix)[:_COMPARED_PREFIX_CHARACTERS] for prefix in prefixes
    )


def _normalize_results(tool_round: ToolRound) -> list[str]:
    """Return the sorted result texts of `tool_round`, without volatile output."""
    return sorted(
        _VOLATILE_OUTPUT_PATTERN.sub("", _extract_result_text(result)) for result in tool_round.results
    )


def _build_call_key(call: Mapping[str, Any]) -> bytes:
    """Return a canonical encoding of the namespace, name and arguments of `call`."""
    arguments = next(
        (call[name] for name in ("arguments", "input", "action", "actions", "operation") if name in call),
        None,
    )
    if isinstance(arguments, str):
        arguments = parse_json_object(arguments) or arguments
    if isinstance(arguments, dict) and "command" in arguments:
        # Ignore `description`, because the model rephrases it for each call of the same command.
        arguments = {**arguments, "description": None}
    return msgspec.json.encode([call.get("namespace"), call.get("name"), arguments], order="sorted")


def _extract_result_text(result: Mapping[str, Any]) -> str:
    """Return the parts of a tool `result` on separate lines. A part with no text is encoded as JSON."""
    output = result.get("output", result.get("content", result.get("tools")))
    parts = (
        as_text(part) or as_text(as_object(part).get("text")) or _encode_without_cache_control(part)
        for part in as_list(output) or [output]
    )
    return "\n".join(parts)


def _encode_without_cache_control(part: object) -> str:
    """Encode `part` as JSON, ignoring `cache_control`, which moves with each request."""
    return msgspec.json.encode({**part, "cache_control": None} if isinstance(part, dict) else part).decode()


def _is_polling(tool_round: ToolRound) -> bool:
    """Return whether `tool_round` is a legitimate wait and therefore not part of a loop.

    That is so if a call sleeps or watches. It is also so if no result is a failure, and either a waiting tool
    is called or a short result reports work in progress.
    """
    calls = _parse_calls(tool_round)
    if any(_WAIT_COMMAND_PATTERN.search(call.arguments or "") for call in calls):
        return True
    if any(result and result.failures for result in map(parse_tool_result, tool_round.results)):
        return False
    scripted_tool_names = (
        name for call in calls for name in re.findall(r"tools\.(\w+)\(", call.arguments or "")
    )
    return any(map(_WAIT_TOOL_PATTERN.search, (*(call.name for call in calls), *scripted_tool_names))) or any(
        len(text) <= _MAX_STATUS_RESULT_CHARACTERS and _IN_PROGRESS_PATTERN.search(text)
        for text in map(_extract_result_text, tool_round.results)
    )
