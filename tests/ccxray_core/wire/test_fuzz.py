"""Property tests of the parsers on seeded random input. TEST_FUZZ multiplies the number of seeds."""

import json
import os
import random
import re
import struct
from contextlib import contextmanager

import anyio
import pytest

from ccxray_core import Turn, redact
from ccxray_core.agents import Observer
from ccxray_core.observation import Bodies, Observation
from ccxray_core.testing import FakeProvider, Step, call, run_shell, say, think
from ccxray_core.wire import Capture, SSEEvent, SSEParser, create_stream_parser
from ccxray_core.wire.tools._exec_script import find_called_tools
from codexbudget.sandbox import Channel, Tunnel, TunnelError, TunnelService
from gateway_requests import create_client

ITERATION_FACTOR = int(os.environ.get("TEST_FUZZ", 1))
BOM = b"\xef\xbb\xbf"


def iter_seed_contexts(count):
    """Return a context manager for each seed. It yields a `Random` and adds the seed to any error."""

    @contextmanager
    def create_context(seed):
        try:
            yield random.Random(seed)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise

    return map(create_context, range(count * ITERATION_FACTOR))


def split_randomly(rng, data):
    offsets = sorted(rng.randint(0, len(data)) for _ in range(rng.choice((1, 3, 30))))
    return [data[start:end] for start, end in zip([0, *offsets], [*offsets, len(data)], strict=True)]


def parse_sse_by_specification(stream):
    """Parse `stream` line by line, following the algorithm in the HTML standard."""
    events, name, data = [], None, []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))[:-1]:
        field, _, value = line.partition(b":")
        if not line:
            events += [SSEEvent(name, b"\n".join(data))] if data else []
            name, data = None, []
        elif field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ").decode(errors="replace")
    return events


def test_sse_parser_matches_specification_for_random_chunks():
    fragments = [
        b"\n",
        b"\n",
        b"\r",
        b"\r\n",
        b"data",
        b"data: ",
        b"event:",
        b":",
        b" ",
        b"a",
        b"\xe2\x80\xa8",
        b"\x0b\x85",
    ]
    for seed_context in iter_seed_contexts(3_000):
        with seed_context as rng:
            stream = BOM * rng.randint(0, 1) + b"".join(rng.choices(fragments, k=rng.randint(0, 40)))
            parser = SSEParser()
            events = [event for chunk in split_randomly(rng, stream) for event in parser.feed(chunk)]
            assert events == parse_sse_by_specification(stream), stream


TOOL_OUTPUT_ITEM = {
    "type": "function_call_output",
    "call_id": "c",
    "output": [{"type": "input_text", "text": '{"exit_code":1}'}],
}
USER_CONTENT = [
    {"type": "text", "text": "Hello"},
    {"type": "tool_result", "tool_use_id": "c", "content": "No", "is_error": True},
]
TOOLS = [{"type": "namespace", "name": "mcp__a", "tools": [{"type": "function", "name": "b"}]}, {"name": "c"}]
REQUESTS = {
    "responses": (
        "/v1/responses",
        {"input": [{"role": "user", "content": "Hello"}, TOOL_OUTPUT_ITEM], "instructions": "Be"},
    ),
    "messages": (
        "/v1/messages",
        {"messages": [{"role": "user", "content": USER_CONTENT}], "max_tokens": 99, "system": "Be"},
    ),
    "chat": (
        "/v1/chat/completions",
        {
            "messages": [{"role": "tool", "tool_call_id": "c", "content": "No"}],
            "stream_options": {"include_usage": True},
        },
    ),
}
CLIENT_HEADERS = [
    {},
    {"originator": "codex_exec", "session-id": "s"},
    {"x-claude-code-session-id": "s"},
    {"x-grok-client-version": "1", "x-grok-session-id": "s", "x-grok-conv-group-id": "g"},
]
EDGE_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**15,
    2**63,
    10**30,
    "",
    "\0",
    "\ud800",
    "error",
    "x" * 300,
    [],
    {},
    [[]],
    [{}],
    {"a": {}},
]


@pytest.fixture(scope="module")
def exchanges():
    """The API name, a request and the events of its response, for each API."""
    items = [think("Hm."), say("Some words."), call("Skill", {"skill": "a"})]
    recorded_exchanges = []
    with FakeProvider(input_tokens=100) as provider, create_client(provider.url, "k") as client:
        for api, (path, fields) in REQUESTS.items():
            provider.play([Step(items + [run_shell("ls")] * (api == "responses"), cached_tokens=5)])
            request = {"model": "gpt-6.1-sol", "stream": True, "tools": TOOLS, **fields}
            events = SSEParser().feed(client.post(path, json=request).raise_for_status().content)
            recorded_exchanges.append(
                (api, request, [json.loads(event.data) for event in events if event.data != b"[DONE]"])
            )
    return recorded_exchanges


def mutate_json(rng, value, rate):
    if rng.random() < rate:
        return rng.choice(EDGE_VALUES)
    if isinstance(value, dict):
        return {key: mutate_json(rng, child, rate) for key, child in value.items() if rng.random() > rate}
    if isinstance(value, list):
        copy_counts = (rng.choice((0, 2)) if rng.random() < rate else 1 for _ in value)
        return [mutate_json(rng, child, rate) for child in value for _ in range(next(copy_counts))]
    return value


