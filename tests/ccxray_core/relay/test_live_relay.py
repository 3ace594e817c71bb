"""The pass-through relay: what it forwards over HTTP and WebSocket, and what it records."""

import gzip
import json
import socket
import threading
import zlib
from compression import zstd
from contextlib import asynccontextmanager, suppress

import aiohttp
import anthropic
import anyio
import httpx
import pytest
from aiohttp import web
from anthropic.types import RawMessageStreamEvent
from anyio.streams.tls import TLSStream
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from ccxray_core import Relay, Usage
from ccxray_core.hub import Hub
from ccxray_core.relay import RecorderHandle, open_recorder, serve_http
from ccxray_core.testing import FakeProvider, Step, call, say, think
from ccxray_core.wire import Capture, SSEParser, encode_event
from corporate_ca import CorporateAuthority
from gateway_requests import build_request_body, create_client
from polling import wait_until

pytestmark = pytest.mark.slow

OUTPUT_ITEMS = [
    think("Hm."),
    say("A reply of more than one delta."),
    call("Skill", {"skill": "a-long-skill-name"}),
]
MESSAGES_REQUEST = {
    "model": "claude-opus-5-6",
    "max_tokens": 99,
    "messages": [{"role": "user", "content": "Hello"}],
}
CODEX_HEADERS = {"originator": "codex_exec", "session-id": "s1"}
TERMINAL_EVENT = {
    "type": "response.completed",
    "response": {"id": "r", "usage": {"input_tokens": 7, "output_tokens": 3}},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def provider():
    with FakeProvider(input_tokens=1_000) as fake_provider:
        yield fake_provider


@pytest.fixture
def observations():
    return []


@pytest.fixture
def relay(provider, observations):
    with Relay(provider.url, on_observation=observations.append) as running_relay:
        yield running_relay


@pytest.fixture
def client(relay):
    with create_client(relay.url, "dummy") as http_client:
        yield http_client


def wait_for_turns(observations, count):
    """Wait for `count` turns, because a turn is recorded after its response, and return all turns."""
    wait_until(lambda: sum(len(observation.turns) for observation in observations) >= count)
    return [turn for observation in observations for turn in observation.turns]


def test_fake_provider_events_are_valid_for_anthropic_sdk(provider):
    provider.play([Step(OUTPUT_ITEMS, cached_tokens=900, cache_write_tokens=40)] * 3)
    with create_client(provider.url, "dummy") as http_client:
        for event in SSEParser().feed(
            http_client.post("/v1/messages", json={**MESSAGES_REQUEST, "stream": True}).content
        ):
            assert TypeAdapter(RawMessageStreamEvent).validate_json(event.data).type == event.name
        buffered_message = anthropic.types.Message.model_validate(
            http_client.post("/v1/messages", json=MESSAGES_REQUEST).json()
        )
    with (
        anthropic.Anthropic(base_url=provider.url, api_key="dummy") as sdk,
        sdk.messages.stream(**MESSAGES_REQUEST) as stream,
    ):
        streamed_message = stream.get_final_message()
    assert (streamed_message.usage, streamed_message.content[2].input) == (
        buffered_message.usage,
        {"skill": "a-long-skill-name"},
    )


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_relay_records_provider_usage_and_counts_cached_input_once(
    provider, client, observations, path, stream
):
    provider.play([Step(OUTPUT_ITEMS, cached_tokens=900, reasoning_tokens=20)])
    response = client.post(path, json={**MESSAGES_REQUEST, "stream": stream})
    (turn,) = wait_for_turns(observations, 1)
    usage = turn.usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.context_tokens) == (100, 900, 1_000)
    assert (usage.output_tokens, usage.reasoning_tokens, turn.status) == (50, 20, "completed")
    assert (turn.response_id, turn.request_id) == (provider.bill[0].response_id, f"req_{turn.response_id}")
    assert [tool.skill for tool in turn.tool_calls] == ["a-long-skill-name"]
    assert (turn.first_token_seconds is not None, turn.unknown_events) == (stream, 0)
    bodies = observations[0].bodies
    assert (bodies.request, bodies.response) == (response.request.content, response.content)
    assert bodies.timeline[-1][1] == len(response.content)
    assert "dummy" not in str(dict(bodies.request_headers))


