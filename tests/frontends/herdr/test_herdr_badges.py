"""Tests of the sidebar badge and the notifications, against the fake Herdr."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ccxray_core import RecordError
from ccxray_core.launch_registry import list_running_launches
from ccxray_core.observation import Quota, Title
from codexbudget import Budget, RunLimits
from codexbudget_frontends.herdr import BadgeUpdater, HerdrClient
from gateway_requests import post_request
from herdr_fixtures import record_conversation, run_herdr_command, start_launch
from policies import MODEL
from polling import wait_until
from processes import run_ccxray
from turns import build_usage, write_transcript

PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}


@pytest.fixture
def clock(clock):
    """The fake clock, set to the system time, because the plugin reads budgets with the system clock."""
    clock.advance(time.time() - clock.now())
    return clock


@pytest.fixture
def update_badges(herdr, history):
    """A function that runs one in-process badge update, `offset_seconds` after the current time."""
    updater = BadgeUpdater(HerdrClient(), history)

    def update(offset_seconds=0):
        herdr.clock_offset_seconds = offset_seconds
        return updater.update_once(time.time() + offset_seconds)

    return update


@pytest.mark.parametrize(
    ("percents", "fields", "line", "colour"),
    [
        ([9], {}, "░░░░░░░░░░░░░░▂     9%", "green"),
        ([0], {}, "░░░░░░░░░░░░░░▁     0%", "green"),
        ([100], {}, "░░░░░░░░░░░░░░█   100%", "red"),
        ([0, 25, 26, 45, 46, 60, 61, 85, 86, 80], {}, "░░░░░▁▂▃▃▅▅▆▆█▆    80%", "yellow"),
        ([30, 35, 40], {}, "░░░░░░░░░░░░▃▃▃   ↑40%", "green"),
        ([90, 85, 20], {}, "░░░░░░░░░░░░█▆▂   ↓20%", "green"),
        ([10, 81], {}, "░░░░░░░░░░░░░▂▆    81%", "red"),
        ([20, 40, 70, None], {}, "░░░░░░░░░░░▂▃▆░      ?", "neutral"),
        ([None, None], {}, "?", "neutral"),
        ([90] * 30 + [50] * 14, {}, "█▅▅▅▅▅▅▅▅▅▅▅▅▅▅    50%", "yellow"),
        ([90], {"context_window": None}, "░░░░░░░░░░░░░░█   90%?", "neutral"),
        ([50, 90, 130], {}, "░░░░░░░░░░░░▅██ ↑130%✗", "neutral"),
    ],
)
def test_context_line_shows_sparkline_percentage_and_colour(
    herdr, history, update_badges, percents, fields, line, colour
):
    record_conversation(history, "s1", *percents, **fields)
    pane = herdr.add_pane(agent="claude", session="s1")
    update_badges()
    assert herdr.get_badge(pane)["context"] == (line, colour)


@pytest.mark.parametrize(("sidebar", "columns"), [(18, 14), (36, 32), (0, 18), (4, 18), (90, 18)])
def test_badge_fits_sidebar_width(herdr, history, update_badges, sidebar, columns):
    record_conversation(history, "s1", *[99] * 3000, minutes_ago=59)
    record_conversation(history, "s1", 5000, None, 5000, minutes_ago=58)
    herdr.sidebar_width, pane = sidebar, herdr.add_pane(agent="claude", session="s1")
    update_badges()
    (trend, _), (note, _) = herdr.get_badge(pane)["context"], herdr.get_badge(pane)["note"]
    assert len(trend) == columns and trend.endswith(" ↑5000%✗")
    assert len(note) <= columns and note.startswith(str(history.totals().cost)) and note.endswith(" 58m")


@pytest.mark.subprocess
def test_note_line_shows_session_cost_until_an_alert_replaces_it(herdr, history, update_badges):
    record_conversation(history, "s1", 50, 50, minutes_ago=600)
    record_conversation(history, "s1", 50, minutes_ago=200)
    record_conversation(history, "s1", 10, minutes_ago=130, role="subagent")
    pane = herdr.add_pane(agent="claude", session="s1")
    update_badges()
    cost = json.loads(run_ccxray("usage", "--session", "s1", "--json").stdout)["totals"]["cost_usd"]
    assert herdr.get_badge(pane) == {
        "context": ("░░░░░░░░░░░░▅▅▅    50%", "yellow"),
        "note": (f"${cost:.2f} · 2h", "neutral"),
    }
    record_conversation(history, "s1", 90, observation_fields={"rate_limited": [("s1", time.time())]})
    update_badges()
    assert herdr.get_badge(pane) == {
        "context": ("░░░░░░░░░░░▅▅▅█   ↑90%", "red"),
        "note": ("rate limited", "red"),
    }
    assert len(herdr.get_tokens(pane)) == 2


def test_pane_is_matched_only_by_exact_session_id_of_its_own_agent(herdr, history, update_badges):
    record_conversation(history, "s1", 50, cwd="/code/app")
    same_directory = herdr.add_pane(agent="claude", cwd="/code/app")
    id_prefix = herdr.add_pane(agent="claude", cwd="/code/app", session="s")
    replaced_agent = herdr.add_pane(agent="claude", session="s1")
    herdr.update_pane(replaced_agent, agent="codex")
    by_path = herdr.add_pane(agent="claude", session="/anywhere/s1.jsonl")
    unsupported_panes = herdr.add_pane(), herdr.add_pane(agent="another")
    update_badges()
    assert (
        herdr.get_badge(same_directory)
        == herdr.get_badge(replaced_agent)
        == {"note": ("not linked", "neutral")}
    )
    assert herdr.get_badge(id_prefix) == {"context": ("?", "neutral"), "note": ("ready", "neutral")}
    assert herdr.get_badge(by_path)["context"][0].endswith(" 50%")
    assert [herdr.get_badge(pane) for pane in unsupported_panes] == [{}, {}]
    herdr.update_pane(by_path, agent=None)
    update_badges()
    assert herdr.get_badge(by_path) == {}


@pytest.mark.parametrize("reports_jobs", [True, False])
@pytest.mark.subprocess
def test_launches_in_one_directory_stay_matched_after_pane_moves(herdr, history, update_badges, reports_jobs):
    herdr.reports_jobs = reports_jobs
    first, second = (start_launch(herdr.add_shell(agent="claude"), name) for name in ("one", "two"))
    record_conversation(history, "s2", 70, launch_id="two")
    update_badges()
    assert herdr.get_badge(first)["note"] == ("ready", "neutral")
    record_conversation(history, "s1", 20, launch_id="one")
    herdr.manifest["events"] = []
    herdr.move_pane(second, "w2")
    update_badges()
    assert [herdr.get_badge(pane)["context"][0][-3:] for pane in (first, second)] == ["20%", "70%"]

    record_conversation(history, "cleared", 3, launch_id="one")
    second.press("\x03")
    wait_until(lambda: len(list_running_launches(history.path)) == 1)
    update_badges()
    assert herdr.get_badge(first)["context"][0].endswith(" 3%")
    assert herdr.get_badge(second) == {"note": ("not linked", "neutral")}


@pytest.mark.subprocess
def test_launch_without_terminal_is_ignored_when_herdr_reports_no_process_group(
    herdr, history, update_badges
):
    herdr.reports_jobs = False
    record_conversation(history, "own", 10), record_conversation(history, "tool", 90, launch_id="tool")
    pane = herdr.add_shell(agent="claude", session="own")
    pane.press("sleep 100 | python ~/launcher.py tool claude '' 2>&1 | cat\r")
    pane.wait_for("up: tool")
    update_badges()
    assert herdr.get_badge(pane)["context"][0].endswith(" 10%")


@pytest.mark.subprocess
def test_only_foreground_launch_with_terminal_is_matched(herdr, history, update_badges):
    """After a pane moves, the environment of its shell still has the old pane id."""
    for name, percent in (("suspended", 10), ("tool", 20), ("front", 30)):
        record_conversation(history, name, percent, launch_id=name)
    pane = start_launch(herdr.add_shell(agent="claude"), "suspended")
    pane.press("\x1a")
    pane.wait_for("Stopped")
    pane.press("sleep 100 | python ~/launcher.py tool claude '' 2>&1 | cat\r")
    pane.wait_for("up: tool")
    update_badges()
    assert herdr.get_badge(pane) == {"note": ("not linked", "neutral")}
    pane.press("\x03")
    wait_until(lambda: pane.get_foreground_group() == pane.process.pid)
    herdr.manifest["events"] = []
    herdr.move_pane(pane, "w2")
    start_launch(pane, "front")
    update_badges()
    assert herdr.get_badge(pane)["context"][0].endswith(" 30%")


@pytest.mark.subprocess
def test_budget_line_shows_remainder_and_notifies_once_when_low(
    herdr, history, update_badges, make_budget, home
):
    make_budget(daily_tokens=100_000)
    pane = start_launch(herdr.add_shell(agent="codex"), "run_1", "", home / "state")
    update_badges()
    assert herdr.get_badge(pane)["budget"] == ("100.0K left · 100%", "neutral")
    budget = Budget.open()
    with budget.hold(MODEL, input_tokens=94_000) as hold:
        hold.settle(build_usage(94_000, 500))
    budget.close()
    record_conversation(history, "s1", 10, launch_id="run_1", agent="codex", model=MODEL)
    update_badges(), update_badges()
    assert herdr.get_badge(pane)["budget"] == ("5,500 left · 5%", "red")
    assert herdr.get_badge(pane)["note"] == ("budget low", "yellow")
    assert [title for title, _ in herdr.notifications] == ["A budget is nearly spent"]

    for ledger in (home / "state").glob("ledger.sqlite*"):
        ledger.unlink()
    update_badges()
    assert herdr.get_badge(pane)["budget"] == ("budget ?", "red")


def spend_tokens(budget, tokens):
    with budget.hold(MODEL, input_tokens=tokens) as hold:
        hold.settle(build_usage(tokens, 0))


@pytest.mark.parametrize(
    ("limits", "line"),
    [
        ({"spending": {"daily_usd": 1}}, "$0.80 left · 80%"),
        ({"controls": {"max_usd": 1}}, "$0.80 left · 80%"),
        ({"controls": {"max_tokens": 400_000}}, "300.9K left · 75%"),
        ({"controls": {"max_requests": 4}}, "3 req left · 75%"),
    ],
)
@pytest.mark.subprocess
def test_budget_line_shows_tightest_dollar_or_run_limit(
    herdr, update_badges, make_budget, provider, limits, line
):
    provider.input_tokens = 99_000
    budget = make_budget(daily_tokens=10**7, model=PRICES, **limits)
    with budget.gateway() as gateway:
        pane = add_gateway_pane(herdr, gateway)
        assert post_request(gateway).status_code == 200
        update_badges()
        assert herdr.get_badge(pane)["budget"] == (line, "neutral")


def add_gateway_pane(herdr, gateway):
    """Add a pane whose launch has the run id of `gateway`, which runs in the test process."""
    Path(herdr.environment["CCXRAY_HOME"], "running", gateway.run_id).unlink(missing_ok=True)
    state_directory = gateway.budget.installation.path
    return start_launch(herdr.add_shell(agent="codex"), gateway.run_id, "", state_directory)


@pytest.mark.parametrize(("warning", "tokens", "is_low"), [(50, 60_000, True), (99, 95_000, False)])
@pytest.mark.subprocess
def test_alert_colour_and_notification_follow_policy_warning_percent(
    herdr, history, update_badges, make_budget, home, warning, tokens, is_low
):
    spend_tokens(make_budget(daily_tokens=100_000, warning_percent=warning), tokens)
    pane = start_launch(herdr.add_shell(agent="codex"), "run_1", "", home / "state")
    record_conversation(history, "s1", 10, launch_id="run_1", agent="codex", model=MODEL)
    update_badges()
    badge = herdr.get_badge(pane)
    indicators = badge["note"][0] == "budget low", badge["budget"][1] == "red", bool(herdr.notifications)
    assert indicators == (is_low,) * 3


@pytest.mark.subprocess
def test_each_run_with_low_limit_gets_its_own_notification(herdr, update_badges, make_budget):
    budget = make_budget(daily_tokens=10**7)
    with (
        budget.gateway(limits=RunLimits(requests=1)) as first_gateway,
        budget.gateway(limits=RunLimits(requests=1)) as second_gateway,
    ):
        for count, gateway in enumerate((first_gateway, second_gateway), 1):
            add_gateway_pane(herdr, gateway)
            post_request(gateway)
            update_badges(), update_badges()
            assert len(herdr.notifications) == count


@pytest.mark.parametrize(
    ("agent", "model", "remaining"),
    [
        ("codex", None, "10.0K"),
        ("codex", f"{MODEL}-2026-09-30", "10.0K"),
        ("codex", f"{MODEL}-mini-2026-09-30", "20.0K"),
        ("claude", None, "30.0K"),
        ("claude", "claude-haiku-4-5-20251001", "30.0K"),
    ],
)
@pytest.mark.subprocess
def test_budget_line_uses_pool_of_session_model(
    herdr, history, update_badges, make_budget, home, agent, model, remaining
):
    """A provider may append a date to the model name in its response."""
    sizes = {"Daily": 10_000, "Small": 20_000, "Claude": 30_000}
    models = {
        MODEL: {"pool": "Daily"},
        f"{MODEL}-mini": {"pool": "Small"},
        "claude-haiku-4-5": {"pool": "Claude", "provider": "anthropic"},
    }
    make_budget(pools={name: {"daily_tokens": size} for name, size in sizes.items()}, models=models)
    pane = start_launch(herdr.add_shell(agent=agent), "run_1", "", home / "state")
    if model:
        record_conversation(history, "s1", 10, launch_id="run_1", agent=agent, model=model)
    update_badges()
    assert herdr.get_badge(pane)["budget"][0] == f"{remaining} left · 100%"


@pytest.mark.subprocess
def test_hook_ignores_cached_budget_when_updater_is_not_running(herdr, update_badges, make_budget, home):
    budget = make_budget(daily_tokens=100_000)
    pane = start_launch(herdr.add_shell(agent="codex"), "run_1", "", home / "state")
    update_badges()
    spend_tokens(budget, 60_000)
    herdr.change(pane, "working")
    assert herdr.get_calls("pane.report_metadata")[1]["tokens"]["ccxray_budget_neutral"] == "40.0K left · 40%"


@pytest.mark.subprocess
def test_hook_becomes_updater_when_herdr_forbids_detached_children(herdr, history):
    herdr.version = "0.9.5"
    record_conversation(history, "s1", 50)
    pane = herdr.add_pane(agent="claude", session="s1")
    with ThreadPoolExecutor() as executor:
        try:
            first_hook = executor.submit(herdr.change, pane, "working")
            wait_until(herdr.is_watched)
            assert [process.returncode for process in herdr.change(pane, "working")] == [0]
            record_conversation(history, "s1", 70)
            wait_until(lambda: herdr.get_badge(pane)["context"][0].endswith("70%"))
            assert not first_hook.done()
        finally:
            herdr.update_pane(pane, agent=None)
        assert [(process.returncode, process.stderr) for process in first_hook.result()] == [(0, "")]


def test_badge_of_working_pane_is_renewed_before_ttl_expires(herdr, history, update_badges):
    record_conversation(history, "s1", 50)
    pane = herdr.add_pane(agent="claude", session="s1", status="working")
    for seconds in range(0, 200, 8):
        herdr.clock_offset_seconds = seconds
        assert herdr.get_badge(pane) or not seconds
        update_badges(seconds)
    assert 5 < len(herdr.get_calls("pane.report_metadata")) < 12
    herdr.clock_offset_seconds += 61
    assert herdr.get_badge(pane) == {}


@pytest.mark.subprocess
def test_startup_hook_follows_transcript_of_unproxied_pane(herdr, home):
    write_transcript(home, "s1", ids=["r1"])
    write_transcript(home, "elsewhere", ids=["x1"])
    pane = herdr.add_pane(agent="claude", session="s1", status="working")
    assert [
        (process.returncode, process.stdout + process.stderr) for process in herdr.run_startup_hooks()
    ] == [(0, "")]
    wait_until(lambda: herdr.get_badge(pane)["context"] == ("░░░░░░░░░░░░░░▂    0%?", "neutral"))
    write_transcript(home, "s1", ids=["r1", "r2"])
    wait_until(lambda: "░▂▂ " in herdr.get_badge(pane)["context"][0])
    assert json.loads(run_ccxray("usage", "--json", "--no-import").stdout)["totals"]["turns"] == 2

    assert herdr.is_watched()
    herdr.update_pane(pane, agent=None)
    wait_until(lambda: not herdr.is_watched())
    assert herdr.get_badge(pane) == {}


@pytest.mark.subprocess
def test_badge_is_stale_until_newer_transcript_is_imported(herdr, history, home):
    path = write_transcript(home, "s1")
    history.import_transcripts()
    newer_record = json.loads(path.read_text().splitlines()[-1]) | {"timestamp": "2026-11-02T13:00:00Z"}
    newer_record["message"] |= {"id": "r2", "stop_reason": "end_turn"}
    with path.open("a") as transcript:
        transcript.write(json.dumps(newer_record) + "\n")
    pane = herdr.add_pane(agent="claude", session="s1")
    herdr.invoke("refresh-badges")
    assert "stale" in herdr.get_calls("pane.report_metadata")[0]["tokens"].values()
    wait_until(lambda: herdr.get_badge(pane)["note"][0] != "stale")


@pytest.mark.subprocess
def test_transcript_of_launch_is_followed_only_after_its_first_proxied_turn(
    herdr, history, update_badges, home
):
    """The first proxied turn determines whether the session's text may be stored."""
    write_transcript(home, "s1", ids=["r1"])
    start_launch(herdr.add_shell(agent="claude", session="s1"), "one")
    update_badges()
    assert history.totals().turns == 0
    record_conversation(history, "s1", 10, launch_id="one")
    update_badges(30)
    assert history.totals().turns == 2


