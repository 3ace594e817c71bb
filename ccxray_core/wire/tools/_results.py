"""Parsing of tool results: their size, and whether the call failed.

Failure is inferred only from the metadata that the agent adds around a tool's output, never from the output
itself.
"""

import re
from collections.abc import Mapping
from typing import Any, Final

import msgspec

from ...turn import ToolResult
from .._bodies import as_object, as_text, parse_json_object

_EXIT_CODE_GROUP: Final = r"(-?\d{1,10})"
# Matches the metadata lines that Codex writes before `Output:`.
_CODEX_HEADER_PATTERN: Final = re.compile(
    r"(?:(?:Chunk ID:|Wall time:?|Command:) [^\n]*+\n)*+"
    rf"(?:(?:Process exited with code|Exit code:) {_EXIT_CODE_GROUP}(?:\n|\Z)"
    r"|Process running with session ID )"
)
_CODEX_ERROR_PATTERN: Final = re.compile(
    r"apply_patch verification failed|failed to parse function arguments|unsupported (?:custom tool )?call"
    r"|(?:exec_command|write_stdin) failed"
)
_SCRIPT_HEADER_PATTERN: Final = re.compile(r"Script (completed|failed|running|terminated)\b")
_GROK_FIRST_LINE_PATTERN: Final = re.compile(rf"exit: {_EXIT_CODE_GROUP}(?!\S)")
_GROK_LAST_LINE_PATTERN: Final = re.compile(rf"\nEXIT_CODE[=:] ?{_EXIT_CODE_GROUP}\s*\Z")
_GROK_TAIL_CHARACTERS: Final = 64
_SERIALIZED_PARTS_PATTERN: Final = re.compile(r'\[\s*\{\s*"(?:type"\s*:\s*"input_text"|text"\s*:\s*"Script )')
# The output that Codex gives a subagent for a call whose result the parent has not yet received.
_PENDING_RESULT_PLACEHOLDER: Final = "aborted"


def parse_tool_result(item: Mapping[str, Any], agent: str | None = None) -> ToolResult | None:
    """Parse a tool result.

    Args:
        item: A Responses API `*_output` item or a Messages API `tool_result` block.
        agent: The agent's name, if known, so that text in another agent's format is not mistaken for an exit
            code.

    Returns:
        The result, or `None` if `item` is not a tool result or has no call id. `failures` is `None` if the
            outcome is unknown.
    """
    item_type = as_text(item.get("type")) or ""
    call_id = as_text(item.get("call_id")) or as_text(item.get("tool_use_id"))
    if not call_id:
        return None
    if item_type.endswith("tool_result"):
        is_error = item.get("is_error")
        failures = int(bool(is_error)) if isinstance(is_error, bool | None) else None
        return ToolResult(
            call_id=call_id, failures=failures, size_bytes=measure_text_bytes(item.get("content"))
        )
    if not item_type.endswith("_output"):
        return None
    output = item.get("output", item.get("tools"))
    if output == _PENDING_RESULT_PLACEHOLDER:
        return ToolResult(call_id=call_id, failures=None)
    if isinstance(output, str) and _SERIALIZED_PARTS_PATTERN.match(output):
        output = parse_json_object(f'{{"parts":{output}}}').get("parts", output)
    if item.get("status") == "failed":
        failures = 1
    elif item_type in ("apply_patch_call_output", "tool_search_output"):
        failures = 0 if item.get("status") == "completed" else None
    elif isinstance(output, str):
        failures = _count_failures_in_text(output, agent)
    else:
        failures = _count_failures_in_parts(output) if isinstance(output, list) else None
    return ToolResult(call_id=call_id, failures=failures, size_bytes=measure_text_bytes(output))


def measure_text_bytes(content: object) -> int | None:
    """Measure the content of a tool result, excluding images and files.

    Args:
        content: A string or a list of content parts. Parts with no text are measured as JSON.

    Returns:
        The size in UTF-8 bytes, or `None` if `content` has any other type.
    """
    if isinstance(content, str):
        return len(content) if content.isascii() else len(content.encode(errors="replace"))
    if not isinstance(content, list):
        return None
    size_bytes = 0
    for part in map(as_object, content):
        if "text" in part:
            size_bytes += measure_text_bytes(as_text(part["text"])) or 0
        elif part and part.get("type") not in ("image", "input_image", "document", "input_file"):
            size_bytes += len(msgspec.json.encode(part))
    return size_bytes


def _count_failures_in_text(text: str, agent: str | None) -> int | None:
    """Return 1 or 0 from the exit status that `agent` reports in `text`, or `None` if unknown."""
    if agent != "grok":
        if header := _CODEX_HEADER_PATTERN.match(text):
            return _to_failure_count(header[1]) if header[1] else None
        if text.startswith('{"output":'):
            exit_code = as_object(parse_json_object(text).get("metadata")).get("exit_code")
            return _to_failure_count(exit_code) if type(exit_code) is int else None
        if script_header := _SCRIPT_HEADER_PATTERN.match(text):
            return 1 if script_header[1] == "failed" else None
        if _CODEX_ERROR_PATTERN.match(text):
            return 1
    if agent != "codex" and (
        exit_line := _GROK_LAST_LINE_PATTERN.search("\n" + text[-_GROK_TAIL_CHARACTERS:])
        or _GROK_FIRST_LINE_PATTERN.match(text)
    ):
        return _to_failure_count(exit_line[1])
    return None


def _count_failures_in_parts(parts: list[object]) -> int | None:
    """Count the failed calls in a multipart output, or return `None` if the outcome is unknown.

    A script's output has one part for each printed value, and a hosted shell's has one for each command.
    """
    texts = [as_text(as_object(part).get("text")) or "" for part in parts]
    results = [parse_json_object(text) for text in texts if text.startswith("{")]
    results += [as_object(as_object(part).get("outcome")) for part in parts]
    failure_counts = [
        _to_failure_count(exit_code)
        for result in results
        if type(exit_code := result.get("exit_code")) is int
    ]
    failure_counts += [int(flag) for result in results if type(flag := result.get("isError")) is bool]
    header = _SCRIPT_HEADER_PATTERN.match(texts[0]) if texts else None
    script_status = header[1] if header else "completed"
    failures = max(sum(failure_counts), int(script_status == "failed"))
    return failures if failures or (failure_counts and script_status == "completed") else None


def _to_failure_count(exit_code: str | int) -> int:
    """Return 1 for a nonzero `exit_code`, and otherwise 0."""
    return int(int(exit_code) != 0)