def test_relay_forwards_token_counts_and_startup_calls_without_recording_turns(provider, observations):
    provider.pages["/v1/models"] = {"data": [], "usage": {"input_tokens": 1, "output_tokens": 1}}
    quota_probe = {**MESSAGES_REQUEST, "max_tokens": 1, "messages": [{"role": "user", "content": "quota"}]}
    with (
        Relay(provider.url, on_observation=observations.append) as relay,
        create_client(relay.url, "dummy") as client,
    ):
        assert client.get("/v1/models").json()["data"] == []
        assert client.head("/").status_code == 404
        for path in ("/v1/messages/count_tokens", "/v1/responses/input_tokens"):
            assert client.post(path, json={"model": "m"}).json()["input_tokens"] == 1_000
        assert client.post(
            "/v1/messages", json=quota_probe, headers={"user-agent": "claude-cli/2.1"}
        ).is_success
    assert not observations


def test_relay_forwards_and_counts_unknown_events(provider, client, observations):
    provider.play([Step(events=[{"type": "response.from_the_future"}, {"note": 1, "type": "ping"}])])
    assert b"from_the_future" in client.post("/v1/responses", json=build_request_body()).content
    assert wait_for_turns(observations, 1)[0].unknown_events == 1


def test_relay_forwards_429_and_records_rate_limit_without_turn(provider, client, observations):
    provider.play([Step(status=429, headers={"retry-after": "3"})])
    response = client.post("/v1/responses", json=build_request_body(), headers=CODEX_HEADERS)
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")
    (observation,) = wait_until(lambda: observations)
    assert ([session_id for session_id, _ in observation.rate_limited], observation.turns) == (["s1"], ())


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_relay_decodes_compressed_request_and_forwards_corrupt_one(client, observations, encoding, compress):
    body, headers = (
        json.dumps(build_request_body(instructions="Be brief.")).encode(),
        {"content-encoding": encoding},
    )
    corrupt_response = client.post("/v1/responses", content=compress(body)[:-5], headers=headers)
    assert (corrupt_response.status_code, f"not valid {encoding}" in corrupt_response.text) == (400, True)
    client.post("/v1/responses", content=compress(body), headers=headers)
    (turn,) = wait_for_turns(observations, 1)
    assert (turn.prompt.system, observations[0].bodies.request) == ("Be brief.", body)


def test_relay_records_turn_and_cancels_request_when_client_disconnects(provider, client, observations):
    provider.play([Step(until=threading.Event(), cached_tokens=900)])
    with client.stream("POST", "/v1/messages", json={**MESSAGES_REQUEST, "stream": True}) as response:
        next(response.iter_raw())
    (turn,) = wait_for_turns(observations, 1)
    assert (turn.status, turn.usage.context_tokens) == (None, 1_000)


def test_relay_records_usage_of_response_that_ends_just_after_disconnect(provider, client, observations):
    provider.play([Step(delay_seconds=0.2)])
    with client.stream("POST", "/v1/responses", json=build_request_body()) as response:
        next(response.iter_raw())
    assert wait_for_turns(observations, 1)[0].usage.output_tokens == 50


def test_relay_returns_502_when_provider_is_unreachable(observations):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with (
            Relay(origin, on_observation=observations.append) as relay,
            create_client(relay.url, "dummy") as client,
        ):
            assert (
                client.post("/v1/responses", json=build_request_body(), headers=CODEX_HEADERS).status_code
                == 502
            )
    assert not observations


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("zstd", lambda data: zstd.compress(data[:9]) + zstd.compress(data[9:])),
    ],
)
async def test_relay_preserves_bodies_and_headers_in_both_directions(observations, encoding, compress):
    provider_requests, compressed_body = [], compress(encode_event(TERMINAL_EVENT))

    async def handle_request(request):
        provider_requests.append((request.raw_path, dict(request.headers), await request.read()))
        # There is no `content-type`, as in ChatGPT's streams.
        headers = [("content-encoding", encoding), ("set-cookie", "a=1"), ("set-cookie", "b=2")]
        return web.Response(body=compressed_body, headers=headers)

    request_headers = {
        "accept-encoding": "gzip, deflate, br, zstd",
        "anthropic-beta": "a,b",
        "x-custom": "é".encode() * 9_000,
    }
    async with (
        serve_http(handle_request) as port,
        Relay(f"http://127.0.0.1:{port}/base/", on_observation=observations.append) as relay,
        httpx.AsyncClient(verify=False, trust_env=False) as client,
        client.stream(
            "POST", f"{relay.url}/v1/responses?a=%2F+b", content=b'{ "a" : 1 }', headers=request_headers
        ) as response,
    ):
        assert b"".join([chunk async for chunk in response.aiter_raw()]) == compressed_body
    assert (response.headers["content-encoding"], response.headers.get_list("set-cookie")) == (
        encoding,
        ["a=1", "b=2"],
    )
    ((path, headers, body),) = provider_requests
    assert (path, body) == ("/base/v1/responses?a=%2F+b", b'{ "a" : 1 }')
    expected_headers = dict(response.request.headers) | {
        "host": f"127.0.0.1:{port}",
        "accept-encoding": "gzip, deflate, zstd",
    }
    del expected_headers["connection"]
    assert {name.lower(): value for name, value in headers.items()} == expected_headers
    assert observations[0].turns[0].usage == Usage(input_tokens=7, output_tokens=3)


