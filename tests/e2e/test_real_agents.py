"""The real Claude Code, Codex and Grok CLIs, run through `ccxray` against the fake provider."""

import base64
import json
import re
import time
from collections import Counter
from contextlib import closing

import pytest

from agent_clis import CCXRAY, assert_equal, run_in_namespace
from agent_setup import (
    TASK,
    build_custom_provider_settings,
    classify_claude_request,
    classify_codex_request,
    classify_grok_request,
    set_up_claude,
    set_up_codex,
    set_up_grok,
)
from ccxray_core.agents import AGENTS
from ccxray_core.history import History
from ccxray_core.testing import Step, call, run_script, run_shell, say, think

pytestmark = pytest.mark.agent_cli

TOKEN_FIELDS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")
PATCH = "*** Begin Patch\n*** Update File: hello.txt\n@@\n-hello\n+hello world\n*** End Patch\n"


def get_token_counts(bill_entry):
    uncached_tokens = bill_entry.input_tokens - bill_entry.cached_tokens - bill_entry.cache_write_tokens
    return uncached_tokens, bill_entry.cached_tokens, bill_entry.cache_write_tokens, bill_entry.output_tokens


def get_billed_counts(machine, *, excluded_kinds=()):
    entries_with_kinds = zip(machine.provider.bill, machine.request_kinds, strict=True)
    return {
        bill_entry.response_id: get_token_counts(bill_entry)
        for bill_entry, kind in entries_with_kinds
        if kind not in excluded_kinds
    }


def read_totals(machine, history_name):
    usage = machine.run(CCXRAY, "usage", "--json", CCXRAY_HOME=str(machine.directory / history_name))
    totals = json.loads(usage.stdout)["totals"]
    return totals["turns"], *(totals[name] for name in TOKEN_FIELDS)


def sum_counts(responses):
    return len(responses), *map(sum, zip(*responses.values(), strict=True))


def count_tool_calls(turns):
    return sum((Counter(turn["tool_calls"] or {}) for turn in turns), Counter())


def assert_totals_match_bill(machine, *, calls, failures, not_in_transcripts=()):
    """Compare the live, imported and merged turns with the bill. Return the live turns by request kind."""
    with closing(History.open(machine.directory / "live")) as history:
        live_turns = list(history.turns())
        for turn in live_turns:
            assert json.loads(history.bodies(turn["response_id"]).request)["model"] == turn["model"]
    assert_equal(
        sorted((turn["response_id"], tuple(turn[name] for name in TOKEN_FIELDS)) for turn in live_turns),
        sorted(get_billed_counts(machine).items()),
    )
    assert_equal(
        {(turn["cwd"], turn["git_branch"]) for turn in live_turns}, {(str(machine.project), "trunk")}
    )
    assert all(turn["session_id"] and turn["launch_id"] for turn in live_turns), live_turns

    assert_equal(
        read_totals(machine, "imported"),
        sum_counts(get_billed_counts(machine, excluded_kinds=not_in_transcripts)),
    )
    assert_equal(read_totals(machine, "live"), sum_counts(get_billed_counts(machine)))
    imported_turns, merged_turns = machine.export("imported"), machine.export("live")
    for turns in (live_turns, imported_turns, merged_turns):
        assert_equal(count_tool_calls(turns), calls)
        assert_equal(sum(turn["tool_failures"] or 0 for turn in turns), failures)
    assert_equal({turn["session_id"] for turn in imported_turns}, {turn["session_id"] for turn in live_turns})

    kind_by_response_id = dict(
        zip(
            (bill_entry.response_id for bill_entry in machine.provider.bill),
            machine.request_kinds,
            strict=True,
        )
    )
    assert_equal(
        {kind_by_response_id[turn["response_id"]] for turn in live_turns if turn["is_subagent"]}, {"child"}
    )
    assert not any(
        kind_by_response_id[turn["response_id"]] == "child" and not turn["is_subagent"] for turn in live_turns
    )
    return {
        kind: [turn for turn in live_turns if kind_by_response_id[turn["response_id"]] == kind]
        for kind in machine.request_kinds
    }


def read_titles(machine):
    with closing(History.open(machine.directory / "live")) as history:
        return {session.title for session in history.sessions()}


