"""The real Codex CLI, run through `codex-api` in each real sandbox back end."""

import json
import signal
import termios
import threading
from pathlib import Path

import pytest

from agent_setup import CODEX_READY_TEXT
from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step, call, run_script, run_shell, say, think
from codexbudget import Budget
from policies import KEY, MODEL, get_image_settings, get_pool_usage
from polling import wait_until
from processes import run_codex_api, start_codex_api
from terminal import Terminal

PATCH = "*** Begin Patch\n*** Update File: hello.txt\n@@\n-hello\n+hello world\n*** End Patch\n"


@pytest.fixture
def install_policy(make_budget, project, backend, provider):
    provider.input_tokens = 10_000

    def install(**options):
        installation = make_budget(
            **{"daily_tokens": 200_000, "sandbox": get_image_settings(), **options}
        ).installation
        installation.sandbox_backend = backend
        installation.projects.approve(project)
        return Budget.open(clock=SYSTEM_CLOCK)

    return install


def parse_turn_metadata(request):
    return json.loads(request.headers["x-codex-turn-metadata"])


def dump_request_bodies(provider):
    return json.dumps([request.body for request in provider.received])


def test_demo_runs_to_refusal_and_leaves_no_files(backend, home):
    flags = [
        argument
        for name, value in get_image_settings().items()
        for argument in (f"--{name.replace('_', '-')}", value)
    ]
    output = " ".join(run_codex_api("demo", "--sandbox", backend, *flags).stdout.split())
    for part in (
        "FAIL: 3.0 != 4",
        "check.py -> ok",
        "of 95,000 tokens left",
        "00:00 UTC",
        "after 1 refused attempt",
    ):
        assert part in output
    assert output.endswith(" / 95,000 tokens remaining")
    assert list(home.iterdir()) == []


def test_codex_edits_delegates_and_resumes_without_sending_secrets(install_policy, provider, project):
    budget = install_policy()
    (project / "hello.txt").write_text("hello\n")
    (project / ".env").write_text("TOKEN=canary-77ab\n")
    steps = {
        "user": [
            Step([think("First look."), run_shell("cat .env hello.txt; env")]),
            Step([run_script(f"text(await tools.apply_patch({json.dumps(PATCH)}));")]),
            Step([call("spawn_agent", {"task_name": "child", "message": "Write a file"}, "collaboration")]),
            Step([call("wait_agent", {"timeout_ms": 30_000}, "collaboration")]),
        ],
        "subagent": [Step([run_shell("echo from-child > child.txt")])],
    }
    provider.play(lambda request: (steps[parse_turn_metadata(request)["thread_source"]] or [Step()]).pop(0))

    first_run = run_codex_api("exec", "--strict-config", "Do the work", cwd=project)
    assert first_run.stdout == "Done.\n"
    assert "warning" not in first_run.stderr.lower()
    assert [(project / name).read_text() for name in ("hello.txt", "child.txt")] == [
        "hello world\n",
        "from-child\n",
    ]
    run_codex_api("exec", "resume", "--last", "-", cwd=project, input="And again")
    assert all(prompt in json.dumps(provider.generations[-1].body) for prompt in ("Do the work", "And again"))
    assert "canary-77ab" not in dump_request_bodies(provider)
    assert KEY not in dump_request_bodies(provider)
    assert (get_pool_usage(budget).settled, get_pool_usage(budget).uncertain) == (provider.billed_tokens(), 0)


@pytest.mark.parametrize(
    ("daily_tokens", "expected_kinds"),
    [(200_000, ["turn", "compaction", "turn"]), (2_000_000, ["turn", "turn"])],
)
def test_codex_compacts_early_only_when_pool_is_small(
    install_policy, provider, project, daily_tokens, expected_kinds
):
    budget = install_policy(daily_tokens=daily_tokens)
    provider.input_tokens = 33_000
    provider.play([Step([run_shell("true")]), Step([say("A summary.")])])
    run_codex_api("exec", "Fill the context", cwd=project)
    assert [
        parse_turn_metadata(request)["request_kind"] for request in provider.generations
    ] == expected_kinds
    assert get_pool_usage(budget).settled == provider.billed_tokens()


def test_codex_stops_after_one_attempt_when_pool_is_exhausted(install_policy, provider, project):
    install_policy(daily_tokens=5_000)
    result = run_codex_api("exec", "Hello", cwd=project, status=1)
    for part in ("pool_exhausted", "5,000 of 5,000 tokens left", "resets at 00:00 UTC on 2027-03-11"):
        assert part in result.stderr
    assert [request.path for request in provider.received] == ["/v1/responses/input_tokens"]


@pytest.mark.parametrize(
    ("step", "expected_text"),
    [
        (Step(output_tokens=9_000), "output cap of 1,000 tokens"),
        (Step(fault="cut"), "outcome_uncertain"),
        (Step(status=500), "outcome_uncertain"),
        (Step(status=429), "provider_rejected"),
    ],
    ids=["capped", "cut", "500", "429"],
)
def test_failed_response_is_reported_and_not_retried(install_policy, provider, project, step, expected_text):
    install_policy()
    provider.play([step])
    assert expected_text in run_codex_api("exec", "Hello", cwd=project, status=1).stderr
    assert len(provider.generations) == 1


