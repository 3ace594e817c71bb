"""The launcher and the hub, run through the `ccxray` command with a script as the agent."""

import json
import os
import select
import signal
import socket
import stat
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest
from aiohttp import web

from ccxray_core import diagnostics
from ccxray_core.errors import RecordError
from ccxray_core.history import History
from ccxray_core.hub import Check, Hub, diagnose, running_hubs, visit
from ccxray_core.testing import FakeProvider, Step
from gateway_requests import build_request_body
from polling import wait_until

CCXRAY = str(Path(sys.executable).with_name("ccxray"))
# The script runs one command for each line of its standard input, and retries a request as the agents do.
AGENT_SCRIPT = """
import json, os, signal, sys, time, urllib.request
def report_signal(number, _frame):
    os.write(1, f"received {signal.Signals(number).name}\\n".encode())
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, report_signal)
print(json.dumps({"arguments": sys.argv[1:], "url": os.environ["ANTHROPIC_BASE_URL"]}), flush=True)
for line in sys.stdin:
    command, _, argument = line.strip().partition(" ")
    if command == "exit":
        sys.exit(int(argument))
    if command == "read":
        print(open(argument).read(), flush=True)
        continue
    messages = [{"role": "user", "content": argument}]
    body = {"model": "claude-opus-5-6", "max_tokens": 99, "stream": True, "messages": messages}
    headers = {"x-claude-code-session-id": f"session-{os.getpid()}", "x-api-key": "dummy"}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    for attempt in range(100):
        try:
            print("completed", b"message_stop" in urllib.request.urlopen(request).read(), flush=True)
            break
        except OSError:
            time.sleep(0.1)
"""


@pytest.fixture
def provider():
    with FakeProvider(input_tokens=1_000) as fake_provider:
        yield fake_provider


@pytest.fixture
def history_directory(home):
    yield (path := home / "ccxray state")
    for hub in running_hubs(path):
        with suppress(ProcessLookupError):
            os.kill(hub.pid, signal.SIGTERM)


@pytest.fixture
def environment(home, history_directory, provider):
    (agent := home / "bin/claude").parent.mkdir()
    agent.write_text(f"#!{sys.executable}{AGENT_SCRIPT}")
    agent.chmod(0o755)
    base_url_variables = {
        "ANTHROPIC_BASE_URL": provider.url,
        "OPENAI_BASE_URL": provider.base_url,
        "XAI_BASE_URL": provider.base_url,
    }
    return {
        "HOME": str(home),
        "PATH": str(agent.parent),
        "CCXRAY_HOME": str(history_directory),
        "LANG": "C.UTF-8",
        **base_url_variables,
    }


@pytest.fixture
def run_ccxray(environment, project):
    def run_command(*arguments, input="", expected_status=0, **options):
        result = subprocess.run(
            [CCXRAY, *arguments],
            input=input,
            env=environment,
            cwd=project,
            capture_output=True,
            text=True,
            timeout=60,
            **options,
        )
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result

    return run_command


@pytest.fixture
def start_ccxray(environment, project):
    @contextmanager
    def start_command(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(
            [CCXRAY, *arguments],
            env=environment,
            cwd=project,
            text=True,
            bufsize=1,
            start_new_session=True,
            **pipes,
        ) as process:
            try:
                process.first_output = json.loads(process.stdout.readline() or process.stderr.read())
                yield process
            finally:
                process.terminate()

    return start_command


def send_turn(process, text="Hello"):
    process.stdin.write(f"send {text}\n")
    assert process.stdout.readline() == "completed True\n"


def exit_agent(process):
    output, errors = process.communicate("exit 0\n", timeout=60)
    assert (process.returncode, output, errors) == (0, "", "")


def read_turns(history_directory):
    with closing(History.open(history_directory)) as history:
        return list(history.turns())


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def send_get(url, **options):
    return httpx.get(url, verify=False, trust_env=False, **options)


def send_post(url, **options):
    return httpx.post(url, verify=False, trust_env=False, **options)


@pytest.mark.subprocess
def test_launch_forwards_arguments_and_exit_status_and_records_turn_before_exit(
    run_ccxray, history_directory, project
):
    arguments = ["--help", "--port", "1", "--", "a b", "", "--no-bodies", "é"]
    result = run_ccxray("claude", *arguments, input="send Hello\nexit 7\n", expected_status=7)
    assert json.loads(result.stdout.splitlines()[0])["arguments"] == arguments
    assert not result.stderr
    (turn,) = read_turns(history_directory)
    assert (turn["agent"], turn["cwd"], turn["account"], turn["input_tokens"]) == (
        "claude",
        str(project),
        "default",
        1_000,
    )


@pytest.mark.subprocess
def test_launch_passes_open_descriptors_to_agent(run_ccxray):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"through a pipe")
    os.close(write_fd)
    assert (
        "through a pipe" in run_ccxray("claude", input=f"read /dev/fd/{read_fd}\n", pass_fds=[read_fd]).stdout
    )
    os.close(read_fd)


