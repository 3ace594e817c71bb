"""Differences between consecutive requests, and line diffs of system prompts."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import unified_diff
from itertools import islice
from typing import Any, Final

import attrs

from ..text import pluralize
from ..wire import as_list
from ._prompt_cache import CacheMissCause, detect_cache_miss
from ._resolved_turn import PromptMetadata
from ._turn_summary import Brief

_MAX_LISTED_NAMES: Final = 5
# Diffing takes quadratic time. If the changed region has more lines, it is shown as replaced entirely.
_MAX_COMPARED_LINES: Final = 3_000
# These request fields are compared separately, or differ in every request.
_NON_SETTING_FIELDS: Final = frozenset(
    {
        *("model", "system", "instructions", "tools", "messages", "input"),
        *("metadata", "client_metadata", "previous_response_id"),
    }
)


@attrs.frozen
class RequestSnapshot:
    """The recorded data of one request.

    Attributes:
        turn_summary: The request's turn.
        prompt: The metadata of its system prompt and tools, or `None` if unknown.
        body: The decoded request body, or `None` if it was not stored.
    """

    turn_summary: Brief
    prompt: PromptMetadata | None
    body: Mapping[str, Any] | None


@attrs.frozen
class RequestDiff:
    """The differences between a request and the previous one of its conversation.

    Attributes:
        previous_id: The previous turn's id.
        what: One sentence for each recorded difference.
        previous_system_hash: The hash of the previous system prompt, or `None` if unknown.
        broke_cache: Whether the request missed the prompt cache, or `None` if the usage is unknown.
        missed_tokens: The size of the cache miss: 0 if there was none, and `None` if the usage is unknown.
        cause: The likely cause of the cache miss, or `None` if none was detected.
    """

    previous_id: str
    what: tuple[str, ...]
    previous_system_hash: str | None
    broke_cache: bool | None
    missed_tokens: int | None
    cause: CacheMissCause | None


@attrs.frozen
class DiffLine:
    """One line of a unified diff.

    Attributes:
        op: A space for an unchanged line, `+` or `-`, or `@` for a hunk header, where lines are omitted.
        text: The line without its prefix character, or the entire hunk header.
    """

    op: str
    text: str


def diff_requests(previous: RequestSnapshot, current: RequestSnapshot) -> RequestDiff:
    """Compare consecutive requests of one conversation.

    Args:
        previous: The earlier request.
        current: The next request.

    Returns:
        The differences in model, prompt, body and context size, and any cache miss.
    """
    previous_turn, current_turn = previous.turn_summary, current.turn_summary
    descriptions = []
    if previous_turn.model != current_turn.model:
        descriptions.append(f"The model changed from {previous_turn.model} to {current_turn.model}.")
    if previous.prompt and current.prompt:
        descriptions += _describe_prompt_changes(previous.prompt, current.prompt)
    if previous.body and current.body:
        descriptions += _describe_body_changes(previous.body, current.body)
    if previous_turn.context_tokens is not None and current_turn.context_tokens not in (
        None,
        previous_turn.context_tokens,
    ):
        token_delta = (current_turn.context_tokens or 0) - previous_turn.context_tokens
        descriptions.append(
            f"The context {'grew' if token_delta > 0 else 'shrank'} by {abs(token_delta):,} tokens."
        )
    system_hash = previous.prompt.system_hash if previous.prompt else None
    if None in (previous_turn.context_tokens, current_turn.cache_hit_rate):
        return RequestDiff(previous_turn.id, tuple(descriptions), system_hash, None, None, None)
    miss = detect_cache_miss(previous_turn, current_turn)
    if miss and miss.cause == "idle":
        idle_minutes = ((current_turn.started_at or 0) - (previous_turn.started_at or 0)) / 60
        descriptions.append(f"{idle_minutes:,.0f} minutes had passed, which is longer than the cache lasts.")
    missed_tokens, cause = (miss.tokens, miss.cause) if miss else (0, None)
    return RequestDiff(
        previous_turn.id, tuple(descriptions), system_hash, miss is not None, missed_tokens, cause
    )


def diff_lines(old_text: str, new_text: str) -> list[DiffLine]:
    """Compute a unified line diff of two texts.

    Args:
        old_text: The earlier text.
        new_text: The later text.

    Returns:
        The lines of the diff, with no file header. A changed region of over 3,000 lines is returned as
            removed and then added, with no context lines.
    """
    old_lines, new_lines = old_text.split("\n"), new_text.split("\n")
    prefix_length = _count_common_prefix(old_lines, new_lines)
    suffix_length = _count_common_prefix(old_lines[prefix_length:][::-1], new_lines[prefix_length:][::-1])
    removed_lines, added_lines = (
        old_lines[prefix_length : len(old_lines) - suffix_length],
        new_lines[prefix_length : len(new_lines) - suffix_length],
    )
    if max(len(removed_lines), len(added_lines)) > _MAX_COMPARED_LINES:
        return [
            DiffLine(op, line) for op, lines in (("-", removed_lines), ("+", added_lines)) for line in lines
        ]
    lines = islice(unified_diff(old_lines, new_lines, lineterm=""), 2, None)
    return [DiffLine(line[0], line if line[0] == "@" else line[1:]) for line in lines]


def _describe_prompt_changes(old: PromptMetadata, new: PromptMetadata) -> Iterator[str]:
    """Yield a sentence for each change to the system prompt or the tools from `old` to `new`."""
    if old.system_hash != new.system_hash:
        yield f"The system prompt changed ({new.system_bytes - old.system_bytes:+,} bytes)."
    old_tools, new_tools = ({tool.name: tool for tool in prompt.tools} for prompt in (old, new))
    for change_type, names in (
        ("added", [name for name in new_tools if name not in old_tools]),
        ("removed", [name for name in old_tools if name not in new_tools]),
        ("changed", [name for name in new_tools if old_tools.get(name, new_tools[name]) != new_tools[name]]),
    ):
        if names:
            yield f"Tools {change_type}: {_format_names(names)}."
    if old_tools == new_tools and list(old_tools) != list(new_tools):
        yield "The tools are in a different order."


def _describe_body_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each change to the conversation or the settings from `old` to `new`."""
    old_items, new_items = (as_list(body.get("messages", body.get("input"))) for body in (old, new))
    # A request with `previous_response_id` contains only the new items.
    if new.get("previous_response_id"):
        yield f"The conversation continues with {pluralize(len(new_items), 'item')}."
    elif old.get("previous_response_id"):
        yield f"The whole conversation was sent again, in {pluralize(len(new_items), 'item')}."
    else:
        prefix_length = _count_common_prefix(
            list(map(_normalize_item, old_items)), list(map(_normalize_item, new_items))
        )
        if prefix_length < len(old_items):
            yield f"The conversation was rewritten from item {prefix_length + 1:,} of {len(old_items):,}."
        elif len(new_items) > prefix_length:
            yield f"The conversation gained {pluralize(len(new_items) - prefix_length, 'item')}."
    if names := sorted(
        name for name in (old.keys() | new.keys()) - _NON_SETTING_FIELDS if old.get(name) != new.get(name)
    ):
        yield f"Settings changed: {_format_names(names)}."


def _normalize_item(item: Any) -> Any:
    """Return `item` in a form that compares equal regardless of `cache_control` markers.

    Clients move the markers on each turn, and convert string content to blocks in order to attach one.
    """
    if not isinstance(item, dict):
        return item
    content = item.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else as_list(content)
    normalized_parts = [part | {"cache_control": None} if isinstance(part, dict) else part for part in parts]
    return item | {"content": normalized_parts}


def _count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    mismatches = (
        index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right
    )
    return next(mismatches, min(len(first), len(second)))


def _format_names(names: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` of `names`, followed by a count of the rest."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )
