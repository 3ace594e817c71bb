"""The `codex-api` commands for setup, the policy, usage, keys and `serve`."""

import json
import signal
import sys

import pytest

from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step
from codexbudget import Code
from docs_parser import PROGRAMS, get_subcommands
from gateway_requests import get_refusal_code, post_request
from in_process import invoke_codex_api
from policies import KEY, MODEL, build_policy_text, get_image_settings
from processes import run_codex_api, run_program, serve_gateway
from terminal import Terminal


@pytest.fixture
def policy_file(tmp_path, provider):
    provider.clock = SYSTEM_CLOCK
    path = tmp_path / "custom.toml"
    text = build_policy_text(
        provider.base_url, daily_tokens=100_000, safety_margin_percent=5, sandbox=get_image_settings()
    )
    path.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    return path


@pytest.fixture
def state_directory(policy_file, home):
    """The state directory of an installation that has a policy and a key."""
    invoke_codex_api("policy", "apply", policy_file, "--yes")
    invoke_codex_api("credentials", "set", "openai", input=f"{KEY}\n")
    return home / "state"


def read_pool_usage():
    return json.loads(invoke_codex_api("usage", "--json").stdout)["pools"][0]


@pytest.mark.parametrize("command", ["usage", "report", "serve", "policy show", "exec hello", "reconcile"])
@pytest.mark.subprocess
def test_command_before_setup_names_setup_and_creates_no_state(command, home, project):
    assert "codex-api setup" in run_codex_api(*command.split(), status=1, cwd=project).stderr
    assert not (home / "state").exists()


def test_setup_with_yes_stores_key_and_runs_codex(policy_file, project, home, backend, provider):
    (project / "key.txt").write_bytes(f"\ufeff{KEY}\r\n\r\n".encode())
    flags = (
        "--project",
        project,
        "--policy",
        policy_file,
        "--key-file",
        project / "key.txt",
        "--sandbox",
        backend,
    )
    output = run_codex_api("setup", "--yes", *flags, "--baseline", "Daily=5,000").stdout
    for expected_text in ("about 3 Codex requests", f"Codex ran in {backend}", "90,000 / 95,000", "Ready"):
        assert expected_text in output
    assert KEY not in output
    assert (home / "state/openai.key").stat().st_mode & 0o777 == 0o600
    assert provider.received == []
    assert json.loads(run_codex_api("doctor", "--json").stdout)["ok"]
    assert run_codex_api("exec", "Hello", cwd=project).stdout == "Done.\n"


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_first_launch_prompts_for_setup_and_defaults_to_free_only(project, backend):
    with Terminal(cwd=project) as terminal:
        inputs = {
            "Project directory": "",
            "Model": "",
            "Tokens a day": "lots",
            "not a whole number": "200000",
        }
        inputs |= {"Billing (": "", "already used": "", "API key": KEY, "Save this": "y", "Which (": ""}
        for prompt, text in inputs.items():
            terminal.wait_for(prompt)
            terminal.read_for(0.1)
            terminal.press(text + "\r")
        assert terminal.wait_for_exit() == 1
        terminal.wait_for("190,000 / 190,000 tokens remaining")
        terminal.wait_for("[free_use_unverified]")
        assert terminal.text.count("Record it with") == 1
        assert KEY not in terminal.text
    run_codex_api("billing", "verify", "--yes", "--evidence", "the data controls page")
    assert "verified until" in run_codex_api("billing", "show").stdout


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_project_is_approved_once_and_home_directory_never(state_directory, project, home, backend):
    assert "project_unsafe" in run_codex_api("--approve-project", "exec", "Hi", cwd=home, status=1).stderr
    assert "codex-api project add" in run_codex_api("exec", "Hi", cwd=project, status=1).stderr
    run_codex_api("--approve-project", "exec", "Hi", cwd=project)
    run_codex_api("exec", "Hi", cwd=project)
    run_codex_api("project", "remove", project)
    with Terminal("exec", "Hi", cwd=project) as terminal:
        terminal.wait_for("Let the agent")
        terminal.press("y\r")
        assert terminal.wait_for_exit() == 0
    assert run_codex_api("project", "list").stdout == f"{project}\n"


@pytest.mark.subprocess
def test_setup_with_invalid_baseline_saves_nothing(policy_file, project, home):
    run_codex_api("setup", "--yes", "--policy", policy_file, "--baseline", "Nope=5", cwd=project, status=2)
    assert not (home / "state").exists()