@pytest.mark.subprocess
def test_launch_forwards_signals_to_agent(start_ccxray):
    with start_ccxray("claude") as process:
        for name in ("SIGUSR1", "SIGINT"):
            process.send_signal(signal.Signals[name])
            assert process.stdout.readline() == f"received {name}\n"
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.subprocess
def test_launch_warns_when_agent_sends_no_traffic(run_ccxray):
    assert "No traffic from claude" in run_ccxray("claude").stderr


@pytest.mark.parametrize(
    "arguments", [["clade"], ["--port", "1", "usage"], ["--no-bodies"], ["--port", "x", "claude"]]
)
@pytest.mark.subprocess
def test_ccxray_fails_without_creating_history_when_arguments_are_invalid(
    run_ccxray, history_directory, arguments
):
    assert "Error" in run_ccxray(*arguments, expected_status=2).stderr
    assert not history_directory.exists()


@pytest.mark.subprocess
def test_launch_names_agent_that_is_not_on_path(run_ccxray):
    assert "`grok` is not on PATH" in run_ccxray("grok", expected_status=1).stderr


@pytest.mark.subprocess
def test_launches_share_one_hub_that_exits_when_idle(start_ccxray, run_ccxray, history_directory):
    with start_ccxray("claude") as first_launcher, start_ccxray("claude") as second_launcher:
        for process in (first_launcher, second_launcher, second_launcher):
            send_turn(process)
        (hub,) = json.loads(run_ccxray("status", "--json").stdout)["hubs"]
        assert [launch["requests"] for launch in hub["launches"]] == [1, 2]
        assert hub["dashboard"] in run_ccxray("status").stdout
        exit_agent(first_launcher)
        exit_agent(second_launcher)
    first_id, second_id = (launch["id"] for launch in hub["launches"])
    assert [turn["launch_id"] for turn in read_turns(history_directory)] == [first_id, second_id, second_id]
    wait_until(lambda: send_post(f"{first_launcher.first_output['url']}/v1/nothing").status_code == 401)
    wait_until(lambda: not running_hubs(history_directory))
    assert "No hub is running" in run_ccxray("status").stdout
    assert not any((history_directory / "hubs").iterdir())


@pytest.mark.subprocess
def test_crashed_hub_restarts_on_same_port(start_ccxray, history_directory):
    with start_ccxray("claude") as process:
        send_turn(process)
        wait_until(lambda: read_turns(history_directory))
        (hub,) = running_hubs(history_directory)
        os.kill(hub.pid, signal.SIGKILL)
        send_turn(process)
        (restarted_hub,) = running_hubs(history_directory)
        exit_agent(process)
    assert (restarted_hub.port, restarted_hub.pid != hub.pid) == (hub.port, True)
    assert [turn["launch_id"] for turn in read_turns(history_directory)] == [hub.launches[0].id] * 2


@pytest.mark.subprocess
def test_hub_serves_agent_after_launcher_is_killed(start_ccxray, history_directory):
    with start_ccxray("claude") as process:
        process.kill()
        process.wait()
        send_turn(process)
        assert len(running_hubs(history_directory)[0].launches) == 1


