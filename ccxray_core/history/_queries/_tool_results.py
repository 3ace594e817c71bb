"""Find a live turn's tool results in the stored requests that follow it."""

import sqlite3
from collections.abc import Sequence
from typing import Final

from ...analysis import Brief
from ...transcripts import TextSegment, extract_request_segments, extract_response_segments
from ...wire import parse_json_object
from .._storage import _bodies
from ._listings import get_conversation_key, read_session_turns

# A result is in the conversation's next request, unless that request is a retry or belongs to a fork.
_MAX_REQUESTS_SEARCHED: Final = 3


def find_tool_results(
    db: sqlite3.Connection,
    turn: Brief,
    response_segments: Sequence[TextSegment],
    later_turns: Sequence[Brief],
) -> dict[str, str]:
    """Return the result text of each tool call in `response_segments`, by call id.

    `response_segments` is the response of `turn`, and `later_turns` are the turns after it in its session. A
    call whose result is not found is omitted.
    """
    call_ids = {segment.call_id for segment in response_segments if segment.kind == "tool_call"}
    results, conversation_key = _bodies.load_saved_tool_results(db, turn.id), get_conversation_key(turn)

    def collect_results(segments: Sequence[TextSegment]) -> None:
        matches = (
            segment for segment in segments if segment.kind == "result" and segment.call_id in call_ids
        )
        results.update((segment.call_id, segment.text) for segment in matches if segment.call_id)

    collect_results(response_segments)
    following_turns = [
        later_turn
        for later_turn in later_turns
        if conversation_key is not None and get_conversation_key(later_turn) == conversation_key
    ]
    for later_turn in following_turns[:_MAX_REQUESTS_SEARCHED]:
        if call_ids - results.keys() and (bodies := _bodies.load_bodies(db, later_turn.id)):
            collect_results(extract_request_segments(parse_json_object(bodies.request)))
    return results


def preserve_tool_results(db: sqlite3.Connection, session_id: str, turn_ids: Sequence[str]) -> None:
    """Save the tool results of `turn_ids` with their bodies, so that later turns can be pruned."""
    turns = read_session_turns(db, session_id)
    for index, turn in enumerate(turns):
        if turn.id in turn_ids and (bodies := _bodies.load_bodies(db, turn.id)):
            results = find_tool_results(
                db, turn, extract_response_segments(bodies.response), turns[index + 1 :]
            )
            _bodies.save_tool_results(db, turn.id, results)