def build_damaged_stream(rng, events):
    separator = rng.choice(("\n", "\r\n", "\r")) * 2
    events = mutate_json(rng, events, rng.choice((0, 0.01, 0.05)))
    lines = (
        f"data: {json.dumps(event)}{separator}" for event in (events if isinstance(events, list) else [])
    )
    stream = bytearray("".join([*lines, f"data: [DONE]{separator}"]).encode())
    for _ in range(rng.choice((0, 0, 3))):
        stream[rng.randrange(len(stream))] = rng.randrange(256)
    return bytes(stream[: rng.choice((None, None, rng.randrange(len(stream))))])


def test_stream_parser_forwards_damaged_stream_unchanged_for_any_chunking(exchanges):
    billed_count = 0
    for seed_context in iter_seed_contexts(600):
        with seed_context as rng:
            api, _, events = rng.choice(exchanges)
            stream, unsplit_parser, split_parser = (
                build_damaged_stream(rng, events),
                create_stream_parser(api),
                create_stream_parser(api),
            )
            unsplit_parser.feed(stream)
            assert (
                b"".join(map(split_parser.feed, split_randomly(rng, stream))) + split_parser.buffered_bytes
                == stream
            )
            assert (split_parser.turn, split_parser.billed_turn, split_parser.terminal_event_count) == (
                unsplit_parser.turn,
                unsplit_parser.billed_turn,
                unsplit_parser.terminal_event_count,
            )
            billed_count += unsplit_parser.billed_turn.usage is not None
    assert billed_count > 200


@pytest.mark.slow
def test_damaged_exchange_is_recorded_and_readable(exchanges, history):
    observer = Observer()
    for index, seed_context in enumerate(iter_seed_contexts(200)):
        with seed_context as rng:
            api, request, events = rng.choice(exchanges)
            stream = re.sub(
                rb'"(resp|msg|chatcmpl)[_-]', b'"id%d-' % index, build_damaged_stream(rng, events)
            )
            headers = {name: f"{value}{index // 50}" for name, value in rng.choice(CLIENT_HEADERS).items()}
            capture = Capture(
                api=api,
                request_headers=headers,
                request=json.dumps(mutate_json(rng, request, rng.choice((0, 0.03, 0.1)))).encode(),
                chunks=list(enumerate(split_randomly(rng, stream))),
                started_at=1_800_000_000 + 10 * index,
            )
            observations = observer.observe(capture)
            for observation in observations:
                history.add(observation)
            (turn,) = observations[0].turns
            if (turn.response_id or "").startswith(f"id{index}-") and turn.response_id.isprintable():
                assert history.turn(turn.response_id) is not None
    history.index_text(transcripts=False)
    assert history.totals().turns > 150


def generate_script(rng, depth=0):
    """Return random JavaScript and the names of the tools that it calls."""
    name = f"t{rng.randrange(100)}"
    call_like_text = f"tools.{name}(" + "".join(
        rng.choices(["a", " ", "{", "}", "(", ")", "\\\\", "\\'", '\\"', "\\`"], k=4)
    )
    leaves = [
        *(f"{quote}{call_like_text}{quote}" for quote in "'\"`"),
        f"/{call_like_text}[/]\\//g",
        f"1 /* {call_like_text} */",
        f"1 // {call_like_text}\n",
        f"other.tools.{name}()",
        "a / b",
        "a[0] / 2",
        "a++ / 2",
    ]
    if depth > 3 or rng.random() < 0.3:
        return rng.choice(leaves), []
    (left, left_names), (right, right_names) = (
        generate_script(rng, depth + 1),
        generate_script(rng, depth + 1),
    )
    callee = rng.choice([f"tools.{name}", f"tools['{name}']", f"tools?.{name}", f"globalThis.tools . {name}"])
    return rng.choice(
        [
            (f"await {callee}({left}, {right})", [name, *left_names, *right_names]),
            (f"`a ${{{left}}} {call_like_text} ${{{right}}}`", left_names + right_names),
            (f"({left}) / ({right})", left_names + right_names),
            (f"({{a: {left}, b: [{right}]}})", left_names + right_names),
            (f"(() => {{ if ({left}) {right}; return /'/ }})", left_names + right_names),
        ]
    )


def test_find_called_tools_ignores_strings_comments_and_regex_literals():
    for seed_context in iter_seed_contexts(1_000):
        with seed_context as rng:
            script, names = generate_script(rng)
            assert find_called_tools(script) == names, script


def test_find_called_tools_returns_only_names_present_in_random_text():
    fragments = [
        "tools",
        "tools.a(",
        'tools["b"](',
        "?.",
        "${",
        "/*",
        "*/",
        "//",
        "return",
        *"`'\"/\\[](){}.\n\r \u2028$a",
    ]
    for seed_context in iter_seed_contexts(3_000):
        with seed_context as rng:
            script = "".join(rng.choices(fragments, k=rng.randint(0, 30)))
            names = find_called_tools(script)
            assert len(names) <= script.count("tools") and all(name in script for name in names), script