@pytest.mark.subprocess
def test_nested_launch_is_recorded_once_and_bypasses_parent_route(
    start_ccxray, run_ccxray, environment, history_directory
):
    with start_ccxray("claude") as parent_launcher:
        environment["ANTHROPIC_BASE_URL"] = parent_launcher.first_output["url"]
        assert "completed True" in run_ccxray("claude", input="send Hello\n").stdout
        assert running_hubs(history_directory)[0].launches[0].requests == 0
    assert len(read_turns(history_directory)) == 1


@pytest.mark.subprocess
def test_launch_delivers_ctrl_c_to_agent_once(environment, project):
    master_fd, slave_fd = os.openpty()
    with (
        open(master_fd, "r+b", buffering=0) as terminal,
        subprocess.Popen(
            [CCXRAY, "claude"], env=environment, cwd=project, preexec_fn=lambda: os.login_tty(slave_fd)
        ) as process,
    ):
        terminal.readline()
        terminal.write(b"\x03")
        assert b"received SIGINT" in terminal.readline()
        # Wait before the next SIGINT, because two pending signals of one kind are delivered as one.
        assert not select.select([terminal], [], [], 1)[0]
        process.send_signal(signal.SIGINT)
        assert select.select([terminal], [], [], 20)[0]
        assert b"received SIGINT" in terminal.readline(), "a signal sent only to the launcher is forwarded"
        terminal.write(b"send Hello\n")
        assert [terminal.readline().strip() for _ in range(2)] == [b"send Hello", b"completed True"]
        terminal.write(b"exit 3\n")
        assert process.wait(60) == 3
    os.close(slave_fd)


@pytest.mark.subprocess
def test_port_option_starts_private_hub_that_exits_with_launch(start_ccxray, run_ccxray, history_directory):
    port = find_free_port()
    with start_ccxray("--no-browser", "--port", str(port), "claude") as process:
        assert httpx.URL(process.first_output["url"]).port == port
        assert (
            f"Port {port} cannot be used" in run_ccxray(f"--port={port}", "claude", expected_status=1).stderr
        )
        send_turn(process)
        exit_agent(process)
    assert len(read_turns(history_directory)) == 1
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.subprocess
def test_no_bodies_option_stores_no_text(run_ccxray, history_directory):
    run_ccxray("--no-bodies", "claude", input="send Private text\n")
    with closing(History.open(history_directory)) as history:
        (turn,) = history.turns()
        assert (turn["output_tokens"], history.bodies(turn["response_id"])) == (50, None)
    assert not any(
        b"Private text" in path.read_bytes() for path in history_directory.rglob("*") if path.is_file()
    )


@pytest.mark.subprocess
def test_launch_continues_unrecorded_when_history_is_unwritable(run_ccxray, history_directory):
    run_ccxray("claude", input="send Hello\n")
    os.kill(running_hubs(history_directory)[0].pid, signal.SIGTERM)
    wait_until(lambda: not running_hubs(history_directory))
    for path in list(history_directory.glob("history.*")):
        path.unlink()
        path.mkdir()
    result = run_ccxray("claude", input="send One\nsend Two\n")
    assert result.stdout.count("completed True") == 2
    assert result.stderr.count("not recorded") == 1


@pytest.mark.subprocess
def test_launch_uses_provider_directly_when_history_directory_cannot_be_created(
    run_ccxray, history_directory, provider
):
    history_directory.write_text("not a directory")
    result = run_ccxray("claude", input="send Hello\n")
    assert (json.loads(result.stdout.splitlines()[0])["url"], len(provider.bill)) == (provider.url, 1)
    assert "not recorded live" in result.stderr
    assert "problem folder" in run_ccxray("doctor", expected_status=1).stdout


@pytest.mark.subprocess
def test_launch_reports_invalid_base_url(run_ccxray, environment):
    environment["ANTHROPIC_BASE_URL"] = "example.test/v1"
    assert "example.test/v1, is not an http" in run_ccxray("claude", expected_status=1).stderr


@pytest.mark.subprocess
def test_launch_creates_only_owner_accessible_files(start_ccxray, history_directory):
    with start_ccxray("claude") as process:
        send_turn(process)
        wait_until(lambda: read_turns(history_directory))
        assert [
            path
            for path in (history_directory, *history_directory.rglob("*"))
            if stat.S_IMODE(path.stat().st_mode) & 0o077
        ] == []


