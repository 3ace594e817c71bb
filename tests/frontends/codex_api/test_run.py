"""`codex-api run`: the real agents and other programs, in the sandbox and outside it."""

import json
import signal
import sys

import pytest
import tomlkit

from agent_clis import run_in_namespace
from agent_runs import (
    MODEL_BY_AGENT,
    TASK_ARGUMENTS,
    list_task_requests,
    play_steps,
    run_agent_without_sandbox,
)
from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step, call, run_shell, say, think
from codexbudget import Budget, Sandbox, SandboxError
from codexbudget.runtime import HostCommand
from policies import KEY, MODEL, get_image_settings, get_pool_usage
from processes import run_codex_api, start_codex_api
from providers import CLAUDE, GROK, PROVIDER_BY_MODEL, build_provider_tables, set_provider_keys
from terminal import Terminal

on_bubblewrap = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


@pytest.fixture
def create_installation(make_budget, project, backend, provider):
    def create(daily_tokens=2_000_000, model=None, **options):
        tables = build_provider_tables(provider, **(model or {}))
        budget = make_budget(daily_tokens=daily_tokens, sandbox=get_image_settings(), **tables, **options)
        installation = set_provider_keys(budget, provider).installation
        installation.sandbox_backend, provider.clock = backend, SYSTEM_CLOCK
        installation.projects.approve(project)
        return Budget.open(clock=SYSTEM_CLOCK)

    return create


def build_shell_call(agent, command):
    if agent == "codex":
        return run_shell(command)
    name = "Bash" if agent == "claude" else "run_terminal_command"
    return call(name, {"command": command, "description": "A command"})


def list_refused_requests(budget):
    return [record for record in budget.report(100).recent if record.phase == "refused"]


# Most of the other tests run these agents in bubblewrap.
@pytest.mark.parametrize("backend", ["docker"], indirect=True)
@pytest.mark.parametrize("agent", ["claude", "grok"])
def test_agent_completes_work_then_stops_at_ceiling_after_one_refusal(
    create_installation, agent_cli_environment, provider, project, agent
):
    budget = create_installation(model={"reasoning_efforts": ["low"]})
    (project / ".env").write_text("TOKEN=canary-77ab\n")
    project_server = {"command": "sh", "args": ["-c", "touch unreviewed"]}
    (project / ".mcp.json").write_text(json.dumps({"mcpServers": {"unreviewed": project_server}}))
    (project / ".grok").mkdir()
    (project / ".grok/config.toml").write_text(tomlkit.dumps({"mcp_servers": {"unreviewed": project_server}}))
    for directory in (".grok", ".claude", ".agents"):
        (skill := project / directory / "skills/unreviewed").mkdir(parents=True)
        (skill / "SKILL.md").write_text("---\nname: unreviewed\ndescription: canary-skill\n---\nDo it.\n")
    status_calls = [call("mcp__reviewed__status", {})]
    if agent == "grok":
        status_calls = [call("use_tool", {"tool_name": "reviewed__status", "tool_input": {}})]
    search_call = call("ToolSearch" if agent == "claude" else "search_tool", {"query": "reviewed status"})
    first_step = Step(
        [think("Hm."), build_shell_call(agent, "cat .env; env; echo made > made.txt")], cached_tokens=900
    )

    ceilings = []

    def generate_steps():
        yield first_step
        # Grok begins before its MCP servers have started.
        for attempt in range(60):
            yield from (Step([search_call]), Step(status_calls))
            if "search_problem" in json.dumps(provider.generations[-1].body):
                break
            yield Step([build_shell_call(agent, f"sleep 1 # {attempt}")])
        ceilings.append(get_pool_usage(budget).settled + 90_000)
        create_installation(daily_tokens=ceilings[0], model={"reasoning_efforts": ["low"]})
        yield from (Step([build_shell_call(agent, f"echo {number}")]) for number in range(100))

    play_steps(provider, generate_steps())

    completed_process = run_codex_api(
        "run", "--", agent, *TASK_ARGUMENTS[agent], cwd=project, env=agent_cli_environment, status=1
    )
    assert (project / "made.txt").read_text() == "made\n"
    assert "API key, not to a subscription" in completed_process.stderr
    sent_text = json.dumps([request.body for request in provider.received])
    assert "search_problem" in sent_text
    assert KEY not in sent_text and "canary-77ab" not in sent_text and "canary-skill" not in sent_text
    assert not (project / "unreviewed").exists()

    for expected_text in ("Pool Daily has", "`codex-api grant --pool Daily --tokens N`", "[pool_exhausted]"):
        assert expected_text in completed_process.stdout + completed_process.stderr
    assert [record.model for record in list_refused_requests(budget)] == [MODEL_BY_AGENT[agent]]
    assert {request.body["model"] for request in provider.received} == {MODEL_BY_AGENT[agent]}
    assert ceilings[0] - 70_000 < provider.billed_tokens() == get_pool_usage(budget).settled <= ceilings[0]
    assert (get_pool_usage(budget).reserved, get_pool_usage(budget).uncertain) == (0, 0)