@asynccontextmanager
async def connect_websocket(base_url):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{base_url}/responses", headers=CODEX_HEADERS) as websocket,
    ):
        yield websocket


async def create_response(websocket, **fields):
    await websocket.send_json({"type": "response.create", "model": "m", **fields})
    events = [await websocket.receive_json()]
    while events[-1]["type"] not in ("response.completed", "error"):
        events.append(await websocket.receive_json())
    return events


@pytest.mark.anyio
async def test_websocket_records_two_turns_and_rate_limit_but_not_prewarm(provider, observations):
    window = {"used_percent": 12.5, "window_minutes": 300, "reset_at": 4_000_000_000}
    rate_limit_event = {"type": "codex.rate_limits", "plan_type": "plus", "rate_limits": {"primary": window}}
    provider.play(
        [Step([call("exec_command", {"cmd": "ls"})]), Step(events=[rate_limit_event]), Step(status=429)]
    )
    environment_message = {
        "role": "user",
        "content": "<environment_context><cwd>/a &amp; b</cwd></environment_context>",
    }
    async with (
        Relay(provider.url, on_observation=observations.append) as relay,
        connect_websocket(f"{relay.url}/v1") as websocket,
    ):
        prewarm_events = await create_response(
            websocket, generate=False, instructions="Be brief.", input=[environment_message]
        )
        first_events = await create_response(
            websocket, previous_response_id=prewarm_events[0]["response"]["id"], input="Hello"
        )
        for event in first_events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        call_id = first_events[-1]["response"]["output"][0]["call_id"]
        result = {
            "type": "function_call_output",
            "call_id": call_id,
            "output": "Process exited with code 2\nOutput:\n",
        }
        await create_response(
            websocket, previous_response_id=first_events[0]["response"]["id"], input=[result]
        )
        assert (await create_response(websocket))[-1]["status"] == 429
    first_observation, second_observation, rate_limited_observation = observations
    assert [turn.response_id for turn in wait_for_turns(observations, 2)] == [
        charge.response_id for charge in provider.bill
    ]
    assert {(turn.prompt.system, turn.cwd) for turn in wait_for_turns(observations, 2)} == {
        ("Be brief.", "/a & b")
    }
    assert [
        json.loads(event.data) for event in SSEParser().feed(first_observation.bodies.response)
    ] == first_events
    assert [(result.call_id, result.failures) for result in second_observation.results] == [(call_id, 1)]
    assert [
        (quota.window_minutes, quota.used_percent, quota.plan) for quota in second_observation.quotas
    ] == [(300, 12.5, "plus")]
    assert (len(rate_limited_observation.rate_limited), rate_limited_observation.turns) == (1, ())


@pytest.mark.anyio
@pytest.mark.parametrize("step", [Step(until=threading.Event()), Step(fault="cut"), Step(fault="eof")])
async def test_websocket_records_incomplete_turn_when_either_side_closes(provider, observations, step):
    provider.play([step])
    async with (
        Relay(provider.url, on_observation=observations.append) as relay,
        connect_websocket(f"{relay.url}/v1") as websocket,
    ):
        await websocket.send_json({"type": "response.create", "model": "m"})
        await websocket.receive_json()
        if step.fault:
            with anyio.fail_after(20):
                assert "response.completed" not in [message.json()["type"] async for message in websocket]
    assert [(turn.response_id, turn.usage) for turn in wait_for_turns(observations, 1)] == [
        ("resp_000001", None)
    ]


def test_relay_forwards_rejected_handshake_with_its_body(provider, client, observations):
    provider.websocket_status = 429
    upgrade_headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    response = client.get("/v1/responses", headers=upgrade_headers)
    assert (response.status_code, "as scripted" in response.json()["error"]["message"]) == (429, True)
    assert [
        (len(observation.rate_limited), observation.turns) for observation in wait_until(lambda: observations)
    ] == [(1, ())]