def run_claude_scenario(machine):
    tool_arguments, file_path = set_up_claude(machine), str(machine.project / "hello.txt")
    machine.play(
        classify_claude_request,
        main=[
            [
                think("Hm."),
                say("Looking."),
                call("Bash", {"command": "echo ok"}),
                call("Read", {"file_path": file_path}),
            ],
            [call("Edit", {"file_path": file_path, "old_string": "hello", "new_string": "hello world"})],
            [call("mcp__demo__echo", {"text": "ping"}), call("Bash", {"command": "ls missing"})],
            [
                call(
                    "Agent",
                    {"description": "child", "prompt": "Child task", "subagent_type": "general-purpose"},
                )
            ],
        ],
        child=[[call("Bash", {"command": "echo child"})]],
        compaction=[[say("<summary>The demo was done.</summary>")]],
    )
    machine.launch("claude", "-p", TASK, *tool_arguments)
    machine.launch("claude", "-p", "A fork", "--continue", "--fork-session", *tool_arguments)
    machine.run(CCXRAY, "claude", "-p", "/context", "--continue", *tool_arguments)
    for prompt in ("/compact", "After compaction"):
        machine.launch("claude", "-p", prompt, "--continue", *tool_arguments)

    assert_equal((machine.project / "hello.txt").read_text(), "hello world\n")
    assert any("count_tokens" in request.path for request in machine.provider.received)
    calls = {"Bash": 3, "Read": 1, "Edit": 1, "mcp__demo__echo": 1, "Agent": 1}
    turns_by_kind = assert_totals_match_bill(machine, calls=calls, failures=1)
    assert_equal({turn["purpose"] for turn in turns_by_kind["compaction"]}, {"compaction"})
    assert_equal(len({turn["session_id"] for turn in turns_by_kind["main"]}), 2)
    assert_equal(len({turn["launch_id"] for turn in turns_by_kind["main"]}), 3)
    assert TASK in read_titles(machine)


def run_codex_scenario(machine, transport):
    uses_websocket = transport == "websocket"
    set_up_codex(machine, **({} if uses_websocket else build_custom_provider_settings(machine)))
    settings = (machine.home / ".codex/config.toml").read_text()
    two_call_script = (
        'text(await tools.mcp__demo__echo({text: "ping"})); text(await tools.exec_command({cmd: "ls no"}));'
    )
    machine.play(
        classify_codex_request,
        main=[
            [think("Hm."), run_shell("echo ok")],
            [run_script(f"text(await tools.apply_patch({json.dumps(PATCH)}));")],
            [run_script(two_call_script)],
            [call("spawn_agent", {"task_name": "child", "message": "Child task"}, "collaboration")],
            [call("wait_agent", {"timeout_ms": 10_000}, "collaboration")],
            Step([run_shell("echo full")], input_tokens=265_000),
        ],
        child=[[run_shell("echo child")]],
        compaction=[
            [{"type": "compaction", "encrypted_content": "c2VhbGVk"} if uses_websocket else say("So far.")]
        ],
    )
    first_run = machine.launch("codex", "exec", "--json", TASK)
    thread_id = json.loads(first_run.stdout.splitlines()[0])["thread_id"]
    machine.launch("codex", "exec", "fork", thread_id, "A fork")

    assert_equal((machine.project / "hello.txt").read_text(), "hello world\n")
    assert_equal((machine.home / ".codex/config.toml").read_text(), settings)
    expected = ("WS", "/base/v1/responses") if uses_websocket else ("POST", "/own/v1/responses")
    assert_equal({(request.method, request.path) for request in machine.provider.generations}, {expected})
    assert_equal(
        any(request.body.get("generate") is False for request in machine.provider.received), uses_websocket
    )
    calls = {"Bash": 4, "Edit": 1, "mcp__demo__echo": 1, "spawn_agent": 1, "wait_agent": 1}
    turns_by_kind = assert_totals_match_bill(machine, calls=calls, failures=1)
    assert_equal({turn["purpose"] for turn in turns_by_kind["compaction"]}, {"compaction"})
    assert_equal({turn["session_id"] for turn in turns_by_kind["child"]}, {thread_id})
    assert_equal(len({turn["session_id"] for turn in turns_by_kind["main"]}), 2)
    assert TASK in read_titles(machine)