@pytest.mark.subprocess
def test_doctor_reports_each_agent_and_claude_transcript_retention(run_ccxray, home, provider):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('\ufeff{"cleanupPeriodDays": 9}')
    checks = {check["name"]: check for check in json.loads(run_ccxray("doctor", "--json").stdout)["checks"]}
    assert "after 9 days (cleanupPeriodDays" in checks["cleanup"]["detail"]
    assert (checks["claude"]["status"], checks["codex"]["detail"]) == ("ok", "not on PATH")
    assert not provider.received


@pytest.mark.subprocess
def test_serve_records_every_client_and_keeps_base_urls_after_restart(
    start_ccxray, history_directory, environment, provider
):
    port = str(find_free_port())
    environment["XAI_BASE_URL"] = f"{provider.url}/xai/v1/?region=eu"
    with start_ccxray("--no-bodies", "serve", "--port", port, "--json") as server:
        urls = server.first_output["base_urls"]
        send_post(
            f"{urls['claude']}/v1/messages?beta=true",
            json={"model": "claude-opus-5-6", "max_tokens": 99, "messages": []},
        )
        send_post(f"{urls['codex']}/responses", json=build_request_body())
        send_post(f"{urls['grok']}/responses", json=build_request_body(model="grok-4.6"))
        server.terminate()
        assert server.wait(60) == 0
    request_targets = [(request.path, request.query) for request in provider.received]
    assert request_targets == [
        ("/v1/messages", "beta=true"),
        ("/v1/responses", ""),
        ("/xai/v1/responses", "region=eu"),
    ]
    assert [turn["provider"] for turn in read_turns(history_directory)] == ["anthropic", "openai", "xai"]
    with start_ccxray("serve", "--port", port, "--json") as server:
        assert server.first_output["base_urls"] == urls


@pytest.fixture
def hub(history_directory, environment):
    with Hub(port=0, home=history_directory, environment=environment) as running_hub:
        yield running_hub


def test_dashboard_requires_read_token_and_same_origin(hub):
    root_url, launch_token = (
        hub.dashboard.partition("?")[0],
        httpx.URL(hub.base_urls["claude"]).path.split("/")[1],
    )
    page = send_get(hub.dashboard)
    assert f"Recording on port {page.url.port}" in page.text
    assert send_get(root_url, cookies=page.cookies).is_success
    for path in ("", "status.json"):
        assert send_get(root_url + path).status_code == 401
        assert send_get(root_url + path, params={"token": launch_token}).status_code == 401
        assert send_get(f"{root_url}{launch_token}/{path}").status_code == 404
    assert send_get(hub.dashboard, headers={"host": "example.test"}).status_code == 403
    assert (
        send_get(root_url, cookies=page.cookies, headers={"origin": "http://127.0.0.1:1"}).status_code == 403
    )


def test_custom_dashboard_handler_requires_read_token(history_directory, environment):
    async def handle_dashboard(request, site):
        return web.json_response([request.path, site.history.totals().turns, (await site.status()).port])

    with Hub(port=0, home=history_directory, environment=environment, dashboard=handle_dashboard) as hub:
        url = httpx.URL(hub.dashboard).copy_with(path="/data")
        assert send_get(url).json() == ["/data", 0, url.port]
        assert send_get(url.copy_with(query=None)).status_code == 401


def test_hub_rejects_foreign_host_and_oversized_body(hub, provider):
    url = httpx.URL(f"{hub.base_urls['codex']}/responses")
    assert send_post(url, json=build_request_body(), headers={"host": "example.test"}).status_code == 403
    with socket.create_connection(("127.0.0.1", url.port)) as connection:
        connection.sendall(
            f"POST {url.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {2**26 + 1}\r\n\r\n".encode()
        )
        assert b" 413 " in connection.recv(100)
    assert not provider.received