def test_blocked_recorder_does_not_delay_responses(provider):
    unblock_event, callback_results = threading.Event(), []
    with Relay(provider.url, on_turn=lambda turn: callback_results.append(unblock_event.wait(60))) as relay:
        with create_client(relay.url, "dummy") as client:
            assert all(client.post("/v1/responses", json=build_request_body()).is_success for _ in range(5))
        assert not callback_results
        unblock_event.set()
    assert callback_results == [True] * 5


@pytest.mark.anyio
async def test_recorder_backlog_drops_bodies_then_turns_and_warns_once(observations):
    unblock_event, warnings = threading.Event(), []
    capture = Capture(api="responses", request=b" " * 100_000, chunks=[(0, encode_event(TERMINAL_EVENT))])
    async with open_recorder(max_backlog_bytes=1_000_000) as recorder:
        recorder_handle = RecorderHandle(
            recorder,
            lambda observation: unblock_event.wait(60) and observations.append(observation),
            warnings.append,
        )
        for _ in range(20):
            recorder_handle.submit_capture(capture)
        unblock_event.set()
    assert len(wait_for_turns(observations, 9)) == 9
    assert (observations[1].bodies is None, observations[-1].bodies is None) == (True, False)
    assert len(warnings) == 1


@pytest.mark.anyio
async def test_recorder_continues_when_warning_callback_raises(observations):
    def raise_error(_argument):
        raise RuntimeError("the callback failed")

    capture = Capture(api="responses", request=b"{}", chunks=[(0, encode_event(TERMINAL_EVENT))])
    async with open_recorder() as recorder:
        RecorderHandle(recorder, raise_error, raise_error).submit_capture(capture)
        RecorderHandle(recorder, observations.append).submit_capture(capture)
    assert [turn.response_id for observation in observations for turn in observation.turns] == ["r"]


@pytest.mark.anyio
async def test_hub_uses_https_proxy_and_extra_ca_for_http_and_websocket(provider, home, monkeypatch):
    authority, connect_requests = CorporateAuthority(home), []
    port = httpx.URL(provider.url).port

    async def copy_stream(source, sink):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for chunk in source:
                await sink.send(chunk)

    async def serve_tunnel(client_stream):
        async with (
            client_stream,
            await anyio.connect_tcp("127.0.0.1", port) as provider_stream,
            anyio.create_task_group() as tasks,
        ):
            connect_requests.append((await client_stream.receive()).split()[:2])
            await client_stream.send(b"HTTP/1.1 200 OK\r\n\r\n")
            tls_stream = await TLSStream.wrap(
                client_stream,
                server_side=True,
                ssl_context=authority.server_context,
                standard_compatible=False,
            )
            tasks.start_soon(copy_stream, provider_stream, tls_stream)
            await copy_stream(tls_stream, provider_stream)
            tasks.cancel_scope.cancel()

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as proxy,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(proxy.serve, serve_tunnel)
        for name in ("https_proxy", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(
            "HTTPS_PROXY", f"http://127.0.0.1:{proxy.extra(anyio.abc.SocketAttribute.local_port)}"
        )
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(authority.ca_file))
        # The fake provider has no TLS, so only the proxy can make this URL work.
        environment = {"OPENAI_BASE_URL": f"https://localhost:{port}/v1"}
        async with Hub(port=0, home=home / "ccxray", environment=environment) as hub:
            async with httpx.AsyncClient(verify=False, trust_env=False) as client:
                assert (
                    await client.post(f"{hub.base_urls['codex']}/responses", json=build_request_body())
                ).is_success
            async with connect_websocket(hub.base_urls["codex"]) as websocket:
                await create_response(websocket)
        tasks.cancel_scope.cancel()
    assert connect_requests == [[b"CONNECT", f"localhost:{port}".encode()]] * 2
    assert len(provider.bill) == 2


def test_relay_forwards_oversized_response_and_records_usage_without_bodies(provider, client, observations):
    padding_event = {"type": "response.output_text.delta", "delta": "x" * 100_000}
    provider.play([Step(events=[padding_event] * 700)])
    assert len(client.post("/v1/responses", json=build_request_body()).content) > 70_000_000
    (turn,) = wait_for_turns(observations, 1)
    assert (turn.response_id, turn.usage.output_tokens, observations[0].bodies) == ("resp_000001", 50, None)