def run_grok_scenario(machine):
    set_up_grok(machine)

    def build_shell_call(command):
        return call("run_terminal_command", {"command": command, "description": "A command"})

    machine.play(
        classify_grok_request,
        # Grok ignores the cache write count, so its transcripts do not contain it.
        writes_cache=False,
        main=[
            [think("Hm."), build_shell_call("echo ok"), call("read_file", {"target_file": "hello.txt"})],
            [
                call(
                    "search_replace",
                    {"file_path": "hello.txt", "old_string": "hello", "new_string": "hello world"},
                )
            ],
            [call("search_tool", {"query": "echo"})],
            [
                build_shell_call("ls missing"),
                call("use_tool", {"tool_name": "demo__echo", "tool_input": {"text": "ping"}}),
            ],
            [call("spawn_subagent", {"prompt": "Child task", "description": "child", "background": False})],
        ],
        child=[[build_shell_call("echo child")]],
        compaction=[[say(f"<summary>{'The demo was done, and a file changed. ' * 60}</summary>")]],
        title=[[call("session_title", {"session_title": "The demo"})]],
        **{"child's title": [[call("session_title", {"session_title": "The child"})]]},
    )
    machine.launch("grok", "-p", TASK, "--always-approve")
    assert_equal(read_titles(machine), {"The demo"})
    machine.launch("grok", "-p", "A fork", "--continue", "--fork-session")
    machine.launch("grok", "-p", "/compact", "--continue")
    machine.launch("grok", "-p", "After compaction", "--continue")

    assert_equal((machine.project / "hello.txt").read_text(), "hello world\n")
    calls = {"Bash": 3, "read_file": 1, "Edit": 1, "search_tool": 1, "demo__echo": 1, "spawn_subagent": 1}
    turns_by_kind = assert_totals_match_bill(
        machine, calls=calls, failures=1, not_in_transcripts=("title", "child's title", "side", "compaction")
    )
    assert_equal(len({turn["session_id"] for turn in turns_by_kind["main"]}), 2)
    assert_equal({turn["purpose"] for turn in turns_by_kind["compaction"]}, {"compaction"})
    assert_equal(
        {turn["session_id"] for turn in turns_by_kind["child"]}, {turns_by_kind["main"][0]["session_id"]}
    )


def test_claude_recorded_totals_equal_provider_bill(tmp_path):
    run_in_namespace(run_claude_scenario, tmp_path)


@pytest.mark.parametrize("transport", ["http", "websocket"])
def test_codex_recorded_totals_equal_provider_bill(tmp_path, transport):
    run_in_namespace(run_codex_scenario, tmp_path, transport)


def test_grok_recorded_totals_equal_provider_bill(tmp_path):
    run_in_namespace(run_grok_scenario, tmp_path)


def mask_ids(value):
    text = json.dumps(value, indent=1, sort_keys=True)
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|00-[0-9a-f]{32}-[0-9a-f]{16}", "ID", text)
    return re.sub(r"\b1\d{12}\b|\b1\d{9}\.\d+|resp_\d+", "NUMBER", text).splitlines()


def compare_direct_and_relayed_requests(machine, agent):
    direct_arguments, variables = [], {}
    if agent == "claude":
        arguments = ["-p", TASK, "--output-format", "json", *set_up_claude(machine, tools=100)]
    elif agent == "codex":
        set_up_codex(machine)
        arguments, direct_arguments = (
            ["exec", TASK],
            ["-c", f'openai_base_url="{machine.environment["OPENAI_BASE_URL"]}"'],
        )
    else:
        set_up_grok(machine)
        machine.write(".grok/config.toml", "")
        arguments, variables = ["-p", TASK], {"GROK_XAI_API_BASE_URL": machine.environment["XAI_BASE_URL"]}

    def capture_first_request(run):
        machine.provider.received.clear()
        output = run().stdout
        request = next(r for r in machine.provider.generations if len(json.dumps(r.body)) > 10_000)
        # `sec-websocket-key` is a nonce, and the relay removes Brotli from `accept-encoding`.
        ignored_headers = ("sec-websocket-key", "accept-encoding", "connection")
        headers = {name: value for name, value in request.headers.items() if name not in ignored_headers}
        context_windows = re.findall(r'"contextWindow":\s*(\d+)', output)
        # Codex sends an empty prewarm if its socket opens in time, which also varies without the relay.
        body = {name: value for name, value in request.body.items() if name != "previous_response_id"}
        return mask_ids([request.method, request.path, request.query, headers, body, context_windows])

    # An agent's first run creates its configuration directory, which changes that run's prompt.
    machine.run(agent, *direct_arguments, *arguments, **variables)
    direct_lines = capture_first_request(
        lambda: machine.run(agent, *direct_arguments, *arguments, **variables)
    )
    relayed_lines = capture_first_request(lambda: machine.launch(agent, *arguments))
    assert_equal([(a, b) for a, b in zip(relayed_lines, direct_lines, strict=False) if a != b], [])
    assert_equal(len(relayed_lines), len(direct_lines))