@pytest.mark.subprocess
def test_second_updater_exits_while_first_holds_lock(herdr):
    herdr.add_pane(agent="claude")
    herdr.invoke("refresh-badges")
    wait_until(herdr.is_watched)
    assert run_herdr_command(herdr, "watch").stdout == ""
    assert herdr.is_watched()


@pytest.mark.subprocess
@pytest.mark.parametrize("arguments", ["refresh-badges", "notifications off", "install", "sidebar install"])
def test_command_prints_one_error_line_when_plugin_directory_is_a_file(herdr, history, arguments):
    history.path.mkdir(exist_ok=True)
    (history.path / "herdr").write_text("")
    (line,) = run_herdr_command(herdr, *arguments.split(), status=1).stderr.splitlines()
    assert line.startswith(f"ccxray: The Herdr plugin's directory {history.path / 'herdr'} cannot be used")


def test_update_raises_when_plugin_is_disabled(herdr, update_badges):
    herdr.add_pane(agent="claude")
    assert update_badges()
    herdr.is_enabled = False
    with pytest.raises(RecordError, match="disabled"):
        update_badges(30)


@pytest.mark.subprocess
def test_each_status_transition_of_unfocused_pane_notifies_once(herdr, history):
    record_conversation(
        history,
        "s1",
        50,
        observation_fields={"titles": [Title(session_id="s1", text="\x1b[2J" + "long " * 99)]},
    )
    pane, herdr.focused = herdr.add_pane("tests", agent="claude", session="s1"), herdr.add_pane(agent="codex")
    for status in ("blocked", "blocked", "working", "done"):
        herdr.change(pane, status)
    herdr.change(herdr.focused, "blocked")
    herdr.move_pane(pane, "w2")
    assert [title for title, _ in herdr.notifications] == ["Claude needs you", "Claude is done"]
    assert herdr.notifications[0][1].startswith("shop/tests · $0.30 · context 50% · \\x1b[2Jlong")


