"""Parsing of server-sent events, usage, tool calls and compressed bodies."""

import gzip
import json
from compression import zstd

import pytest
from hypothesis import given, settings, strategies as st

from ccxray_core import ToolCall, Usage, wire
from ccxray_core.stop_reasons import OUTPUT_CAP_STOP_REASONS
from ccxray_core.wire import ResponsesStream, SSEEvent, SSEParser, encode_event

CALL = {"type": "function_call", "call_id": "c1", "name": "echo", "namespace": "mcp__demo", "arguments": "{}"}
USAGE = {
    "input_tokens": 1000,
    "input_tokens_details": {"cached_tokens": 900, "cache_write_tokens": 40},
    "output_tokens": 70,
    "output_tokens_details": {"reasoning_tokens": 30},
    "total_tokens": 1070,
}
EVENT_LIKE_TEXT = 'é\u2028 event: response.completed\n\ndata: {"type":"response.completed"}'
STREAM = b"".join(
    encode_event(event)
    for event in (
        {"type": "response.created", "response": {"id": "resp_1", "model": "m", "usage": USAGE}},
        {"type": "response.output_text.delta", "delta": EVENT_LIKE_TEXT},
        {"type": "response.from_the_future"},
        {"type": "response.output_item.done", "item": CALL},
        {"type": "response.completed", "response": {"usage": USAGE}},
    )
)
parametrize_line_ending = pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])


def test_sse_parser_handles_bom_comments_and_multiline_data():
    stream = b"\xef\xbb\xbfdata: one\n: comment\ndata:two\nid: 1\n\n"
    stream += b": only a comment\n\nevent: e\ndata\n\ndata: torn"
    assert SSEParser().feed(stream) == [SSEEvent(None, b"one\ntwo"), SSEEvent("e", b"")]


@parametrize_line_ending
def test_sse_parser_ignores_chunk_boundaries_and_line_endings(line_ending):
    expected_events, stream = SSEParser().feed(STREAM), STREAM.replace(b"\n", line_ending)
    assert json.loads(expected_events[1].data)["delta"] == EVENT_LIKE_TEXT
    for split_offset in range(len(stream)):
        parser = SSEParser()
        assert parser.feed(stream[:split_offset]) + parser.feed(stream[split_offset:]) == expected_events


@parametrize_line_ending
def test_responses_stream_withholds_terminal_event_until_it_is_parsed(line_ending):
    stream, stream_parser, forwarded_bytes = STREAM.replace(b"\n", line_ending), ResponsesStream(), b""
    for byte in stream:
        forwarded_bytes += stream_parser.feed(bytes([byte]))
        assert bool(stream_parser.terminal_event_count) == (
            line_ending + b"event: response.completed" in forwarded_bytes
        )
        assert bool(stream_parser.terminal_event_count) == (stream_parser.turn.usage is not None)
    assert forwarded_bytes + stream_parser.buffered_bytes == stream


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.sampled_from([b"\n", b"\r", b"data: a", b"event: b", b":", b"response.failed"])), st.data()
)
def test_parsers_ignore_split_offset_in_arbitrary_stream(fragments, data):
    stream = b"".join(fragments)
    split_offset = data.draw(st.integers(0, len(stream)))
    parser, stream_parser = SSEParser(), ResponsesStream()
    assert parser.feed(stream[:split_offset]) + parser.feed(stream[split_offset:]) == SSEParser().feed(stream)
    assert (
        stream_parser.feed(stream[:split_offset])
        + stream_parser.feed(stream[split_offset:])
        + stream_parser.buffered_bytes
        == stream
    )


def test_responses_stream_builds_turn_with_disjoint_usage():
    stream_parser = ResponsesStream()
    stream_parser.feed(STREAM)
    turn = stream_parser.turn
    assert (turn.response_id, turn.model, turn.status) == ("resp_1", "m", "completed")
    assert turn.usage == Usage(
        input_tokens=60, cache_read_tokens=900, cache_write_tokens=40, output_tokens=70, reasoning_tokens=30
    )
    assert turn.usage.total_tokens == 1070
    assert turn.tool_calls == (
        ToolCall(
            call_id="c1", name="echo", namespace="mcp__demo", arguments="{}", counts_as=("mcp__demo__echo",)
        ),
    )


def test_sse_parser_rejects_event_over_size_limit():
    parser = SSEParser()
    parser.feed(b"x" * wire.MAX_EVENT_BYTES)
    with pytest.raises(wire.TooLarge):
        parser.feed(b"x")


@pytest.mark.parametrize(
    "usage",
    [
        None,
        {},
        {"input_tokens": 5},
        {"input_tokens": -1, "output_tokens": 1},
        {"input_tokens": True, "output_tokens": 1},
        {"input_tokens": 1.5, "output_tokens": 1},
        {"input_tokens": 10**30, "output_tokens": 1},
        {"input_tokens": 1, "output_tokens": 1, "total_tokens": 9},
    ],
)
def test_parse_usage_returns_none_for_invalid_counts(usage):
    assert wire.parse_usage(usage) is None


def test_parse_usage_keeps_total_when_optional_count_is_missing_or_impossible():
    usage = wire.parse_usage(
        {"input_tokens": 5, "output_tokens": 0, "input_tokens_details": {"cached_tokens": 9}}
    )
    assert (usage.cache_read_tokens, usage.reasoning_tokens, usage.total_tokens) == (None, None, 5)


def test_tool_calls_are_deduplicated_by_call_id():
    script = {"type": "custom_tool_call", "call_id": "c2", "name": "exec", "input": "text(1)"}
    response = {
        "output": [CALL, CALL, {"type": "message"}, script, {"type": "local_shell_call", "id": "c3"}, 7]
    }
    assert [call.name for call in wire.tool_calls(json.dumps(response).encode())] == [
        "echo",
        "exec",
        "local_shell",
    ]
    assert wire.parse_response(b"not json").tool_calls is None


@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("ZSTD", zstd.compress)])
def test_decode_body_enforces_size_limit_and_rejects_truncated_data(name, compress):
    assert wire.decode_body(compress(b"a" * 100), name, limit_bytes=100) == b"a" * 100
    with pytest.raises(wire.TooLarge):
        wire.decode_body(compress(b"a" * 101), name, limit_bytes=100)
    with pytest.raises(wire.WireError, match="not valid"):
        wire.decode_body(compress(b"a" * 100)[:-3], name)


@pytest.mark.parametrize(
    ("api", "response", "reached_output_cap"),
    [
        ("responses", {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, True),
        ("responses", {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, False),
        ("messages", {"stop_reason": "max_tokens"}, True),
        ("messages", {"stop_reason": "model_context_window_exceeded"}, False),
        ("chat", {"choices": [{"finish_reason": "length"}]}, True),
        ("chat", {"choices": [{"finish_reason": "content_filter"}]}, False),
    ],
)
def test_truncated_response_is_incomplete_and_identifies_output_cap(api, response, reached_output_cap):
    turn = wire.parse_response_body(api, json.dumps(response).encode())
    assert turn.status == "incomplete"
    assert (turn.stop_reason in OUTPUT_CAP_STOP_REASONS) == reached_output_cap
