"""The boundary of each size and concurrency limit of the hub and the gateway, under a memory limit."""

import gzip
import json
import socket
from compression import zstd
from contextlib import ExitStack, suppress

import aiohttp
import pytest

from ccxray_core import History, Relay
from ccxray_core.relay._capacity import raise_open_file_limit
from ccxray_core.testing import FakeProvider, Step
from gateway_requests import build_request_body, get_refusal_code
from policies import KEY
from polling import wait_until
from servers import KINDS, Server, install_budget, read_balance, read_stored_turns, read_until_eof, run_server

MIB = 2**20
BODY_LIMITS = {"hub": 64 * MIB, "gateway": 32 * MIB}
# 768 MiB of data, which includes the thread stacks.
MEMORY_LIMIT_OPTION = "-d 786432"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def provider():
    with FakeProvider(input_tokens=1_000) as fake_provider:
        install_budget(fake_provider)
        yield fake_provider


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def server(kind, provider):
    """Run a server, and check after the test that it still responds and has logged nothing."""
    with run_server(kind, provider, limits=MEMORY_LIMIT_OPTION) as running_server:
        yield running_server
        wait_until(running_server.is_healthy)
        assert running_server.stop() == ""


def read_status_code(connection):
    with connection, connection.makefile("rb") as reader:
        return int(reader.readline().split()[1])


def build_body(size_bytes):
    padding_length = size_bytes - len(json.dumps(build_request_body(input="")))
    return json.dumps(build_request_body(input="x" * padding_length)).encode()


