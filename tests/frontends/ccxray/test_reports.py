"""The reporting and maintenance commands of `ccxray`."""

import csv
import io
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import nbclient
import nbformat
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ccxray_core import Quota
from ccxray_core.history import GROUPINGS
from ccxray_core.observation import Title
from ccxray_core.turn import Prompt, ToolResult, ToolSchema
from in_process import invoke_ccxray
from processes import ROOT, build_user_environment, run_ccxray
from turns import build_tool_call, build_turn, build_usage, record_turns, write_transcript

UNSAFE_TEXT = "=cmd|' /C calc'!A0 \x1b[2J\x1b]0;title\x07 日本語" + "長" * 80


@pytest.fixture
def recorded_history(history):
    prompt = Prompt(system="x" * 9_000, tools=(ToolSchema(name="q", server="database", size_bytes=8_000),))
    session_fields = {
        "prompt": prompt,
        "git_branch": "-main",
        "cwd": "/code/" + "very-long/" * 12,
        "is_subscription": True,
    }
    calls = (build_tool_call("c", "Read", arguments=UNSAFE_TEXT),)
    record_turns(
        history,
        build_turn("a", usage=build_usage(5_000, 321, 0, 900), tool_calls=calls, **session_fields),
        build_turn("b", 400, usage=build_usage(150_000, 12_345_678, 9_000), **session_fields),
        build_turn(
            "c",
            86_400 * 40,
            session_id="s2",
            agent="codex",
            model="mystery",
            role="subagent",
            duration_seconds=2,
        ),
        results=[ToolResult(call_id="c", failures=1, size_bytes=400_000)],
        titles=[Title(session_id="s1", text=UNSAFE_TEXT)],
    )
    return history


@pytest.mark.subprocess
def test_usage_reads_existing_transcripts_without_setup(home):
    assert "No turns yet" in run_ccxray("usage").stdout
    assert json.loads(run_ccxray("usage", "--json").stdout)["totals"]["cost_usd"] is None
    path = write_transcript(home, ids=["r1", "r2"])
    path.write_text(path.read_text() + "{broken\n")
    completed_process = run_ccxray("usage", "--json")
    expected = {
        "turns": 2,
        "input_tokens": 200,
        "cache_read_tokens": 0,
        "cache_write_tokens": 0,
        "output_tokens": 20,
    }
    assert (expected | {"cost_usd": 0.0009}).items() <= json.loads(completed_process.stdout)["totals"].items()
    assert f"{path}: 1 damaged line" in completed_process.stderr
    assert run_ccxray("import").stdout == "0 new turns from 0 changed files.\n"
    path.write_text(path.read_text() + '{"type": "hologram"}\n')
    assert "Ignored 1 record of unknown kinds so far: hologram" in run_ccxray("import").stdout


@pytest.mark.parametrize(
    "command",
    [*(f"usage --by {by}" for by in GROUPINGS), "usage --tools --session s1", "why s1", "why --window 999d"],
)
def test_report_fits_80_columns_and_escapes_control_characters(recorded_history, command):
    lines = invoke_ccxray(*command.split()).stdout.splitlines()
    assert len(lines) > 3
    assert [line for line in lines if len(line) + line.count("長") > 80 or not line.isprintable()] == []
    assert any("API-equivalent" in line for line in lines)


def test_groups_sum_to_totals_for_every_grouping(recorded_history):
    for by in GROUPINGS:
        report = json.loads(invoke_ccxray("usage", "--by", by, "--json").stdout)
        assert (
            sum(group["output_tokens"] for group in report["groups"]) == report["totals"]["output_tokens"] > 0
        )


@pytest.mark.subprocess
def test_usage_applies_filters_and_local_time_zone(recorded_history):
    def list_days(*flags, zone="UTC"):
        return [
            group["day"]
            for group in json.loads(
                run_ccxray("usage", "--json", "--by", "day", *flags, env={"TZ": zone}).stdout
            )["groups"]
        ]

    assert list_days("--agent", "Claude", zone="NZDT-13") == list_days(
        "--session", "costliest", "--tz", "pacific/auckland"
    )
    assert (
        list_days("--until", "2026-11-02") == list_days("--cwd", "/nowhere,/code/very-long") == ["2026-11-02"]
    )
    assert list_days("--agent", "claude", zone="NZDT-13") == ["2026-11-03"]


@pytest.mark.subprocess
@pytest.mark.parametrize("command", ["usage --last soon", "why --window soon", "export --until soon"])
def test_argument_that_library_rejects_exits_with_2(command):
    assert "is not a time" in run_ccxray(*command.split(), status=2).stderr


def test_csv_contains_no_formula_or_escape_sequence(recorded_history):
    for by, column in (("session", "title"), ("branch", "branch")):
        text = invoke_ccxray("usage", "--by", by, "--csv").stdout
        assert next(csv.DictReader(io.StringIO(text)))[column].startswith("'")
        assert "\x1b" not in text


def test_why_ranks_shares_and_suggests_saving(recorded_history):
    report = json.loads(invoke_ccxray("why", "s1", "--json").stdout)
    assert (
        sum(share["tokens"] for share in report["shares"])
        == recorded_history.totals(session="s1").total_tokens
    )
    assert [(share["kind"], share["is_estimate"]) for share in report["shares"][:2]] == [
        ("output", False),
        ("tool_result", True),
    ]
    assert "Results of Read: Filter tool output" in invoke_ccxray("why", "s1").stdout