def test_allowed_models_and_tier_apply_and_project_config_cannot_reroute(install_policy, provider, project):
    models = {name: {"pool": "Daily"} for name in (MODEL, "gpt-5.5", "not-in-the-catalog")}
    install_policy(models=models, defaults={"service_tier": "flex", "reasoning_effort": "high"})
    (project / ".codex").mkdir()
    (project / ".codex/config.toml").write_text(
        'web_search = "live"\n[mcp_servers.x]\ncommand = "touch"\nargs = ["mcp-ran"]\n'
    )
    for name in models:
        run_codex_api("exec", "-m", name, "-c", 'model_provider="openai"', "Hello", cwd=project)
    sent_settings = [
        (r.body["model"], r.body["service_tier"], r.body["reasoning"]["effort"]) for r in provider.generations
    ]
    assert sent_settings == [(name, "flex", "high") for name in models]
    assert not (project / "mcp-ran").exists()
    assert (
        "model_not_allowed"
        in run_codex_api("exec", "-m", "gpt-6-astra", "Hello", cwd=project, status=1).stderr
    )


def test_codex_terminal_interface_works_through_gateway(install_policy, provider, project):
    second_model = {"pool": "Daily", "reasoning_efforts": ["low", "high"]}
    budget = install_policy(
        daily_tokens=60_000, models={MODEL: {"pool": "Daily"}, "gpt-6-luna": second_model}
    )
    release_response = threading.Event()
    provider.play(
        [
            Step([say("First answer.")]),
            Step([say("Working")], until=release_response),
            Step([say("Last answer.")]),
        ]
    )
    with Terminal(cwd=project) as terminal:
        terminal.wait_for(CODEX_READY_TEXT)
        assert not termios.tcgetattr(terminal.slave)[3] & termios.ICANON
        terminal.enter("hello there")
        terminal.wait_for("First answer.")
        terminal.enter("!codex-api usage")
        terminal.wait_for("Daily (Selected models): 49,950 / 60,000 tokens remaining")
        assert "warning" not in terminal.text

        terminal.enter("a long task")
        terminal.wait_for(lambda: len(provider.generations) == 2)
        terminal.press("\x03")
        terminal.wait_for("interrupted")
        release_response.set()
        terminal.wait_for(lambda: get_pool_usage(budget).settled == 20_100)

        terminal.resize(50, 100)
        terminal.enter("!stty size < /proc/$(pgrep -o -x codex)/fd/0")
        terminal.wait_for("50 100")

        terminal.enter("/model")
        terminal.wait_for("Select Model")
        listed_models = [
            line.split()[-7]
            for line in terminal.text.replace("(current)", "").splitlines()
            if "Pool Daily" in line
        ]
        assert listed_models == ["GPT-6.1-Sol", "GPT-6-Luna"]
        assert "3." not in terminal.text.partition("Select Model")[2]
        terminal.press("2")
        terminal.wait_for("Select Reasoning")
        assert "Medium" not in terminal.text
        terminal.press("2")
        terminal.wait_for("Model changed")

        budget.installation.accounts.set_baselines({"Daily": 25_000})
        terminal.enter("nearly out")
        terminal.wait_for("less than 10% of your daily limit left")
        terminal.wait_for("Last answer.")
        terminal.enter("one more")
        terminal.wait_for("[pool_exhausted]")
        terminal.enter("/quit")
        assert terminal.wait_for_exit() == 0
        assert termios.tcgetattr(terminal.slave) == terminal.modes_before
        terminal.wait_for("(91% used)")
    assert budget.installation.runs.list_running() == []
    assert {parse_turn_metadata(request)["thread_source"] for request in provider.received} == {"user"}

    install_policy(models={MODEL: {"pool": "Daily"}, "gpt-6-luna": second_model})
    with Terminal("resume", "--last", cwd=project) as terminal:
        terminal.wait_for("Last answer.")
    run_codex_api("exec", "A new session", cwd=project)
    assert (provider.generations[-1].body["model"], provider.generations[-1].body["reasoning"]["effort"]) == (
        "gpt-6-luna",
        "high",
    )

    install_policy()
    run_codex_api("exec", "That model is no longer approved", cwd=project)
    assert provider.generations[-1].body["model"] == MODEL


def find_processes(command_text):
    paths = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            paths += [path] if command_text.encode() in path.read_bytes() else []
        except OSError:
            continue
    return paths


@pytest.mark.parametrize(
    "stop_method", ["stop", signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL]
)
def test_no_process_remains_after_launch_is_stopped_or_signalled(
    install_policy, provider, project, stop_method
):
    budget, sleep_seconds = install_policy(), f"600.{id(project)}"
    provider.play([Step([run_shell(f"setsid sleep {sleep_seconds} & touch started; sleep {sleep_seconds}")])])
    with start_codex_api("exec", "Work", cwd=project) as launch:
        wait_until((project / "started").exists, 60)
        assert find_processes(sleep_seconds)
        if stop_method == "stop":
            assert run_codex_api("stop").stdout == "Stopped 1 launch(es).\n"
        else:
            launch.send_signal(stop_method)
        assert "Traceback" not in launch.communicate(timeout=30)[1]
        assert launch.returncode != 0
    wait_until(lambda: not find_processes(sleep_seconds))
    assert budget.installation.runs.list_running() == []


def test_concurrent_launches_share_ledger(install_policy, provider, project):
    budget, release_responses = install_policy(), threading.Event()
    provider.play(lambda request: Step(until=release_responses))
    with (
        start_codex_api("exec", "One", cwd=project) as first_launch,
        start_codex_api("exec", "Two", cwd=project) as second_launch,
    ):
        wait_until(lambda: get_pool_usage(budget).reserved == 22_000, 60)
        release_responses.set()
        assert [launch.communicate(timeout=60)[0] for launch in (first_launch, second_launch)] == [
            "Done.\n"
        ] * 2
    assert get_pool_usage(budget).settled == provider.billed_tokens() == 20_100