@pytest.mark.parametrize("agent", AGENTS)
def test_first_request_is_identical_with_and_without_relay(tmp_path, agent):
    run_in_namespace(compare_direct_and_relayed_requests, tmp_path, agent)


def run_claude_with_user_settings(machine):
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": f"{machine.provider.url}/from-settings"}})
    machine.write(".claude-work/settings.json", settings)
    machine.environment |= {
        "CLAUDE_CONFIG_DIR": str(machine.home / ".claude-work"),
        "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-dummy",
        # Nothing listens on this port, so a request succeeds only if it bypasses the proxy.
        "HTTPS_PROXY": "http://127.0.0.1:1",
        "HTTP_PROXY": "http://127.0.0.1:1",
    }
    quota_headers = {
        "anthropic-ratelimit-unified-5h-utilization": "0.42",
        "anthropic-ratelimit-unified-5h-reset": "4000000000",
    }
    machine.provider.play([Step(headers=quota_headers)])
    machine.launch("claude", "-p", TASK, "--settings", json.dumps({"model": "claude-sonnet-4-5[1m]"}))

    assert_equal([request.path for request in machine.provider.generations], ["/from-settings/v1/messages"])
    assert_equal((machine.home / ".claude-work/settings.json").read_text(), settings)
    with closing(History.open(machine.directory / "live")) as history:
        (turn,), (quota,) = history.turns(), history.quotas()
    names = ("model", "context_window", "account", "is_subscription")
    assert_equal([turn[name] for name in names], ["claude-sonnet-4-5", 1_000_000, "work", True])
    assert_equal((quota.account, quota.window_minutes, quota.used_percent), ("work", 300, 42))


def test_claude_is_recorded_with_login_proxy_and_base_url_in_settings(tmp_path):
    run_in_namespace(run_claude_with_user_settings, tmp_path)


def run_codex_with_chatgpt_login(machine):
    set_up_codex(machine, openai_base_url=f"{machine.provider.url}/login/v1")
    del machine.environment["CODEX_API_KEY"]
    account = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "dummy", "chatgpt_user_id": "dummy"}
    claims = {
        "email": "user@example.test",
        "exp": int(time.time()) + 86_400,
        "https://api.openai.com/auth": account,
    }
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims, "x"))
    token = b".".join(parts).decode().replace("=", "")
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "dummy"}
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    machine.write(
        ".codex/auth.json", json.dumps({"auth_mode": "chatgpt", "last_refresh": now, "tokens": tokens})
    )
    machine.provider.websocket_status = 426

    machine.run("codex", "exec", "Before ccxray")
    machine.launch("codex", "exec", "-c", 'model_reasoning_effort="high"', "resume", "--last", "With ccxray")

    direct_request, relayed_request = machine.provider.generations
    assert_equal(
        (relayed_request.path, relayed_request.headers["content-encoding"]), ("/login/v1/responses", "zstd")
    )
    assert_equal(relayed_request.body["reasoning"]["effort"], "high")
    with closing(History.open(machine.directory / "live")) as history:
        (turn,) = history.turns()
        assert b"Before ccxray" in history.bodies(turn["response_id"]).request
    assert_equal((turn["session_id"], turn["is_subscription"]), (direct_request.headers["session-id"], True))


def test_codex_with_chatgpt_login_sends_zstd_and_resumes_earlier_session(tmp_path):
    run_in_namespace(run_codex_with_chatgpt_login, tmp_path)