def test_hub_rejects_base_url_with_its_own_port(history_directory, environment):
    environment["OPENAI_BASE_URL"] = f"http://localhost:{(port := find_free_port())}/v1"
    with (
        pytest.raises(RecordError, match="requests would loop"),
        Hub(port=port, home=history_directory, environment=environment),
    ):
        pass


@pytest.mark.slow
def test_hub_records_incomplete_turn_on_shutdown(history_directory, environment, provider):
    provider.play([Step(until=threading.Event())])
    with (
        httpx.Client(verify=False, trust_env=False) as client,
        Hub(port=0, home=history_directory, environment=environment) as hub,
    ):
        request = client.build_request(
            "POST", f"{hub.base_urls['codex']}/responses", json=build_request_body()
        )
        chunks = client.send(request, stream=True).iter_raw()
        assert b"response.created" in next(chunks)
    assert [(turn["response_id"], turn["output_tokens"]) for turn in read_turns(history_directory)] == [
        ("resp_000001", None)
    ]


def test_hub_routes_subscription_requests_separately_and_records_billing_quota(
    history_directory, environment, provider
):
    environment["GROK_CLI_CHAT_PROXY_BASE_URL"] = f"{provider.url}/login/v1"
    provider.pages["/login/v1/billing"] = {
        "config": {"creditUsagePercent": 30, "currentPeriod": {"type": "WEEKLY"}}
    }
    subscription_headers = {"x-grok-client-version": "1.0.41", "authorization": "Bearer eyJdummy"}
    with Hub(port=0, home=history_directory, environment=environment) as hub:
        send_get(f"{hub.base_urls['grok']}/billing?format=credits", headers=subscription_headers)
        for headers in (subscription_headers, {**subscription_headers, "authorization": "Bearer xai-dummy"}):
            send_post(f"{hub.base_urls['grok']}/responses", json=build_request_body(), headers=headers)
    assert [request.path for request in provider.generations] == ["/login/v1/responses", "/v1/responses"]
    assert [turn["is_subscription"] for turn in read_turns(history_directory)] == [True, False]
    with closing(History.open(history_directory)) as history:
        assert [(quota.agent, quota.used_percent) for quota in history.quotas()] == [("grok", 30)]


@pytest.mark.subprocess
def test_new_hub_opens_browser_without_token_in_arguments(environment, project, home):
    (browser := home / "bin/browser").write_text(f'#!/bin/sh\necho "$1" >> "{home}/opened"\n')
    browser.chmod(0o755)
    environment |= {"BROWSER": str(browser), "DISPLAY": ""}
    master_fd, slave_fd = os.openpty()
    for options in (["--no-browser", "--port", "0"], [], []):
        subprocess.run(
            [CCXRAY, *options, "claude"], env=environment, cwd=project, input=b"", stdout=slave_fd, check=True
        )
    (opened_url,) = wait_until(
        lambda: (home / "opened").exists() and (home / "opened").read_text()
    ).splitlines()
    assert "token" not in opened_url
    link = (
        Path(unquote(opened_url.removeprefix("file://"))).read_text().partition("url=")[2].partition('"')[0]
    )
    assert send_get(link).is_success
    os.close(master_fd)
    os.close(slave_fd)


def test_hub_and_visit_report_unusable_history_directory(history_directory, environment):
    history_directory.write_text("not a directory")
    expected_message = "The history directory .* cannot be used: File exists. Make it writable"
    with pytest.raises(RecordError, match=expected_message):
        visit(["unused-hub-command"], home=history_directory)
    with (
        pytest.raises(RecordError, match=expected_message),
        Hub(port=0, home=history_directory, environment=environment),
    ):
        pass


def test_dashboard_accepts_bearer_scheme_in_any_letter_case(hub):
    url = httpx.URL(hub.dashboard)
    status_url, token = url.copy_with(path="/status.json", query=None), url.params["token"]
    status_codes = [
        send_get(status_url, headers={"authorization": scheme + token}).status_code
        for scheme in ("Bearer ", "bearer ", "Basic ")
    ]
    assert status_codes == [200, 200, 401]


def test_diagnose_returns_shared_check_values(history_directory):
    assert Check is diagnostics.Check
    assert Check("hub", "ok", "not running; a launch starts it") in diagnose(history_directory)