@pytest.mark.parametrize("script", ["tools./a/()", "tools.+(1)", "tools.'a'()", "tools?.(()=>1)"])
def test_find_called_tools_requires_identifier_after_dot(script):
    assert find_called_tools(script) == []


async def run_tunnel(chunks):
    """Feed `chunks` to a tunnel. Return its error message or None, and the data of each channel."""
    data_by_channel, handle_frame = {}, Channel.handle_frame

    class ChunkStream:
        async def receive(self, max_bytes=None):
            await anyio.lowlevel.checkpoint()
            if not chunks:
                raise anyio.EndOfStream
            return chunks.pop(0)

        async def send(self, data):
            pass

    def record_frame(channel, kind, number=0, data=b""):
        handle_frame(channel, kind, number, data)
        data_by_channel[channel.id] = data_by_channel.get(channel.id, b"") + data

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "handle_frame", record_frame)
        try:
            await Tunnel({TunnelService.USAGE: lambda _: anyio.sleep_forever()}, is_host=True).run(
                ChunkStream(), ChunkStream()
            )
        except TunnelError as error:
            return str(error), data_by_channel
    return None, data_by_channel


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tunnel_ignores_chunk_boundaries_and_enforces_window_for_random_frames(anyio_backend):
    def generate_frame(rng):
        kind = rng.choices(range(6), (2, 30, 2, 2, 1, 0.2))[0]
        valid_value = {0: TunnelService.USAGE, 1: rng.choice((0, 1, 9, 65_536, 65_536))}.get(kind, 0)
        value = valid_value if rng.random() < 0.97 else rng.choice((1, 65_537, 2**32 - 1))
        channel = rng.choice((2, 2, 4, 6, 3, 2**32 - 2))
        return struct.pack(">BII", kind, channel, value) + bytes([channel % 256]) * (
            min(value, 65_536) * (kind == 1)
        )

    outcomes = set()
    for seed_context in iter_seed_contexts(200):
        with seed_context as rng:
            data = struct.pack(">BII", 0, 2, TunnelService.USAGE) + b"".join(
                generate_frame(rng) for _ in range(30)
            )
            data = data[: rng.choice((None, rng.randrange(1, len(data))))]
            error_message, data_by_channel = await run_tunnel([data])
            assert (error_message, data_by_channel) == await run_tunnel(
                [*filter(None, split_randomly(rng, data))]
            )
            assert all(
                len(channel_data) <= 256 * 1024 and not channel_data.strip(bytes([channel_id % 256]))
                for channel_id, channel_data in data_by_channel.items()
            )
            outcomes.add(error_message and re.sub(r"\d[\d,]*", "N", error_message))
    assert len(outcomes) == 6, "the seeds must reach a clean end and five different protocol errors"


def test_redaction_finds_secret_at_any_offset_and_across_deltas():
    suffix = "A1" * 30
    prefixes = "sk- sk_live_ rk_live_ xai- xoxa- xoxb- xoxe- xoxp- xoxr- xoxs- ghp_ gho_ ghu_ ghs_ ghr_"
    secrets = [
        prefix + suffix
        for prefix in (
            *prefixes.split(),
            "github_pat_",
            "glpat-",
            "pypi-Ag",
            "hf_",
            "eyJabcdefgh.eyJabcdefgh.",
        )
    ]
    secrets += ["AKIA" + suffix[:16], "ASIA" + suffix[:16], "AIza" + suffix[:35], "npm_" + suffix[:36]]
    secrets += [f"-----BEGIN PRIVATE KEY-----{suffix}-----END PRIVATE KEY-----"]
    for seed_context in iter_seed_contexts(300):
        with seed_context as rng:
            secret = rng.choice(secrets).encode()
            padding = b"." * rng.choice((0, 256 * 1024 - rng.randint(0, 20)))
            assert (
                redact.redact_bytes(padding + secret + b" after")
                == padding + redact.REDACTION_MARKER + b" after"
            )
            deltas = [b'data: {"delta": "%b"}\n\n' % chunk for chunk in split_randomly(rng, secret)]
            assert (
                b"".join(re.findall(rb': "(.*)"', redact.redact_stream(b"".join(deltas))))
                == redact.REDACTION_MARKER
            )


def test_history_stores_request_exactly_when_it_shares_prefix_with_previous(history):
    fragments, request = [b'},{"', b'}, {"', b"},", b"}", b"x" * 200, b"y" * 399], b""
    for index, seed_context in enumerate(iter_seed_contexts(150)):
        with seed_context as rng:
            split_offsets = [match.start() + rng.randint(0, 5) for match in re.finditer(rb"\}", request)]
            prefix_length = rng.choice([len(request), *split_offsets[-8:]]) % 20_000
            request = request[:prefix_length] + b"".join(rng.choices(fragments, k=rng.randint(0, 20)))
            bodies = Bodies(request=request, response=b"{}")
            history.add(Observation(turns=[Turn(response_id=f"r{index}")], bodies=bodies))
            assert history.bodies(f"r{index}").request == request