@pytest.mark.subprocess
def test_prompt_without_terminal_is_usage_error_that_names_flag(policy_file, project):
    assert "--project" in run_codex_api("setup", cwd=project, status=2).stderr
    assert "--digest" in run_codex_api("policy", "apply", policy_file, status=2).stderr


@pytest.mark.subprocess
def test_usage_prints_documented_text_and_json_without_calling_provider(state_directory, provider):
    assert run_codex_api("usage").stdout == "Daily (Selected models): 95,000 / 95,000 tokens remaining\n"
    output = json.loads(run_codex_api("usage", "--json").stdout)
    assert output["resets_at"].endswith("T00:00:00Z")
    assert output["resets_at"] > output["date"]
    zeros = dict.fromkeys(("granted", "baseline", "settled", "reserved", "uncertain", "carried"), 0)
    assert output["pools"] == [
        {
            "id": "Daily",
            "label": "Selected models",
            "ceiling": 95_000,
            "remaining": 95_000,
            "margin": 5_000,
            "unit": "tokens",
            "period": "day",
            "is_low": False,
            **zeros,
        }
    ]
    assert provider.received == []


@pytest.mark.subprocess
def test_policy_apply_requires_digest_from_check(state_directory, policy_file):
    policy_file.write_bytes(policy_file.read_bytes().replace(b"100000", b"200000"))
    check_output = run_codex_api("policy", "check", policy_file).stdout
    assert "~ pools.Daily.daily_tokens = 200000 (was 100000)" in check_output
    assert (
        "review_required"
        in run_codex_api("policy", "apply", policy_file, "--digest", "0" * 64, status=1).stderr
    )
    assert read_pool_usage()["ceiling"] == 95_000
    run_codex_api("policy", "apply", policy_file, "--digest", check_output.split()[-1])
    assert read_pool_usage()["ceiling"] == 190_000
    assert json.loads(run_codex_api("policy", "show", "--json").stdout)["digest"] == check_output.split()[-1]


@pytest.mark.subprocess
def test_invalid_policy_prints_one_error_and_changes_nothing(state_directory, policy_file):
    policy_file.write_bytes(policy_file.read_bytes().replace(b"daily_tokens", b"daily_limit"))
    (line,) = run_codex_api("policy", "apply", policy_file, "--yes", status=1).stderr.splitlines()
    assert f"{policy_file}: pools.Daily.daily_limit is not a known key. Did you mean daily_tokens?" in line
    assert read_pool_usage()["ceiling"] == 95_000


@pytest.mark.subprocess
def test_manual_policy_edit_refuses_requests_until_applied_or_restored(state_directory):
    policy_path = state_directory / "policy.toml"
    with serve_gateway() as gateway:
        policy_path.write_bytes(policy_path.read_bytes() + b"# only a comment")
        assert post_request(gateway).status_code == 200
        policy_path.write_bytes(policy_path.read_bytes().replace(b"100000", b"900000"))
        assert get_refusal_code(post_request(gateway)) == "policy_edited"
        assert "edited by hand (pools.Daily.daily_tokens)" in run_codex_api("usage").stderr
        assert read_pool_usage()["ceiling"] == 95_000
        run_codex_api("policy", "apply", "--yes")
        assert (post_request(gateway).status_code, read_pool_usage()["ceiling"]) == (200, 855_000)
        policy_path.write_text("not = [toml")
        assert get_refusal_code(post_request(gateway)) == "policy_edited"
        run_codex_api("policy", "restore")
        assert post_request(gateway).status_code == 200
    assert read_pool_usage()["settled"] == 3_150


@pytest.mark.subprocess
def test_report_shows_uncertain_hold_and_reconcile_resolves_it(state_directory, provider):
    provider.play([Step(cached_tokens=600), Step(status=500)])
    with serve_gateway() as gateway:
        post_request(gateway), post_request(gateway)
    report = " ".join(run_codex_api("report").stdout.split())
    for expected_text in (
        "confirmed 1,050",
        "uncertain 2,000",
        "margin 5,000",
        f"{MODEL} settled 1,000 600 50 1,050",
    ):
        assert expected_text in report
    assert "uncertain - - - 2,000 $0.013 the provider returned status 500" in report
    (hold,) = json.loads(run_codex_api("reconcile", "--json").stdout)["uncertain"]
    run_codex_api("reconcile", hold["id"], "--unused", status=2)
    for _ in range(2):
        run_codex_api("reconcile", hold["id"], "--actual", "1,050", "--reason", "the usage page")
    assert (read_pool_usage()["settled"], read_pool_usage()["uncertain"]) == (provider.billed_tokens(), 0)