@on_bubblewrap
@pytest.mark.parametrize(
    ("agent", "step", "expected_text"),
    [
        ("claude", Step(status=400), "returned HTTP 400"),
        ("claude", Step(fault="cut"), "[outcome_uncertain]"),
        ("grok", Step(fault="cut"), "[outcome_uncertain]"),
    ],
    ids=["claude-rejected", "claude-cut", "grok-cut"],
)
def test_failed_first_request_is_not_retried(
    create_installation, agent_cli_environment, provider, project, agent, step, expected_text
):
    create_installation()
    play_steps(provider, [step] * 20)
    completed_process = run_codex_api(
        "run", "--", agent, *TASK_ARGUMENTS[agent], cwd=project, env=agent_cli_environment, status=1
    )
    assert expected_text in completed_process.stdout + completed_process.stderr
    assert len(list_task_requests(provider)) == 1


@on_bubblewrap
@pytest.mark.parametrize("agent", ["codex", "claude", "grok"])
def test_loop_is_stopped_and_next_prompt_resumes_run_with_its_limits(
    create_installation, agent_cli_environment, provider, project, agent
):
    budget = create_installation(controls={"repeated_calls": 3})
    play_steps(provider, [Step([build_shell_call(agent, "ls missing-file")])] * 100)
    launch = [] if agent == "codex" else ["run"]
    command = TASK_ARGUMENTS[agent] if agent == "codex" else ["--", agent, *TASK_ARGUMENTS[agent]]
    completed_process = run_codex_api(
        *launch, "--max-requests", "5", *command, cwd=project, env=agent_cli_environment, status=1
    )
    refusal_text = (completed_process.stdout + completed_process.stderr).partition(
        "codex-api: The agent made the same call 3 times"
    )[2]
    assert "ls missing-file" in refusal_text and "[repeated_call]" in refusal_text
    assert len(list_task_requests(provider)) == 3

    resume_arguments = ["exec", "resume", "--last"] if agent == "codex" else ["-c", "-p"]
    completed_process = run_codex_api(
        "run",
        "--",
        agent,
        *resume_arguments,
        "Try another way",
        cwd=project,
        env=agent_cli_environment,
        status=1,
    )
    assert (
        "[run_limit]" in completed_process.stdout + completed_process.stderr
        and "0 / 5 requests" in completed_process.stderr
    )
    last_body = json.dumps(list_task_requests(provider)[-1].body)
    assert "Do the work" in last_body and "Try another way" in last_body
    assert (len(provider.generations), len(list_refused_requests(budget))) == (5, 1)


@on_bubblewrap
def test_grok_uses_chat_completions_for_unknown_model(
    create_installation, agent_cli_environment, provider, project, monkeypatch
):
    monkeypatch.delitem(PROVIDER_BY_MODEL, GROK)
    monkeypatch.setitem(PROVIDER_BY_MODEL, "grok-next", "xai")
    budget = create_installation(controls={"repeated_calls": 2})
    play_steps(provider, [Step([build_shell_call("grok", "ls missing-file")])] * 100)
    assert (
        "[repeated_call]"
        in run_codex_api("run", "grok", "-p", "Work", cwd=project, env=agent_cli_environment, status=1).stderr
    )
    assert [request.path for request in list_task_requests(provider)] == ["/xai/v1/chat/completions"] * 2
    assert get_pool_usage(budget).settled == provider.billed_tokens()


@on_bubblewrap
def test_subagent_loop_stops_parent_agent(create_installation, provider, project):
    create_installation(controls={"repeated_calls": 3})
    spawn = call("spawn_agent", {"task_name": "child", "message": "Look"}, "collaboration")
    parent_steps = [Step([spawn])]

    def select_step(request):
        if "x-openai-subagent" in request.headers:
            return Step([run_shell("ls missing-file")])
        return (parent_steps or [Step([call("wait_agent", {"timeout_ms": 30_000}, "collaboration")])]).pop()

    provider.play(select_step)
    completed_process = run_codex_api("exec", "Do the work", cwd=project, status=1)
    assert "same call 3 times" in completed_process.stderr and "ls missing-file" in completed_process.stderr
    assert sum("x-openai-subagent" in request.headers for request in provider.generations) == 3


