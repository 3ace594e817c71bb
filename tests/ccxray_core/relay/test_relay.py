"""The `Relay` service, and the fake provider that the other tests depend on."""

import json
import socket
from datetime import UTC, datetime

import httpx
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from ccxray_core import Relay
from ccxray_core.testing import FakeProvider, Step, call, run_shell, say, think
from ccxray_core.wire import SSEParser
from gateway_requests import build_request_body, create_client
from policies import KEY
from polling import wait_until

OUTPUT_ITEMS = [
    think("Hm."),
    say("A reply of more than one delta."),
    call("f", {"a": 1}, "ns"),
    run_shell("ls"),
]


def send_request(url, headers=None, **fields):
    with create_client(url, KEY) as client:
        return client.post("/v1/responses", json=build_request_body(**fields), headers=headers)


@pytest.mark.parametrize(
    "step", [Step(OUTPUT_ITEMS), Step(output_tokens=99), Step(fault="failed"), Step(fault="no_usage")]
)
@pytest.mark.slow
def test_fake_provider_events_are_valid_for_openai_sdk(provider, step):
    provider.play([step, step])
    events = SSEParser().feed(send_request(provider.url, max_output_tokens=60).content)
    for event in events:
        assert TypeAdapter(ResponseStreamEvent).validate_json(event.data).type == event.name
    buffered_response = Response.model_validate(
        send_request(provider.url, stream=False, max_output_tokens=60).json()
    )
    assert events[-1].name == f"response.{buffered_response.status}"


def test_fake_provider_uses_configured_date(provider):
    provider.date = datetime(2031, 5, 6, 7, 8, 9, tzinfo=UTC)
    assert send_request(provider.url).headers["date"] == "Tue, 06 May 2031 07:08:09 GMT"
    assert provider.billed_tokens(provider.date.date()) == 1_050


def test_relay_forwards_response_unchanged_and_reports_turn(provider, clock):
    turns = []
    provider.play([Step(OUTPUT_ITEMS, cached_tokens=400)])
    codex_headers = {"session-id": "s1", "x-codex-turn-metadata": json.dumps({"thread_source": "subagent"})}
    with FakeProvider(
        [Step(OUTPUT_ITEMS, cached_tokens=400)], input_tokens=1_000, clock=clock
    ) as identical_provider:
        direct_response = send_request(identical_provider.url)
    with Relay(provider.url, on_turn=turns.append) as relay:
        relayed_response = send_request(relay.url, codex_headers)
    assert relayed_response.content == direct_response.content
    assert relayed_response.headers["x-request-id"] == direct_response.headers["x-request-id"]
    (turn,) = turns
    assert (turn.agent, turn.session_id, turn.role) == ("codex", "s1", "subagent")
    assert (turn.usage.input_tokens, turn.usage.cache_read_tokens) == (600, 400)
    assert [tool_call.name for tool_call in turn.tool_calls] == ["f", "exec"]


def test_relay_delivers_response_when_callback_raises(provider, caplog):
    with Relay(provider.url, on_turn=lambda turn: 1 / 0) as relay:
        assert b"response.completed" in send_request(relay.url).content
    assert "not recorded" in caplog.text


def test_relay_closes_client_connection_when_stream_is_truncated(provider):
    turns = []
    provider.play([Step(fault="cut")])
    with Relay(provider.url, on_turn=turns.append) as relay, pytest.raises(httpx.RemoteProtocolError):
        send_request(relay.url)
    assert (turns[0].status, turns[0].usage) == (None, None)


def test_relay_rejects_request_without_token(provider):
    with Relay(provider.url) as relay:
        assert send_request(relay.url.rpartition("/")[0]).status_code == 401
    assert not provider.received


def test_relay_rejects_malformed_http_without_traceback(provider, caplog, capfd):
    with (
        Relay(provider.url) as relay,
        socket.create_connection(("127.0.0.1", httpx.URL(relay.url).port)) as connection,
    ):
        connection.sendall(b"\x00\x01 malformed\r\n\r\n")
        assert b" 400 " in wait_until(lambda: connection.recv(100))
    assert not caplog.text
    assert not capfd.readouterr().err
