"""Tests of Mission Control and `ccxray top`, driven by key presses on a pseudoterminal."""

import json
import time

import anyio
import pytest

from ccxray_core.observation import Quota, Title
from ccxray_core.turn import ToolResult
from codexbudget_frontends import dashboard
from codexbudget_frontends.herdr import AgentMonitor, MissionControl
from herdr_fixtures import record_conversation, run_herdr_command, start_launch
from polling import wait_until
from processes import run_ccxray
from turns import build_tool_call

UNTRUSTED_TEXT = "[red]x[/] \x1b]0;mine\x07\x1b[2J 日本語"


@pytest.fixture
def panes(herdr, history):
    quota = Quota(agent="claude", window_minutes=300, used_percent=62, observed_at=time.time())
    record_conversation(
        history,
        "healthy",
        5,
        10,
        observation_fields={"titles": [Title(session_id="healthy", text=UNTRUSTED_TEXT)], "quotas": [quota]},
    )
    record_conversation(history, "full", 70, 80, 91)
    for name in ("c1", "c2"):
        observation_fields = {"results": [ToolResult(call_id=name, failures=1)]}
        record_conversation(
            history,
            "failing",
            20,
            tool_calls=(build_tool_call(name, "Bash"),),
            observation_fields=observation_fields,
        )
    panes_by_name = {
        "healthy": herdr.add_pane(UNTRUSTED_TEXT, agent="claude", session="healthy", status="working"),
        "finished": herdr.add_pane("finished", agent="claude", session="healthy", status="done"),
        "unlinked": herdr.add_pane("unlinked", agent="codex", status="idle"),
        "full": herdr.add_pane("full", agent="claude", session="full", status="working"),
        "failing": herdr.add_pane("failing", agent="claude", session="failing", status="working"),
        "far": herdr.add_pane("far", workspace="w2", agent="grok", status="blocked"),
    }
    herdr.focused = panes_by_name["healthy"]
    return panes_by_name


def get_row_names(screen):
    return [line.split()[1] for line in screen.text.splitlines()[2:] if line[1:3] in ("● ", "▲ ", "✓ ", "· ")]


@pytest.mark.subprocess
def test_mission_control_keys_navigate_filter_refresh_and_quit(herdr, history, panes):
    herdr.invoke("mission-control")
    screen = herdr.focused
    screen.wait_for("this workspace ● 2 urgent ▲ 1 to watch ✓ 1 done · 1 fine")
    screen.wait_for("2 calls · 2 failed · Bash 2")
    ranked = ["shop/failing", "shop/full", "shop/unlinked", "shop/finished", "shop/[red]x[/]"]
    wait_until(lambda: get_row_names(screen) == ranked)
    screen.press("jjk")
    screen.wait_for("91% · 182.0K of 200.0K (declared) · +21 points")
    screen.wait_for("Quota 5h 62% used")

    herdr.update_pane(panes["unlinked"], status="blocked")
    screen.press("r")
    wait_until(lambda: get_row_names(screen)[:1] == ["shop/unlinked"])
    screen.press("\r")
    wait_until(lambda: herdr.focused is panes["full"])

    screen.press("w")
    screen.wait_for("docs/far")
    # The keys arrive in one read, as over a slow connection. The filter must receive r, k and f as text.
    screen.press("fGrok far\r")
    wait_until(lambda: get_row_names(screen) == ["docs/far"])
    screen.press("\r")
    wait_until(lambda: herdr.focused is panes["far"])
    screen.press("\x1b")
    screen.wait_for("shop/failing")
    screen.press("?")
    screen.wait_for("the window is assumed")

    herdr.stop()
    screen.press("r")
    screen.wait_for("Herdr does not respond")
    herdr.start()
    screen.press("r")
    screen.wait_for("shop/failing")
    screen.press("q")
    assert screen.process.wait(60) == 0


def test_dashboard_key_opens_selected_session_without_herdr(herdr, history, panes, monkeypatch):
    opened_session_ids = []
    monkeypatch.setattr(dashboard, "open_dashboard", opened_session_ids.append)

    async def run_app():
        app = MissionControl(AgentMonitor(history))
        async with app.run_test(size=(200, 40)) as pilot:
            while app.selected_status is None:
                await pilot.pause(0.02)
            await pilot.press("down", "d")
            wait_until(lambda: opened_session_ids)

    herdr.stop()
    anyio.run(run_app)
    assert opened_session_ids == ["full"]


@pytest.mark.subprocess
def test_top_escapes_untrusted_text_on_wide_terminal(herdr, panes):
    herdr.screen_size = (200, 30)
    screen = herdr.add_pane(command=["env", "-u", "HERDR_ENV", "ccxray", "top"])
    screen.wait_for("context full: Compact, or start a new session.")
    screen.press("k")
    screen.wait_for(r"Session [red]x[/] \x1b]0;mine\x07\x1b[2J 日本語")
    assert "mine" not in screen.screen.title and herdr.requests == []


@pytest.mark.subprocess
def test_top_json_ranks_launches_and_recent_sessions(herdr, history, panes):
    start_launch(herdr.add_shell(), "new")
    agents = json.loads(run_ccxray("top", "--json").stdout)["agents"]
    assert [agent["attention"]["concern"] for agent in agents] == [
        "failing",
        "context_full",
        "waiting",
        "fine",
    ]
    assert agents[1]["session"]["totals"]["nano_usd"] == history.totals(session="full").nano_usd


@pytest.mark.subprocess
def test_mission_control_prints_plain_table_when_piped(herdr, panes):
    start_launch(herdr.add_shell(), "new")
    output = run_herdr_command(herdr, "mission-control").stdout
    assert "docs/far" in output and "\x1b" not in output and max(map(len, output.splitlines())) <= 80


@pytest.mark.subprocess
def test_top_prints_one_error_line_when_textual_is_missing(herdr, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['textual'] = None\n")
    screen = herdr.add_pane(command=["ccxray", "top"], env={"PYTHONPATH": str(tmp_path)})
    screen.wait_for("pip install '.[herdr]'")
    assert screen.process.wait(60) == 1 and screen.text.startswith("ccxray: Mission Control needs an extra.")