@pytest.mark.subprocess
def test_lost_ledger_is_reported_by_doctor_and_replaced_by_reconcile(state_directory):
    (state_directory / "ledger.sqlite3").unlink()
    assert "ledger_lost" in run_codex_api("usage", status=1).stderr
    assert "ledger_lost" in run_codex_api("doctor", status=1).stdout
    run_codex_api("reconcile", "--new-ledger", "--baseline", "Daily=15000")
    assert read_pool_usage()["remaining"] == 80_000


@pytest.mark.parametrize("stop_method", ["stop", signal.SIGTERM, signal.SIGINT])
@pytest.mark.subprocess
def test_serve_exits_with_0_when_stopped(state_directory, stop_method):
    with serve_gateway() as gateway:
        run_codex_api("stop") if stop_method == "stop" else gateway.send_signal(stop_method)
        assert (gateway.communicate(timeout=30), gateway.returncode) == (("", ""), 0)
    assert run_codex_api("stop").stdout == "Nothing is running.\n"


@pytest.mark.subprocess
def test_invalid_key_is_rejected_without_being_printed(state_directory):
    for text in ("", f"OPENAI_API_KEY={KEY}", f"{KEY}\n{KEY}"):
        assert KEY not in run_codex_api("credentials", "set", "openai", input=text, status=1).stderr
    assert (state_directory / "openai.key").read_text() == KEY


def test_explain_describes_every_code():
    entries = json.loads(invoke_codex_api("explain", "--json").stdout)
    assert [entry["code"] for entry in entries if entry["meaning"] and entry["next_step"]] == list(Code)
    assert "Next: Wait for the reset" in invoke_codex_api("explain", "POOL_EXHAUSTED").stdout


@pytest.mark.subprocess
def test_explain_suggests_code_for_typo():
    assert "Did you mean pool_exhausted?" in run_codex_api("explain", "pool_exausted", status=2).stderr


@pytest.mark.subprocess
def test_mistyped_command_is_not_sent_as_prompt(state_directory, provider):
    assert "Did you mean usage?" in run_codex_api("usgae", status=2).stderr
    assert provider.received == []


def test_help_lists_commands():
    listed_names = {
        line.split()[0] for line in invoke_codex_api("--help").stdout.splitlines() if line.strip()
    }
    assert listed_names >= get_subcommands(PROGRAMS["codex-api"]).keys()


def test_policy_template_passes_policy_check(tmp_path):
    path = tmp_path / "template.toml"
    path.write_text(invoke_codex_api("policy", "template", "--preset", "legacy-five").stdout)
    assert "+ pools.B.daily_tokens = 2500000" in invoke_codex_api("policy", "check", path).stdout


@pytest.mark.subprocess
def test_state_directory_that_cannot_be_created_is_state_unavailable(policy_file):
    blocked = {"CODEX_API_HOME": f"{policy_file}/state"}
    assert (
        "state_unavailable"
        in run_codex_api("policy", "apply", policy_file, "-y", env=blocked, status=1).stderr
    )


@pytest.mark.parametrize(
    "command", ["--help", "usage", "doctor", "tools status", "demo", "--approve-project exec Hi"]
)
@pytest.mark.subprocess
def test_command_without_sandbox_extra_succeeds_or_names_extra(state_directory, project, command):
    extras = [
        "codex_cli_bin",
        "cryptography",
        "docker",
        "inotify_simple",
        "justhtml",
        "mcp",
    ]
    program = f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
    program += "from codexbudget_frontends.codex_api import main; main()"
    should_succeed = command in ("--help", "usage", "tools status")
    completed_process = run_program(
        sys.executable, "-c", program, *command.split(), cwd=project, status=0 if should_succeed else 1
    )
    assert should_succeed or "pip install '.[sandbox]'" in completed_process.stdout + completed_process.stderr


@pytest.mark.parametrize(("agent", "model"), [("claude", "claude-"), ("grok", "grok-"), ("python", "gpt-")])
@pytest.mark.subprocess
def test_first_launch_suggests_model_of_its_agent(project, agent, model):
    with Terminal("run", "--", agent, cwd=project) as terminal:
        terminal.wait_for("Project directory")
        terminal.enter("")
        terminal.wait_for(f"Model [{model}")