@pytest.mark.parametrize(("mode", "count"), [("all", 3), ("Blocked", 1), ("off", 0)])
@pytest.mark.subprocess
def test_notification_mode_selects_notifications(herdr, history, update_badges, mode, count):
    assert run_herdr_command(herdr, "notifications", mode).stdout == f"{mode.lower()}\n"
    quota = Quota(agent="claude", window_minutes=300, used_percent=93, observed_at=time.time())
    record_conversation(history, "s1", 50, observation_fields={"quotas": [quota]})
    for status in ("blocked", "done"):
        herdr.add_pane(agent="claude", session="s1", status=status)
    herdr.toast_reason = "rate_limited"
    update_badges()
    herdr.toast_reason = "shown"
    update_badges(), update_badges()
    expected_titles = ["Claude needs you", "Claude is done", "Claude's quota is nearly used"]
    assert [title for title, _ in herdr.notifications] == expected_titles[:count]


@pytest.mark.parametrize(
    "reply",
    [
        "internal_error",
        b"\n",
        b"not json\n",
        b'{"id":"x","result":{"type":"ok"}}\n',
        b'{"result":[1]}\n',
        None,
    ],
)
@pytest.mark.subprocess
def test_action_prints_one_error_line_when_herdr_fails(herdr, reply):
    herdr.add_pane(agent="claude")
    herdr.replies["*"] = reply
    if reply is None:
        herdr.stop()
    for action in ("refresh-badges", "launch-claude"):
        (line,) = herdr.invoke(action, status=1).stderr.splitlines()
        assert line.startswith("ccxray: Herdr")


@pytest.mark.subprocess
def test_refresh_imports_no_slow_package(herdr, history):
    record_conversation(history, "s1", 50)
    history.totals()
    pane = herdr.add_pane(agent="claude", session="s1")
    argv = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "codexbudget_frontends.ccxray",
        "herdr",
        "refresh-badges",
    ]
    process = subprocess.run(argv, env=herdr.environment, capture_output=True, text=True, check=True)
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert herdr.get_badge(pane) and "sqlite3" in module_names
    slow_packages = {
        "attrs",
        "click",
        "codexbudget",
        "genai_prices",
        "httpx",
        "msgspec",
        "textual",
        "tomlkit",
    }
    assert {name.partition(".")[0] for name in module_names}.isdisjoint(slow_packages)