@pytest.mark.subprocess
def test_body_at_size_limit_is_forwarded_and_larger_body_is_rejected(server, kind, provider):
    assert read_status_code(server.open(b"", length=BODY_LIMITS[kind] + 1)) == 413
    with server.open(b"", headers="transfer-encoding: chunked\r\n") as chunked_connection:
        for _ in range(BODY_LIMITS[kind] // MIB + 1):
            chunked_connection.sendall(b"100000\r\n%b\r\n" % bytes(MIB))
        assert read_status_code(chunked_connection) == 413
    assert provider.received == []
    assert "response.completed" in server.post(content=build_body(BODY_LIMITS[kind])).text


@pytest.mark.subprocess
def test_server_survives_compression_bomb_deep_nesting_and_large_headers(server, kind, provider):
    def post_body(content, **headers):
        return server.post(content=content, headers=headers).status_code

    # The hub forwards a body that it cannot decode, so the 400 comes from the provider.
    for encoding, compress in (("zstd", zstd.compress), ("gzip", gzip.compress)):
        compression_bomb = compress(bytes(16 * MIB)) * 256
        assert post_body(compression_bomb, **{"content-encoding": encoding}) == (
            400 if kind == "hub" else 413
        )
    for nested_json in (b"[" * MIB, b'{"input":' * MIB):
        assert post_body(nested_json) == (200 if kind == "hub" else 400)
    assert read_status_code(server.open(headers=f"x-long: {'x' * 60_000}\r\n")) == 200
    assert read_status_code(server.open(headers=f"x-long: {'x' * 66_000}\r\n")) == 400
    assert read_status_code(server.open(headers="".join(f"x-{index}: 1\r\n" for index in range(129)))) == 400


@pytest.mark.subprocess
def test_request_is_rejected_when_concurrent_bodies_exceed_one_gibibyte(server, kind):
    with ExitStack() as stack:
        size_bytes = BODY_LIMITS[kind]
        for _ in range(1024 * MIB // size_bytes):
            connection = stack.enter_context(
                server.open(b"", length=size_bytes, headers="expect: 100-continue\r\n")
            )
            assert b" 100 " in connection.recv(100)
        response = server.post()
        assert (response.status_code, get_refusal_code(response)) == (
            503,
            None if kind == "hub" else "gateway_busy",
        )


@pytest.mark.subprocess
def test_request_is_rejected_when_1024_requests_are_open(server):
    raise_open_file_limit()
    with ExitStack() as stack:
        expect_header = "expect: 100-continue\r\n"
        connections = [
            stack.enter_context(server.open(b"", length=9, headers=expect_header)) for _ in range(1_024)
        ]
        assert all(b" 100 " in connection.recv(100) for connection in connections)
        assert "the limit of 1,024 concurrent requests is reached" in server.post().text


@pytest.mark.subprocess
def test_gateway_aborts_oversized_event_and_marks_hold_uncertain(provider):
    provider.play([Step(events=[{"type": "keepalive", "filler": "x" * 33 * MIB}])])
    with run_server("gateway", provider, limits=MEMORY_LIMIT_OPTION) as server:
        assert "over the limit of 33,554,432 bytes" in server.post().text
        assert read_balance() == (0, 0, 2_000)


@pytest.mark.subprocess
def test_hub_forwards_and_records_response_larger_than_memory_limit(provider):
    provider.play([Step(events=[{"type": "keepalive", "filler": "x" * MIB}] * 400)])
    with run_server("hub", provider, limits="-d 307200") as server, server.open() as connection:
        assert sum(map(len, iter(lambda: connection.recv(MIB), b""))) > 400 * MIB
        assert server.stop() == ""
    assert [turn["output_tokens"] for turn in read_stored_turns().values()] == [50]


@pytest.mark.anyio
@pytest.mark.subprocess
async def test_hub_closes_websocket_when_message_exceeds_limit(provider):
    with run_server("hub", provider, limits=MEMORY_LIMIT_OPTION) as server:
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{server.base_url}/responses") as websocket,
        ):
            with suppress(ConnectionError):
                await websocket.send_str("x" * (64 * MIB + 1))
            assert (await websocket.receive(60)).type in (aiohttp.WSMsgType.CLOSE, aiohttp.WSMsgType.CLOSED)
        assert server.is_healthy()
    assert len(provider.generations) == 1


def wrap_relay(relay):
    """Return a `Server` for an in-process relay, to send it raw requests."""
    server = Server(None)
    server.base_url, server.token = f"{relay.url}/v1", KEY
    return server


def test_relay_streams_upload_and_records_nothing_when_it_is_incomplete():
    observations, body = [], build_body(MIB)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Relay(origin, on_observation=observations.append) as relay:
            with wrap_relay(relay).open(body[:1_000], length=len(body)):
                upstream, received_bytes = listener.accept()[0], b""
                upstream.settimeout(60)
                while not received_bytes.endswith(body[:1_000]):
                    received_bytes += upstream.recv(MIB)
            assert b"content-length: 1048576\r\n" in received_bytes.lower()
            assert read_until_eof(upstream) == b""
    assert observations == []


def test_relay_records_complete_body_of_streamed_upload(provider):
    body = json.dumps(build_request_body(input=" ".join(map(str, range(500_000))))).encode()
    with History.open() as history:
        with Relay(provider.url, on_observation=history.add) as relay:
            assert b"response.completed" in read_until_eof(wrap_relay(relay).open(body))
        assert history.bodies(provider.bill[0].response_id).request == body
    assert provider.generations[0].body == json.loads(body)


def test_relay_rejects_upload_that_times_out(provider, monkeypatch):
    monkeypatch.setattr("ccxray_core.relay._inbound._UPLOAD_TIMEOUT_SECONDS", 0.2)
    with Relay(provider.url) as relay:
        assert read_status_code(wrap_relay(relay).open(b"{", length=1_000)) == 400
    assert provider.bill == []


def test_relay_delivers_response_that_precedes_end_of_upload(caplog):
    observations, body = [], build_body(4 * MIB)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Relay(origin, on_observation=observations.append) as relay:
            client = wrap_relay(relay).open(body[:1_000], length=len(body))
            with listener.accept()[0] as upstream:
                upstream.recv(MIB)
                upstream.sendall(b"HTTP/1.1 429 Wait\r\ncontent-length: 2\r\n\r\n{}")
                client.recv(1, socket.MSG_PEEK)
                client.sendall(body[1_000:])
                assert read_status_code(client) == 429
    assert [(len(observation.rate_limited), len(observation.turns)) for observation in observations] == [
        (1, 0)
    ]
    assert caplog.records == []
