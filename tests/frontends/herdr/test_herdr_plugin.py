"""Tests of the plugin's installation, actions and panes, as the fake Herdr runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from importlib.metadata import version

import pytest

from agent_clis import run_in_namespace
from ccxray_core import RecordError
from ccxray_core.agents import AGENTS
from ccxray_core.hub import running_hubs
from ccxray_core.turn import Prompt, ToolSchema
from codexbudget_frontends.herdr import HerdrClient
from fake_herdr import PLUGIN
from herdr_fixtures import record_conversation, run_herdr_command, start_launch
from herdr_scenarios import run_two_codex_panes, submit_codex_prompt
from policies import get_image_settings
from polling import wait_until
from processes import ROOT
from turns import build_tool_call

MINIMAL_PATH = "/usr/bin:/bin"


def test_manifest_declares_documented_actions():
    manifest = tomllib.loads((PLUGIN / "herdr-plugin.toml").read_text())
    assert manifest["version"] == version("codexbudget")
    page = (ROOT / "docs/herdr.md").read_text()
    assert [action["id"] for action in manifest["actions"] if f"`{action['id']}`" not in page] == []
    assert {action["id"] for action in manifest["actions"]} >= {
        *("quick-start", "mission-control", "doctor"),
        *(f"launch-{agent}" for agent in AGENTS),
        *("focus-attention", "open-dashboard", "refresh-badges", "usage-summary"),
        *(
            f"{operation}-{section}"
            for operation in ("install", "remove")
            for section in ("sidebar-summary", "keybindings")
        ),
    }


def test_fake_herdr_records_schema_violations(herdr):
    if not herdr.schema:
        pytest.skip("needs Herdr's schema: set TEST_HERDR_SCHEMA")
    pane, tokens = herdr.add_pane(), {f"t{number}": "x" for number in range(17)}
    with pytest.raises(RecordError, match="invalid metadata token"):
        HerdrClient().call("pane.report_metadata", pane_id=pane.id, source="s", tokens=tokens, ttl_ms=1)
    herdr.update_pane(pane, status="no such status")
    HerdrClient().call("session.snapshot")
    assert [kind for kind, _ in herdr.violations] == ["request", "success_response"]
    herdr.violations.clear()


@pytest.mark.parametrize("install_command", ["ccxray herdr install", "herdr plugin install"])
@pytest.mark.subprocess
def test_installed_plugin_runs_with_minimal_server_environment(herdr, history, home, install_command):
    herdr.manifest, user_environment = None, dict(herdr.environment)
    if install_command == "ccxray herdr install":
        assert "Linked the plugin" in run_herdr_command(herdr, "install").stdout
        assert not herdr.config.exists()
    else:
        herdr.install(user_environment, home / "moved checkout")
    server_environment = {
        name: user_environment[name]
        for name in user_environment
        if name.startswith(("HERDR_", "HOME", "LANG", "DOCKER"))
    }
    herdr.environment = server_environment | {"PATH": MINIMAL_PATH}
    try:
        record_conversation(history, "s1", 50)
        pane = herdr.add_pane(agent="claude", session="s1")
        herdr.invoke("refresh-badges")
        assert herdr.get_badge(pane)["context"][0].endswith(" 50%")
        herdr.invoke("quick-start")
        herdr.focused.wait_for("Claude Code ~/bin/claude")
    finally:
        herdr.environment = user_environment


@pytest.mark.subprocess
def test_install_from_wheel_uses_packaged_manifest(herdr, tmp_path):
    argv = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(argv, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    manifest = tmp_path / "site/codexbudget_frontends/herdr/plugin/herdr-plugin.toml"
    manifest.write_text(manifest.read_text().replace('name = "ccxray"', 'name = "from the wheel"'))
    run_herdr_command(herdr, "install", PYTHONPATH=str(tmp_path / "site"))
    assert herdr.manifest["name"] == "from the wheel"


@pytest.mark.subprocess
def test_uninstall_removes_config_entries_link_and_badges(herdr):
    herdr.config.parent.mkdir(parents=True)
    herdr.config.write_text("# mine")
    pane = herdr.add_pane(agent="claude")
    run_herdr_command(herdr, "install", "--sidebar", "--keys")
    assert herdr.render_sidebar(pane) == ["not linked"]
    wait_until(lambda: herdr.get_calls("plugin.list"))
    run_herdr_command(herdr, "uninstall")
    wait_until(lambda: not herdr.is_watched())
    assert (herdr.config.read_text(), herdr.manifest, herdr.get_tokens(pane)) == ("# mine", None, {})


@pytest.mark.subprocess
def test_error_names_missing_ccxray_or_herdr_executable(herdr, home):
    if not shutil.which("ccxray", path=f"{MINIMAL_PATH}:/usr/local/bin:/opt/homebrew/bin"):
        herdr.environment["PATH"] = MINIMAL_PATH
        assert "ccxray is not installed" in herdr.invoke("doctor", status=1).stderr
    herdr.stop()
    stderr = run_herdr_command(herdr, "install", status=1, HERDR_BIN_PATH="", PATH=str(home)).stderr
    assert "`herdr` is not on PATH" in stderr


@pytest.mark.subprocess
def test_launched_agent_is_matched_and_keeps_running_after_herdr_stops(herdr, project):
    herdr.focused = herdr.add_pane(workspace="w2", cwd=project)
    herdr.invoke("launch-grok")
    pane = herdr.focused
    pane.wait_for(f"grok is in {project}.")
    herdr.detect_agent(pane, "grok")
    assert (pane.label, pane.ids["workspace_id"]) == ("grok", "w2")
    assert herdr.get_badge(pane)["note"] == ("ready", "neutral")

    herdr.stop()
    pane.press("\r")
    pane.wait_for("No traffic from grok")
    pane.press("ccxray claude; echo status $?\r")
    pane.wait_for("claude is in")
    pane.press("\r")
    pane.wait_for("status 0")


@pytest.mark.subprocess
def test_quick_start_changes_settings_and_launches_agent(herdr, home, project):
    (home / "bin/grok").unlink()
    herdr.focused = herdr.add_pane(cwd=project)
    herdr.invoke("quick-start")
    screen, is_confirmed = herdr.focused, False
    screen.wait_for("✓ herdr ✓ plugin ✓ command")
    screen.wait_for("Sandboxed Codex not set up")
    for keys, expected_text in [
        ("s", "y or n"),
        ("n", "Nothing was changed."),
        ("s", "Add them to ~/.config/herdr/config.toml?"),
        ("y", "Sidebar badges on"),
        ("n", "Notifications blocked"),
        ("j", "▸ 1"),
        ("\x1b[B", "▸ 2"),
    ]:
        screen.press(keys)
        screen.wait_for(expected_text)
        is_confirmed |= keys == "y"
        assert herdr.config.exists() == is_confirmed
    screen.press("\r")
    assert screen.process.wait(60) == 0
    herdr.focused.wait_for(f"codex is in {project}.")
    herdr.focused.press("\r")
    herdr.focused.wait_for("No traffic from codex")


@pytest.mark.subprocess
def test_focus_attention_selects_most_urgent_unfocused_pane(herdr, history):
    record_conversation(history, "healthy", 10), record_conversation(history, "full", 95)
    herdr.add_pane(agent="claude", session="healthy")
    assert herdr.invoke("focus-attention").stdout == "No agent needs you.\n"
    full = herdr.add_pane(agent="claude", session="full")
    blocked = herdr.add_pane(agent="claude", session="healthy", status="blocked", workspace="w2")
    for expected in (blocked, full):
        herdr.invoke("focus-attention")
        assert herdr.focused is expected


@pytest.mark.subprocess
def test_focus_attention_ranks_launch_whose_agent_is_undetected(herdr, history):
    record_conversation(history, "full", 95, launch_id="hidden")
    pane = start_launch(herdr.add_shell(), "hidden")
    herdr.invoke("focus-attention")
    assert herdr.focused is pane


@pytest.mark.subprocess
def test_open_dashboard_selects_session_of_focused_pane(herdr, history):
    record_conversation(history, "other", 10), record_conversation(history, "focused", 10)
    herdr.add_pane(agent="claude", session="other")
    herdr.focused = herdr.add_pane(agent="claude", session="focused")
    assert herdr.invoke("open-dashboard").stdout == ""
    herdr.focused.wait_for("session=focused")
    for hub in running_hubs():
        os.kill(hub.pid, signal.SIGTERM)


@pytest.mark.subprocess
def test_footprint_recommends_nothing_below_five_sessions(herdr, history):
    prompt = Prompt(system="s", tools=(ToolSchema(name="mcp__big__x", server="big", size_bytes=8_000),))
    for number in range(4):
        record_conversation(
            history,
            f"s{number}",
            10,
            prompt=prompt,
            tool_calls=(build_tool_call(f"c{number}", "Skill", skill="pdf"),),
        )
    herdr.invoke("capability-footprint")
    herdr.focused.wait_for("big 2,000 0/1 0/4 observe")
    herdr.focused.wait_for("pdf 4")
    record_conversation(history, "fifth", 10, prompt=prompt)
    output = run_herdr_command(herdr, "capability-footprint").stdout
    assert "defer candidate" in output and "experimental" in output


@pytest.mark.subprocess
def test_usage_summary_pane_stays_open_until_key_press(herdr, history):
    record_conversation(history, "s1", 50)
    herdr.invoke("usage-summary")
    herdr.focused.wait_for("/code/app 1 100.0K 0 0 10 $0.30")
    herdr.focused.wait_for("Press any key")
    while herdr.focused.process.poll() is None:
        herdr.focused.press("x")
        time.sleep(0.1)
    assert herdr.focused.process.returncode == 0


@pytest.mark.subprocess
def test_doctor_reports_installation_and_pane_status(herdr, history):
    def run_doctor(status):
        checks = json.loads(run_herdr_command(herdr, "doctor", "--json", status=status).stdout)["checks"]
        return [f"{check['status']} {check['name']} {check['detail']}" for check in checks]

    record_conversation(history, "s1", 50)
    herdr.add_pane("a", agent="claude", session="s1"), herdr.add_pane("b", agent="codex")
    assert "problem pane shop/a (w1:p1) has no badge. Run `ccxray herdr refresh-badges`." in run_doctor(1)
    herdr.invoke("refresh-badges")
    checks = "\n".join(run_doctor(0))
    for expected_text in (
        "ok herdr 0.8.2",
        "ok command",
        "ok hub",
        "ok usage 1 turn",
        "by its session id",
        "install codex",
    ):
        assert expected_text in checks
    herdr.stop()
    assert run_doctor(1)[0].startswith("problem herdr Herdr does not respond")


@pytest.mark.agent_cli
def test_two_codex_panes_in_one_directory_get_separate_badges(tmp_path):
    run_in_namespace(run_two_codex_panes, tmp_path, os.environ.get("TEST_HERDR_SCHEMA", ""))


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_sandboxed_codex_badge_shows_budget(herdr, make_budget, project, provider, backend):
    provider.input_tokens = 47_500
    installation = make_budget(daily_tokens=200_000, sandbox=get_image_settings()).installation
    installation.sandbox_backend = backend
    installation.projects.approve(project)
    herdr.focused = herdr.add_pane(cwd=project)
    herdr.invoke("launch-codex-api")
    pane = herdr.focused
    assert "HERDR_AGENT=codex" in herdr.get_calls("pane.send_input")[0]["text"]
    submit_codex_prompt(pane, "A job")
    herdr.detect_agent(pane, "codex")
    wait_until(lambda: herdr.get_badge(pane).get("budget", [""])[0].startswith("152."), 60)
    wait_until(lambda: herdr.get_badge(pane)["context"][0].endswith(" 10%"))
