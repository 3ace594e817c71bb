"""Request interception: holding a request until the user edits, forwards or rejects it."""

import json
import signal
import subprocess
import sys
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import aiohttp
import anyio
import httpx
import pytest

from agent_clis import CCXRAY, assert_equal, run_in_namespace
from agent_setup import (
    TASK,
    build_custom_provider_settings,
    classify_grok_request,
    set_up_claude,
    set_up_codex,
    set_up_grok,
)
from ccxray_core import History, RecordError
from ccxray_core.hub import EVERY_SESSION, Hub
from ccxray_core.testing import call
from ccxray_core.wire import MAX_BODY_BYTES
from codexbudget import Budget
from gateway_requests import build_request_body, create_client, get_refusal_code, post_request
from policies import KEY, build_policy_text, get_pool_usage
from polling import wait_until
from processes import build_user_environment, start_codex_api

CODEX_HEADERS = {"originator": "codex_exec", "session-id": "s1"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def run_in_thread():
    with ThreadPoolExecutor(80) as executor:
        yield executor.submit


def send_request(hub, headers=CODEX_HEADERS, **options):
    with create_client(hub.base_urls["codex"], KEY) as client:
        return client.post("/responses", headers=headers, **(options or {"json": build_request_body()}))


def build_edited_body(held_request, **fields):
    return json.dumps(json.loads(held_request.body) | fields, indent=2).encode()


def wait_for_bodies(response_id):
    with History.open() as history:
        wait_until(lambda: any(turn["response_id"] == response_id for turn in history.turns()))
        return history.bodies(response_id)


def test_held_request_is_sent_unchanged_only_after_forward(hub, armed_intercepts, provider, run_in_thread):
    response_future = run_in_thread(send_request, hub)
    held_request = armed_intercepts.wait(20)
    assert (
        held_request.session_id,
        held_request.agent,
        held_request.transport,
        held_request.is_budgeted,
    ) == ("s1", "codex", "http", False)
    assert json.loads(held_request.body) == build_request_body()
    assert KEY not in json.dumps(held_request.to_json())
    assert provider.received == []
    armed_intercepts.forward(held_request.id, build_edited_body(held_request))
    assert "response.completed" in response_future.result().text
    assert provider.generations[0].headers["content-length"] == str(len(held_request.body))
    assert wait_for_bodies(provider.bill[0].response_id).original_request is None
    with pytest.raises(RecordError, match="not held any more"):
        armed_intercepts.forward(held_request.id)


def test_edit_of_compressed_request_is_sent_and_both_versions_are_recorded(
    hub, armed_intercepts, provider, run_in_thread
):
    compressed_body = zstd.compress(json.dumps(build_request_body(input=f"My key is {KEY}")).encode())
    response_future = run_in_thread(
        send_request, hub, CODEX_HEADERS | {"content-encoding": "zstd"}, content=compressed_body
    )
    held_request = armed_intercepts.wait(20)
    armed_intercepts.forward(
        held_request.id, b"\xef\xbb\xbf" + build_edited_body(held_request, input="Edited")
    )
    assert response_future.result().status_code == 200
    assert [request.body["input"] for request in provider.generations] == ["Edited"]
    bodies = wait_for_bodies(provider.bill[0].response_id)
    assert json.loads(bodies.request)["input"] == "Edited"
    assert json.loads(bodies.original_request)["input"] == "My key is [redacted]"


@pytest.mark.parametrize(
    ("edited_body", "expected_message"),
    [
        (b"{", "not valid JSON"),
        (b"", "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b'{"stream": true, "a": 1, "a": 2}', "repeated"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"stream": false}', 'changes "stream"'),
    ],
    ids=range(6),
)
def test_request_stays_held_after_invalid_edit(
    hub, armed_intercepts, provider, run_in_thread, edited_body, expected_message
):
    response_future = run_in_thread(send_request, hub)
    held_request = armed_intercepts.wait(20)
    with pytest.raises(RecordError, match=expected_message):
        armed_intercepts.forward(held_request.id, edited_body)
    armed_intercepts.reject(held_request.id, "Not\x1b[31m now")
    assert response_future.result().status_code == 400
    assert (
        "now. Nothing was sent." in response_future.result().text
        and "\x1b" not in response_future.result().text
    )
    assert provider.received == []


def test_held_request_is_rejected_at_timeout(hub, armed_intercepts, provider):
    armed_intercepts.arm("s1", 1)
    assert "held in ccxray for 1 s with no decision" in send_request(hub).text
    assert (provider.received, armed_intercepts.held()) == ([], [])


@pytest.mark.parametrize(
    ("session_id", "timeout_seconds"), [("", 5), ("a\nb", 5), ("s", 0), ("s", 241), ("s", float("nan"))]
)
def test_arm_rejects_invalid_session_id_or_timeout(hub, session_id, timeout_seconds):
    with pytest.raises(RecordError):
        hub.intercepts.arm(session_id, timeout_seconds)
    assert hub.intercepts.armed() == {}


def test_requests_of_unarmed_sessions_are_not_held(hub, armed_intercepts):
    assert send_request(hub, CODEX_HEADERS | {"session-id": "s2"}).status_code == 200
    assert send_request(hub, {}).status_code == 200
    armed_intercepts.disarm("s1")
    assert send_request(hub).status_code == 200


def test_undecodable_body_is_rejected_only_in_armed_session(hub, armed_intercepts):
    unknown_encoding = {"content-encoding": "br"}
    assert "armed in ccxray" in send_request(hub, CODEX_HEADERS | unknown_encoding, content=b"?").text
    assert "Bad request" in send_request(hub, unknown_encoding, content=b"?").text


def test_held_request_is_removed_when_client_disconnects(hub, armed_intercepts, provider):
    with pytest.raises(httpx.ReadTimeout):
        send_request(hub, json=build_request_body(), timeout=httpx.Timeout(20, read=0.5))
    wait_until(lambda: armed_intercepts.revision == 3)
    assert (armed_intercepts.held(), provider.received) == ([], [])


@pytest.mark.slow
def test_request_is_rejected_when_held_request_limit_is_reached(
    hub, armed_intercepts, provider, run_in_thread
):
    response_futures = [run_in_thread(send_request, hub) for _ in range(64)]
    wait_until(lambda: len(armed_intercepts.held()) == 64)
    assert "too many requests" in send_request(hub).text
    for held_request in armed_intercepts.held():
        armed_intercepts.reject(held_request.id)
    assert {response_future.result().status_code for response_future in response_futures} == {400}
    assert provider.received == []


def test_launch_token_cannot_call_intercept_rpc_or_read_status(hub, armed_intercepts, provider):
    origin, token, *_ = hub.base_urls["claude"].rsplit("/", 2)
    with create_client(origin, token) as client:
        assert client.post("/intercept/ask").status_code == 401
        assert client.get("/status.json").status_code == 401
        assert client.post(f"/{token}/intercept/ask").status_code == 404


@pytest.mark.anyio
async def test_websocket_stays_open_while_message_is_held_edited_or_rejected(hub, armed_intercepts, provider):
    async def send_message(text, **fields):
        await websocket.send_json({"type": "response.create", **build_request_body(input=text), **fields})

    async def receive_terminal_event():
        while (event := await websocket.receive_json())["type"] not in (
            "response.completed",
            "response.failed",
        ):
            pass
        return event

    url, headers = f"{hub.base_urls['codex']}/responses", CODEX_HEADERS | {"authorization": f"Bearer {KEY}"}
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(url, headers=headers, autoping=False) as websocket,
    ):
        await send_message([], generate=False)
        await receive_terminal_event()
        await send_message("First", stream_id="a")
        held_request = await anyio.to_thread.run_sync(armed_intercepts.wait, 20)
        assert held_request.transport == "websocket"
        await websocket.ping(b"there?")
        assert (await websocket.receive(20)).data == b"there?"
        armed_intercepts.reject(held_request.id)
        failed_event = await receive_terminal_event()
        assert (failed_event["stream_id"], failed_event["response"]["error"]["code"]) == (
            "a",
            "invalid_prompt",
        )

        await send_message("Second")
        held_request = await anyio.to_thread.run_sync(armed_intercepts.wait, 20)
        armed_intercepts.forward(held_request.id, build_edited_body(held_request, input="Edited"))
        bodies = wait_for_bodies((await receive_terminal_event())["response"]["id"])
        assert [json.loads(body)["input"] for body in (bodies.original_request, bodies.request)] == [
            "Second",
            "Edited",
        ]

        await send_message("Abandoned")
        await anyio.to_thread.run_sync(armed_intercepts.wait, 20)
    wait_until(lambda: not armed_intercepts.held())
    assert [request.body["input"] for request in provider.generations] == ["Edited"]


@pytest.fixture
def recording_gateway(home, provider, clock):
    with closing(
        Budget.create(home / "state", build_policy_text(provider.base_url), clock=clock, history=True)
    ) as budget:
        budget.installation.keys.set("openai", KEY)
        with budget.gateway(record=True) as running_gateway:
            yield running_gateway


def test_edited_request_must_pass_budget_gate(recording_gateway, armed_intercepts, provider, run_in_thread):
    def review_request(**fields):
        response_future = run_in_thread(post_request, recording_gateway, headers=CODEX_HEADERS)
        held_request = armed_intercepts.wait(20)
        assert held_request.is_budgeted and recording_gateway.token not in str(held_request.headers)
        assert (provider.received, get_pool_usage(recording_gateway.budget).reserved) == ([], 0)
        if fields:
            armed_intercepts.forward(held_request.id, build_edited_body(held_request, **fields))
        else:
            armed_intercepts.reject(held_request.id)
        return response_future.result()

    assert get_refusal_code(review_request()) == "intercepted"
    assert get_refusal_code(review_request(model="another")) == "model_not_allowed"
    assert get_refusal_code(review_request(tools=[{"type": "web_search"}])) == "tool_not_allowed"
    assert review_request(input="Edited", max_output_tokens=10**6).status_code == 200
    count_request, generation_request = provider.received
    assert (
        count_request.body["input"],
        generation_request.body["input"],
        generation_request.body["max_output_tokens"],
    ) == (
        "Edited",
        "Edited",
        1_000,
    )
    assert json.loads(wait_for_bodies(provider.bill[0].response_id).original_request)["input"] == "Hello"


@pytest.mark.slow
def test_edit_of_maximum_size_is_sent(hub, armed_intercepts, provider, run_in_thread):
    response_future = run_in_thread(send_request, hub)
    held_request = armed_intercepts.wait(20)
    edited_body = build_edited_body(held_request, input="Edited").ljust(MAX_BODY_BYTES)
    armed_intercepts.forward(held_request.id, edited_body)
    assert response_future.result().status_code == 200
    assert provider.generations[0].headers["content-length"] == str(MAX_BODY_BYTES)


def test_arm_fails_after_hub_has_stopped():
    with Hub(port=0) as hub:
        pass
    with pytest.raises(RecordError, match="The armed sessions are unchanged"):
        hub.intercepts.arm("s1")


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_sandboxed_request_is_held_and_both_versions_are_redacted(
    make_budget, project, backend, hub, provider
):
    installation = make_budget(daily_tokens=200_000).installation
    installation.sandbox_backend = backend
    installation.projects.approve(project)
    (project / ".env").write_text("TOKEN=canary-77ab\n")
    (intercepts := hub.intercepts).arm(EVERY_SESSION)
    with start_codex_api("--record", "exec", "Use canary-77ab", cwd=project) as codex:
        held_request = intercepts.wait(120)
        intercepts.forward(held_request.id, held_request.body.replace(b"Use canary", b"Forget canary"))
        assert codex.communicate(timeout=120)[0] == "Done.\n"
    bodies = wait_for_bodies(provider.bill[0].response_id)
    assert b"Use [redacted]" in bodies.original_request and b"Forget [redacted]" in bodies.request
    assert "canary" not in json.dumps([request.body for request in provider.received])


@contextmanager
def run_armed_hub_process():
    """Run an armed hub in another process, which prints a line when it holds a request."""
    script = """
from ccxray_core.hub import Hub
with Hub(port=0) as hub:
    print(hub.intercepts.arm("s1", 60), flush=True)
    print(hub.intercepts.wait().id, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=build_user_environment(), **pipes) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.subprocess
def test_hub_crash_rejects_held_request_and_later_requests_pass(recording_gateway, provider, run_in_thread):
    with run_armed_hub_process() as process:
        response_future = run_in_thread(post_request, recording_gateway, headers=CODEX_HEADERS)
        assert process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert "stopped responding" in response_future.result().text
    assert provider.received == []
    assert post_request(recording_gateway, headers=CODEX_HEADERS).status_code == 200


def run_intercept_scenario(machine, agent, transport="http"):
    """Edit and then reject a real agent's requests, from a hub other than the one that relays them."""
    first_arguments, resume_arguments = ["-p", TASK], ["-p", "Go on", "--continue"]
    if agent == "claude":
        set_up_claude(machine)
    elif agent == "codex":
        set_up_codex(machine, **({} if transport == "websocket" else build_custom_provider_settings(machine)))
        first_arguments, resume_arguments = ["exec", TASK], ["exec", "resume", "--last", "Go on"]
    else:
        set_up_grok(machine)
        first_arguments += ["--always-approve"]
        subagent_call = call(
            "spawn_subagent", {"prompt": "Child task", "description": "child", "background": False}
        )
        machine.play(classify_grok_request, main=[[subagent_call]])

    def run_agent(arguments, on_main_request):
        held_requests = []
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [CCXRAY, agent, *arguments]
        with subprocess.Popen(
            command, cwd=machine.project, env=machine.environment, text=True, **pipes
        ) as process:
            while process.poll() is None:
                if held_request := intercepts.wait(0.05):
                    held_requests.append(held_request)
                    on_main_request(held_request) if held_request.role == "main" else intercepts.forward(
                        held_request.id
                    )
            return process.returncode, process.stdout.read(), held_requests

    def edit_task(held_request):
        intercepts.arm(held_request.session_id)
        intercepts.disarm(EVERY_SESSION)
        intercepts.forward(held_request.id, held_request.body.replace(TASK.encode(), b"An edited task"))

    with Hub(port=0, home=machine.directory / "live", environment=machine.environment) as hub:
        (intercepts := hub.intercepts).arm(EVERY_SESSION)
        exit_status, output, held_requests = run_agent(first_arguments, edit_task)
        assert exit_status == 0, output
        assert_equal(
            {(held_request.agent, held_request.transport) for held_request in held_requests},
            {(agent, transport)},
        )
        assert_equal("subagent" in {held_request.role for held_request in held_requests}, agent == "grok")
        with History.open(machine.directory / "live") as history:
            turn = min(
                (row for row in history.turns() if row["role"] == "main"), key=lambda row: row["started_at"]
            )
            bodies = history.bodies(turn["response_id"])
        assert_equal(list(intercepts.armed()), [turn["session_id"]])
        assert TASK.encode() in bodies.original_request and TASK.encode() not in bodies.request
        assert any("An edited task" in json.dumps(request.body) for request in machine.provider.generations)

        machine.provider.received.clear()
        exit_status, output, held_requests = run_agent(
            resume_arguments, lambda held_request: intercepts.reject(held_request.id, "Not today")
        )
        assert exit_status != 0 and "rejected in ccxray: Not today. Nothing was sent." in output, output
        assert_equal([held_request.role for held_request in held_requests].count("main"), 1)
        assert_equal(len(machine.provider.generations), len(held_requests) - 1)


@pytest.mark.parametrize("client", ["claude", "codex", "codex websocket", "grok"])
@pytest.mark.agent_cli
def test_agent_accepts_edit_and_exits_after_one_rejection(tmp_path, client):
    run_in_namespace(run_intercept_scenario, tmp_path, *client.split())