def test_export_prints_documented_fields(recorded_history):
    first, _, last = map(json.loads, invoke_ccxray("export").stdout.splitlines())
    expected = {"response_id": "a", "agent": "claude", "session_id": "s1", "is_subagent": False}
    expected |= {
        "started_at": "2026-11-02T12:00:00.000+00:00",
        "model": "claude-sonnet-4-5",
        "context_window": 200_000,
    }
    expected |= {
        "input_tokens": 5_000,
        "cache_read_tokens": 0,
        "cache_write_tokens": 900,
        "output_tokens": 321,
    }
    expected |= {"reasoning_tokens": None, "cost_usd": 0.02319, "tool_calls": {"Read": 1}, "tool_failures": 1}
    assert {name: first[name] for name in expected} == expected
    assert (last["is_subagent"], last["cost_usd"]) == (True, None)


@pytest.mark.subprocess
def test_export_sends_spans_without_text_to_collector(recorded_history):
    received = ExportTraceServiceRequest()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.MergeFromString(self.rfile.read(int(self.headers["content-length"])))
            self.send_response_only(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert (
            run_ccxray("export", "--otel", f"http://127.0.0.1:{server.server_port}").stdout
            == "Sent 3 spans.\n"
        )
    first, second, third = received.resource_spans[0].scope_spans[0].spans
    assert first.trace_id == second.trace_id != third.trace_id
    assert {item.key: item.value.int_value for item in first.attributes}["gen_ai.usage.input_tokens"] == 5_900
    assert third.end_time_unix_nano - third.start_time_unix_nano == 2 * 10**9
    assert b"calc" not in received.SerializeToString()


@pytest.mark.subprocess
def test_prune_requires_valid_condition_and_confirmation(recorded_history):
    run_ccxray("prune", "--yes", status=2)
    assert "would delete 2 turns" in run_ccxray("prune", "--older-than", "2026-11-30", status=2).stderr
    for invalid_options in (("--project", ""), ("--older-than", "6m"), ("--session", "calc")):
        run_ccxray("prune", *invalid_options, "--yes", status=2)
    run_ccxray("prune", "--session", "", "--yes", status=1)
    assert recorded_history.totals().turns == 3
    assert run_ccxray("prune", "--older-than", "2026-11-30", "--yes").stdout == "Deleted 2 turns.\n"
    assert recorded_history.totals().turns == 1


@pytest.mark.subprocess
def test_config_preserves_comments_in_settings_file(history, home):
    history.path.mkdir()
    history.settings_path.write_text("# mine\n[prices.m]\ninput = 1\noutput = 2\n")
    run_ccxray("config", "--exclude", "work", "--exclude", "play", "--retention-days", "90")
    output = json.loads(run_ccxray("config", "--include", "play", "--retention-days", "0", "--json").stdout)
    assert (output["exclude"], output["retention_days"], output["prices"]) == (
        [str(home / "work")],
        None,
        ["m"],
    )
    assert "# mine" in history.settings_path.read_text()


def test_quota_hides_percentage_observed_before_reset(history):
    now = time.time()
    readings = [(300, 91.0, now - 5), (10_080, 40.0, now + 7_200)]
    history.add_quotas(
        Quota(
            agent="codex",
            account="work",
            window_minutes=window_minutes,
            used_percent=used_percent,
            resets_at=resets_at,
            observed_at=now - 600,
        )
        for window_minutes, used_percent, resets_at in readings
    )
    output = " ".join(invoke_ccxray("quota").stdout.split())
    assert "codex (work) 5h ? has reset 10 min ago codex (work) 7d 40% in 2 h 0 min" in output


@pytest.mark.parametrize(
    "original",
    [None, '\ufeff{"statusLine":{"type":"command","command":"wc -c | tr -d \' \'","padding":1}}\r\n'],
)
@pytest.mark.subprocess
def test_status_line_records_quota_runs_original_command_and_can_be_removed(history, home, original):
    settings = home / ".claude-work/settings.json"
    settings.parent.mkdir()
    if original:
        settings.write_bytes(original.encode())
    for _ in range(2):
        run_ccxray("setup-statusline", "--claude-home", settings.parent)
    status_json = json.dumps(
        {
            "model": {"display_name": "Opus"},
            "rate_limits": {"five_hour": {"used_percentage": 23, "resets_at": 9}},
        }
    )
    command = json.loads(settings.read_text())["statusLine"]["command"]
    output = subprocess.check_output(
        command, shell=True, input=status_json, text=True, env=build_user_environment()
    )
    assert output == (f"{len(status_json)}\n" if original else "Opus · 5h 23%\n")
    assert [(quota.account, quota.window_minutes, quota.used_percent) for quota in history.quotas()] == [
        ("work", 300, 23)
    ]
    run_ccxray("setup-statusline", "--claude-home", settings.parent, "--remove")
    assert [path.read_bytes() for path in settings.parent.iterdir()] == (
        [original.encode()] if original else []
    )


def test_status_line_removal_keeps_later_edits(home):
    settings = home / ".claude/settings.json"
    invoke_ccxray("setup-statusline")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"theme": "dark"}))
    invoke_ccxray("setup-statusline", "--remove")
    assert json.loads(settings.read_text()) == {"theme": "dark"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.subprocess
def test_notebook_runs_and_plots(request, has_history):
    if has_history:
        request.getfixturevalue("recorded_history")
    notebook = nbformat.read(ROOT / "examples/usage_analysis.ipynb", as_version=4)
    nbclient.execute(notebook, kernel_name="python3", timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    assert any("made-up" in output.get("text", "") for output in outputs) != has_history