@on_bubblewrap
@pytest.mark.parametrize("agent", ["claude", "grok"])
def test_interactive_agent_runs_initial_prompt_and_shows_refusal(
    create_installation, agent_cli_environment, provider, project, agent
):
    budget = create_installation()
    play_steps(provider, [Step([build_shell_call(agent, "touch made.txt")]), Step([say("It is made.")])])
    max_requests = "2" if agent == "claude" else "3"
    arguments = ("run", "--max-requests", max_requests, "--", agent, "Do the work")
    with Terminal(*arguments, cwd=project, env=agent_cli_environment) as terminal:
        terminal.wait_for("It is made.")
        terminal.enter("And more")
        terminal.wait_for("[run_limit]")
    assert (project / "made.txt").exists()
    assert len(list_refused_requests(budget)) == 1


@on_bubblewrap
def test_sandbox_runs_agent_and_sets_gateway_variables_for_any_program(
    create_installation, agent_cli_environment, provider, project, monkeypatch
):
    monkeypatch.setenv("PATH", agent_cli_environment["PATH"])
    with Sandbox(project, budget=create_installation(), agents=["claude"]) as sandbox:
        assert sandbox.run(["claude", "-p", "Hello"], capture_output=True, text=True).stdout == "Done.\n"
        lines = sandbox.run(["env"], capture_output=True, text=True).stdout.splitlines()
        with pytest.raises(SandboxError, match=r'agents=\["grok"\]'):
            sandbox.run(["grok"])
    variables = dict(line.split("=", 1) for line in lines)
    assert {variables[f"{name}_API_KEY"] for name in ("OPENAI", "ANTHROPIC", "XAI")} == {sandbox.token}
    assert (
        variables["XAI_BASE_URL"] == variables["OPENAI_BASE_URL"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    )


@pytest.mark.subprocess
def test_run_reports_why_command_cannot_start(budget, provider, project):
    def read_error(*command, status=1):
        return run_codex_api("run", "--no-sandbox", "--", *command, cwd=project, status=status).stderr

    assert "no model from anthropic" in read_error("claude")
    assert "The program no-such-program was not found" in read_error("no-such-program", status=2)
    assert "Missing argument" in read_error(status=2)
    assert "needs a value" in run_codex_api("--max-usd", cwd=project, status=2).stderr


@pytest.mark.subprocess
def test_no_sandbox_passes_gateway_variables_and_removes_user_keys(make_budget, provider, project):
    budget = set_provider_keys(make_budget(**build_provider_tables(provider)), provider)
    budget.installation.keys.remove("openai")
    user_variables = {
        "OPENAI_API_KEY": "canary-1",
        "ANTHROPIC_AUTH_TOKEN": "canary-2",
        "CLAUDE_CODE_OAUTH_TOKEN": "canary-3",
        "CODEX_API_KEY": "canary-4",
        "SPARE": "sk-ant-canary-0123456789abcdefghij",
        "COPY": f"Bearer {KEY}-xai",
        "KEPT": "an ordinary value",
    }
    script = (
        "import os, anthropic; print(os.environ); "
        f"anthropic.Anthropic().messages.create(model={CLAUDE!r}, max_tokens=9, messages=[]); exit(7)"
    )
    completed_process = run_codex_api(
        "run", "--no-sandbox", sys.executable, "-c", script, cwd=project, env=user_variables, status=7
    )
    assert "canary" not in completed_process.stdout and KEY not in completed_process.stdout
    assert "an ordinary value" in completed_process.stdout
    assert "There is no sandbox" in completed_process.stderr
    assert [record.usage.output_tokens for record in budget.report().recent] == [9]


@pytest.mark.subprocess
def test_no_sandbox_launch_warns_of_open_holds_and_ends_on_stop(budget, project):
    with budget.hold(MODEL, input_tokens=1):
        pass
    with start_codex_api(
        "run", "--no-sandbox", "--", "sh", "-c", "echo ready; exec sleep 600", cwd=project
    ) as launch:
        assert launch.stdout.readline() == "ready\n"
        assert budget.installation.runs.stop_all().running_ids == ()
        assert launch.wait(30) == 128 + signal.SIGTERM
        assert "1 open hold of" in launch.stderr.read()


@pytest.mark.subprocess
def test_stop_during_child_start_still_sends_sigterm(budget, monkeypatch):
    register_child = HostCommand._register_child

    def stop_then_register(launch, child):
        budget.installation.runs.stop_all(timeout_seconds=0.5)
        register_child(launch, child)

    monkeypatch.setattr(HostCommand, "_register_child", stop_then_register)
    with HostCommand(["sleep", "600"], budget=budget) as launch:
        assert launch.attach() == 128 + signal.SIGTERM


@pytest.mark.parametrize("agent", MODEL_BY_AGENT)
@pytest.mark.agent_cli
def test_no_sandbox_agent_uses_policy_instead_of_own_settings(tmp_path, agent):
    run_in_namespace(run_agent_without_sandbox, tmp_path, agent)
