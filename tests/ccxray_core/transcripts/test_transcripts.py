"""The turns, titles and quotas that are imported from each agent's transcripts."""

import json
import shutil
from compression import zstd

import pytest

from ccxray_core import transcripts
from ccxray_core.history import History
from transcript_files import (
    CHILD,
    DAY,
    OTHER,
    PARENT,
    START,
    append_bytes,
    build_assistant_row,
    build_claude_row,
    build_claude_usage,
    build_codex_header,
    build_codex_row,
    build_codex_usage,
    build_completed_row,
    build_event_row,
    build_grok_row,
    build_item_row,
    build_token_count_row,
    build_tool_result,
    build_tool_use,
    build_usage_record_row,
    build_user_row,
    encode_lines,
    get_claude_path,
    get_rollout_path,
    write_grok_session,
    write_rows,
)


@pytest.fixture
def import_fields(home, tmp_path):
    """A function that imports new transcript lines and returns the named fields of every turn, sorted."""
    with History.open(tmp_path / "history") as history:

        def import_and_select(*names):
            assert history.import_transcripts({}, home).problems == {}
            return sorted(tuple(turn[name] for name in names) for turn in history.turns())

        yield import_and_select


def read_observed(home, attribute="turns"):
    batches = [
        batch
        for transcript_file in transcripts.discover_transcripts({}, home)
        for batch in transcripts.read_batches(transcript_file, None)
    ]
    return [value for batch in batches for value in getattr(batch.observation, attribute)]


def test_claude_rows_of_one_message_merge_into_turn_with_last_usage_and_all_calls(home, import_fields):
    rows = [
        build_assistant_row("m1", 9, build_tool_use("a", "Bash")),
        build_tool_result("a", is_error=True),
        build_assistant_row("m1", 9, build_tool_use("b", "Skill", skill="review")),
        build_claude_row("last-prompt"),
        build_assistant_row("m1", 159, build_tool_use("c", "mcp__db__query")),
    ]
    write_rows(get_claude_path(home), rows)
    calls = {"Bash": 1, "Skill": 1, "mcp__db__query": 1}
    assert import_fields("output_tokens", "tool_calls", "tool_failures") == [(159, calls, 1)]


def test_cached_input_is_counted_once_for_every_agent(home, import_fields):
    write_rows(get_claude_path(home), [build_assistant_row("m1", 5)])
    write_rows(get_rollout_path(home), [*build_codex_header(), build_usage_record_row("r1", 5)])
    write_grok_session(home, OTHER, [build_completed_row("p1", 5, 1, author=OTHER)])
    assert import_fields("input_tokens", "cache_read_tokens") == [(100, 900)] * 3


def test_claude_turn_has_metadata_from_request_and_rows(home):
    usage = build_claude_usage(7, speed="fast", cache_creation={"ephemeral_1h_input_tokens": 20})
    shape = {"system": [{"type": "text", "text": "Be brief."}], "tools": [{"name": "mcp__db__query"}]}
    rows = [
        build_claude_row("api-request-route", credential="login"),
        build_user_row("<command-name>/clear</command-name>"),
        build_user_row("Mend the\ncart"),
        build_claude_row("api-request-shape", shape=shape),
        build_claude_row("api-request", 1, id="q1", params={"betas": ["context-1m-2025-08-07"]}),
        build_assistant_row("m1", 7, usage=usage, at=4, requestRef="q1", requestId="req_1"),
        build_claude_row("custom-title", customTitle="Cart"),
        build_claude_row("ai-title", aiTitle="Mending a cart"),
    ]
    write_rows(get_claude_path(home, directory=".claude-work"), rows)
    (turn,) = read_observed(home)
    assert (turn.account, turn.cwd, turn.git_branch, turn.agent_version) == (
        "work",
        "/src/shop",
        "fix",
        "2.1.358",
    )
    assert (turn.service_tier, turn.usage.cache_write_1h_tokens, turn.is_subscription) == ("fast", 20, True)
    assert (turn.started_at, turn.duration_seconds, turn.context_window_hint) == (START + 1, 3, 1_000_000)
    assert (turn.prompt.system, turn.prompt.tools[0].server) == ("Be brief.", "db")
    assert [(title.text, title.is_given) for title in read_observed(home, "titles")] == [
        ("Mend the cart", False),
        ("Cart", True),
    ]


def test_claude_prompt_is_restored_on_resume_without_being_stored_in_cursor(home):
    path = write_rows(
        get_claude_path(home),
        [build_user_row("Hi"), build_claude_row("api-request-shape", shape={"system": "Be brief."})],
    )
    (transcript_file,) = transcripts.discover_transcripts({}, home)
    (batch,) = transcripts.read_batches(transcript_file, None)
    append_bytes(
        path,
        encode_lines(
            [build_claude_row("api-request", id="q1"), build_assistant_row("m1", 7, requestRef="q1")]
        ),
    )
    (next_batch,) = transcripts.read_batches(transcript_file, batch.cursor)
    assert next_batch.observation.turns[0].prompt.system == "Be brief."
    assert b"brief" not in next_batch.cursor


def test_claude_subagent_and_compaction_turns_belong_to_root_session(home, import_fields):
    subagent_directory = (
        write_rows(get_claude_path(home), [build_assistant_row("m1", 1)]).with_suffix("") / "subagents"
    )
    write_rows(
        subagent_directory / "agent-a7.jsonl", [build_assistant_row("m2", 2, isSidechain=True, agentId="a7")]
    )
    call = {"type": "model_call", "source": "compact"}
    rows = [
        build_claude_row("attachment", attachment={**call, "sent": {"model": "claude-haiku-4-5"}}),
        build_claude_row(
            "attachment", attachment={**call, "came": {"requestId": "req_3", "usage": build_claude_usage(4)}}
        ),
    ]
    write_rows(subagent_directory / "model-calls/calls.jsonl.record", rows)
    assert import_fields("output_tokens", "session_id", "is_subagent", "model") == [
        (1, PARENT, False, "claude-opus-4-5"),
        (2, PARENT, True, "claude-opus-4-5"),
        (4, PARENT, False, "claude-haiku-4-5"),
    ]


def test_claude_429_error_is_recorded_as_rate_limit_and_not_as_turn(home):
    error = build_assistant_row("e1", 0, isApiErrorMessage=True, apiErrorStatus=429, at=5)
    write_rows(
        get_claude_path(home),
        [build_claude_row("system", 3, subtype="api_error", error={"status": 429}), error],
    )
    assert read_observed(home) == []
    assert read_observed(home, "rate_limited") == [(PARENT, START + 3), (PARENT, START + 5)]


@pytest.mark.parametrize("fork_first", [False, True])
@pytest.mark.parametrize("fork_evidence", ["request", "queue", "mark"])
def test_claude_turns_copied_by_fork_stay_in_original_session(home, import_fields, fork_evidence, fork_first):
    request_fields = {"requestRef": "q1"} if fork_evidence == "request" else {}
    fork_fields = {"forkedFrom": {"sessionId": PARENT}} if fork_evidence == "mark" else {}
    original = [build_claude_row("api-request", id="q1"), build_assistant_row("m1", 100, **request_fields)]
    fork = [build_claude_row("queue-operation", 60, CHILD)] if fork_evidence == "queue" else []
    fork += [
        build_assistant_row("m1", 100, session=CHILD, **request_fields, **fork_fields),
        build_assistant_row("m2", 50, session=CHILD, at=61),
    ]
    for session, rows in [(PARENT, original), (CHILD, fork)][:: -1 if fork_first else 1]:
        write_rows(get_claude_path(home, session), rows)
        turns = import_fields("output_tokens", "session_id")
    assert turns == [(50, CHILD), (100, PARENT)]


def test_imported_turns_remain_after_transcript_is_deleted(home, import_fields):
    path = write_rows(get_claude_path(home), [build_assistant_row("m1", 5)])
    assert import_fields("output_tokens") == [(5,)]
    path.unlink()
    assert import_fields("output_tokens") == [(5,)]


def test_codex_token_counts_are_ignored_when_usage_records_exist(home, import_fields):
    rows = [
        *build_codex_header(),
        build_usage_record_row("r1", 5),
        build_token_count_row(5, 5, 1),
        build_usage_record_row("r2", 6),
        build_codex_row("compacted", compaction_response_id="r2"),
    ]
    write_rows(
        get_rollout_path(home),
        [
            *rows,
            build_token_count_row(0, 5, 1),
            build_usage_record_row("r3", 7),
            build_token_count_row(7, 12, 2),
        ],
    )
    assert import_fields("response_id", "output_tokens") == [("r1", 5), ("r2", 6), ("r3", 7)]
    assert [turn.purpose for turn in read_observed(home)] == [None, "compaction", None]


def test_codex_repeated_token_count_is_deduplicated_but_equal_turns_are_not(home, import_fields):
    write_rows(
        get_rollout_path(home),
        [
            *build_codex_header(),
            *(build_token_count_row(5, 5, 1, at) for at in (10, 20, 30)),
            build_token_count_row(5, 10, 2, 40),
        ],
    )
    write_rows(get_rollout_path(home, OTHER), [*build_codex_header(OTHER), build_token_count_row(5, 5, 1)])
    assert import_fields("session_id", "output_tokens") == [(PARENT, 5), (PARENT, 5), (OTHER, 5)]


def test_codex_usage_is_difference_of_totals_when_last_usage_is_missing(home, import_fields):
    token_count_rows = [
        build_event_row("token_count", info={"total_token_usage": build_codex_usage(*total)})
        for total in [(5, 1), (12, 2)]
    ]
    write_rows(get_rollout_path(home), [*build_codex_header(), *token_count_rows])
    assert import_fields("output_tokens", "input_tokens") == [(5, 100), (7, 100)]


@pytest.mark.parametrize("order", ["together", "parent first", "fork first", "parent deleted"])
def test_codex_legacy_fork_excludes_replayed_usage(home, import_fields, order):
    parent = [*build_codex_header(), build_token_count_row(100, 100, 1)]
    fork = [
        *build_codex_header(CHILD, DAY, forked_from_id=PARENT),
        *build_codex_header(at=DAY),
        build_token_count_row(100, 100, 1, DAY),
    ]
    fork.append(build_token_count_row(50, 150, 2, DAY + 30))
    if order != "fork first":
        write_rows(get_rollout_path(home), parent)
    if order.startswith("parent"):
        import_fields()
    if order == "parent deleted":
        get_rollout_path(home).unlink()
    write_rows(get_rollout_path(home, CHILD), fork)
    if order == "fork first":
        import_fields()
        write_rows(get_rollout_path(home), parent)
    assert import_fields("output_tokens", "session_id") == [(50, CHILD), (100, PARENT)]
    with History.open(home.parent / "history") as history:
        assert history.totals(until=START + 100).output_tokens == 100


def test_codex_parent_and_forks_with_equal_totals_are_counted_separately(home, import_fields):
    write_rows(
        get_rollout_path(home),
        [*build_codex_header(), build_token_count_row(100, 100, 1), build_token_count_row(50, 150, 2, 500)],
    )
    for fork in (CHILD, OTHER):
        # Both events have one timestamp, so only the parent's rollout identifies the replayed one.
        rows = [
            *build_codex_header(fork, 100, forked_from_id=PARENT),
            build_token_count_row(100, 100, 1, 130),
            build_token_count_row(50, 150, 2, 130),
        ]
        write_rows(get_rollout_path(home, fork), rows)
    assert import_fields("output_tokens", "session_id") == [
        (50, PARENT),
        (50, CHILD),
        (50, OTHER),
        (100, PARENT),
    ]


def test_codex_subagent_excludes_replayed_tool_calls(home, import_fields):
    spawn_row = build_item_row("function_call", call_id="a", name="spawn_agent", namespace="collaboration")
    write_rows(get_rollout_path(home), [*build_codex_header(), spawn_row, build_usage_record_row("r1", 1)])
    child_header = build_codex_header(
        CHILD, session_id=PARENT, thread_source="subagent", subagent_history_start_ordinal=5
    )
    rows = [
        *child_header,
        *build_codex_header(),
        spawn_row,
        build_item_row("function_call", call_id="b", name="shell"),
        build_usage_record_row("r2", 2, CHILD),
    ]
    write_rows(get_rollout_path(home, CHILD), [{**row, "ordinal": n} for n, row in enumerate(rows)])
    assert import_fields("response_id", "session_id", "is_subagent", "tool_calls") == [
        ("r1", PARENT, False, {"spawn_agent": 1}),
        ("r2", PARENT, True, {"Bash": 1}),
    ]


def test_codex_script_failure_is_counted_when_output_omits_it(home, import_fields):
    rows = [
        build_item_row(
            "custom_tool_call", call_id="a", name="exec", input="await tools.exec_command({cmd: 'false'})"
        ),
        build_usage_record_row("r1", 1),
        build_event_row(
            "item_completed", item={"type": "CommandExecution", "id": "exec-1", "status": "failed"}
        ),
        build_item_row(
            "custom_tool_call_output",
            call_id="a",
            output=[{"type": "input_text", "text": "Script completed"}],
        ),
    ]
    write_rows(get_rollout_path(home), [*build_codex_header(), *rows])
    assert import_fields("tool_calls", "tool_failures") == [({"Bash": 1}, 1)]


def test_codex_rollout_is_not_counted_again_after_compression_or_archiving(home, import_fields):
    legacy_path = write_rows(
        get_rollout_path(home),
        [*build_codex_header(), build_token_count_row(5, 5, 1), build_token_count_row(6, 11, 2)],
    )
    current_path = write_rows(
        get_rollout_path(home, OTHER), [*build_codex_header(OTHER), build_usage_record_row("r1", 7, OTHER)]
    )
    expected = import_fields("output_tokens")
    write_rows(legacy_path.with_suffix(".jsonl.zst"), zstd.compress(legacy_path.read_bytes()))
    legacy_path.unlink()
    (home / ".codex/archived_sessions").mkdir()
    shutil.move(current_path, home / ".codex/archived_sessions")
    assert import_fields("output_tokens") == expected == [(5,), (6,), (7,)]
    assert len(read_observed(home)) == 3


def test_codex_unknown_records_are_counted_and_skipped(home):
    user_message_row = build_event_row(
        "item_completed", item={"type": "UserMessage", "content": [{"text": "Mend the cart"}]}
    )
    write_rows(
        get_rollout_path(home),
        [
            *build_codex_header(),
            user_message_row,
            build_codex_row("novel"),
            build_event_row("novel"),
            build_event_row("novel"),
            build_usage_record_row("r1", 5),
        ],
    )
    (batch,) = transcripts.read_batches(*transcripts.discover_transcripts({}, home), None)
    assert batch.unknown_records == {"novel": 1, "event_msg/novel": 2}
    assert (len(batch.observation.turns), batch.observation.titles[0].text) == (1, "Mend the cart")


def test_codex_rollout_yields_tier_context_window_quota_title_and_rate_limit(home):
    def build_rate_limits(used_percent):
        window = {"used_percent": used_percent, "window_minutes": 10_080, "resets_at": START + DAY}
        return {"limit_id": "codex", "plan_type": "pro", "primary": window, "secondary": None}

    rows = [
        build_event_row(
            "thread_settings_applied", thread_settings={"model": "gpt-6-sol", "service_tier": "priority"}
        ),
        build_token_count_row(5, 5, 1, rate_limits=build_rate_limits(10)),
        build_token_count_row(5, 5, 1, 20, rate_limits=build_rate_limits(12.5)),
        build_event_row("task_complete", error={"codex_error_info": "usage_limit_exceeded"}),
    ]
    write_rows(get_rollout_path(home), [*build_codex_header(git={"branch": "fix"}), *rows])
    write_rows(home / ".codex/session_index.jsonl", [{"id": PARENT, "thread_name": "Cart"}])
    (turn,), (quota,), (title,) = (
        read_observed(home, attribute) for attribute in ("turns", "quotas", "titles")
    )
    assert (turn.model, turn.service_tier, turn.context_window) == ("gpt-6-sol", "priority", 258_400)
    assert (turn.git_branch, turn.is_subscription, title.text) == ("fix", True, "Cart")
    assert (quota.window_minutes, quota.used_percent, quota.plan, quota.limit) == (10_080, 12.5, "pro", "")
    assert read_observed(home, "rate_limited") == [(PARENT, START)]


@pytest.mark.parametrize(
    ("thread_source", "purpose"), [("thread_title", "title"), ("guardian_review", "review"), ("new", "new")]
)
def test_codex_side_thread_has_purpose_from_thread_source(home, thread_source, purpose):
    rows = [*build_codex_header(thread_source=thread_source), build_usage_record_row("r1", 5)]
    write_rows(get_rollout_path(home), rows)
    assert [(turn.role, turn.purpose) for turn in read_observed(home)] == [("side", purpose)]


def test_codex_turn_is_incomplete_when_it_reached_output_cap(home):
    error = {"message": "Incomplete response returned, reason: max_output_tokens"}
    write_rows(
        get_rollout_path(home),
        [
            *build_codex_header(),
            build_usage_record_row("r1", 5),
            build_event_row("task_complete", error=error),
        ],
    )
    assert [(turn.status, turn.stop_reason) for turn in read_observed(home)] == [
        ("incomplete", "max_output_tokens")
    ]


def build_spawn_row(at=1):
    return build_grok_row("subagent_spawned", at, child_session_id=CHILD, parent_prompt_id="p1")


def test_grok_parent_usage_excludes_subagent_usage(home, import_fields):
    rows = [
        build_grok_row("tool_call", toolCallId="a", title="use_tool", rawInput={"tool_name": "db__query"}),
        build_grok_row("tool_call", toolCallId="b", title="run_terminal_command"),
        build_grok_row("tool_call_update", toolCallId="b", status="completed", rawOutput={"exit_code": 2}),
        build_spawn_row(),
        build_completed_row("p1", 100, 5, own_calls=3, at=9),
    ]
    write_grok_session(home, PARENT, rows)
    write_grok_session(home, CHILD, [build_completed_row("p2", 30, 2, at=5, author=CHILD)], parent=PARENT)
    assert import_fields(
        "output_tokens", "input_tokens", "session_id", "is_subagent", "tool_calls", "tool_failures"
    ) == [
        (30, 200, PARENT, True, {}, 0),
        (70, 300, PARENT, False, {"db__query": 1, "Bash": 1}, 1),
    ]
    assert sorted(turn.responses for turn in read_observed(home)) == [2, 3]


@pytest.mark.parametrize("session_kind", ["subagent", "subagent_fork"])
def test_grok_nested_subagent_belongs_to_root_session(home, import_fields, session_kind):
    write_grok_session(home, PARENT, [])
    write_grok_session(home, CHILD, [], parent=PARENT, session_kind=session_kind)
    write_grok_session(home, OTHER, [build_completed_row("p1", 30, 1, author=OTHER)], parent=CHILD)
    assert import_fields("session_id", "thread_id") == [(PARENT, OTHER)]


def test_grok_parent_usage_is_unchanged_when_subagent_outlasts_prompt(home, import_fields):
    write_grok_session(
        home,
        PARENT,
        [build_spawn_row(), build_completed_row("p1", 100, 3, at=2), build_completed_row("p3", 200, 3, at=9)],
    )
    write_grok_session(home, CHILD, [build_completed_row("p2", 30, 2, at=5, author=CHILD)], parent=PARENT)
    assert import_fields("output_tokens") == [(30,), (100,), (200,)]


def test_grok_parent_keeps_subagent_usage_when_subagent_files_are_missing(home, import_fields):
    write_grok_session(
        home, PARENT, [build_spawn_row(), build_completed_row("p1", 100, 5, own_calls=3, at=9)]
    )
    assert import_fields("output_tokens") == [(100,)]


def test_grok_turns_copied_by_fork_stay_in_original_session(home, import_fields):
    write_grok_session(
        home, OTHER, [build_completed_row("p1", 100, 1), build_completed_row("p2", 50, 1, at=9, author=OTHER)]
    )
    import_fields()
    write_grok_session(home, PARENT, [build_completed_row("p1", 100, 1)])
    assert import_fields("output_tokens", "session_id") == [(50, OTHER), (100, PARENT)]


def test_grok_summary_is_read_despite_bom_and_invalid_utf_8(home):
    updates_path = write_grok_session(home, PARENT, [build_completed_row("p1", 100, 1)])
    summary = b'\xef\xbb\xbf{"info": {"cwd": "/src/caf\xe9"}}\r\n'
    write_rows(updates_path.with_name("summary.json"), summary)
    assert [turn.cwd for turn in read_observed(home)] == ["/src/caf\ufffd"]


def build_log_row(turn_id, output_tokens, **fields):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 900, "output_tokens": output_tokens}
    return {"id": turn_id, "receivedAt": START * 1000, "elapsed": "1.5", "usage": usage, **fields}


def test_ccxray_log_is_imported_without_being_modified(home, import_fields):
    failure_fields = {"turnToolResults": [{"callId": "a", "toolFail": True}]}
    rows = [
        build_log_row("t1", 1, responseId="m1", turnToolCallIds={"a": "Bash"}, toolCalls={"Bash": 40}),
        build_log_row("t1", 1, responseId="m1"),
        build_log_row("t2", 2, provider="openai", responseMetadata={"id": "r2"}, **failure_fields),
        build_log_row("t3", 3, provider="openai", agent="grok", turnToolCalls={"Edit": 2}),
        build_log_row("t4", 4, provider="openai"),
        build_log_row("t5", 5, provider="openai", imported=True),
        build_log_row("t6", 6, status=429),
    ]
    log_directory = write_rows(home / ".ccxray/logs/index.ndjson", rows).parent
    events = [{"data": {"type": "response.completed", "response": {"id": "r4"}}}]
    write_rows(log_directory / "t4_res.json", json.dumps(events).encode())
    original_contents = {path: path.read_bytes() for path in log_directory.iterdir()}
    assert import_fields("output_tokens", "response_id", "agent", "input_tokens") == [
        (1, "m1", "claude", 1000),
        (2, "r2", "codex", 100),
        (3, None, "grok", 100),
        (4, "r4", "codex", 100),
    ]
    assert import_fields("output_tokens", "tool_calls", "tool_failures")[0] == (1, {"Bash": 1}, 1)
    assert import_fields("output_tokens", "tool_calls")[2] == (3, {"Edit": 2})
    assert {path: path.read_bytes() for path in log_directory.iterdir()} == original_contents


def test_ccxray_row_infers_agent_from_model_and_time_from_id(home):
    write_rows(
        home / ".ccxray/logs/index.ndjson",
        [build_log_row("2026-03-02T20-00-01-500", 1, model="gpt-5.5", receivedAt=None)],
    )
    (turn,) = read_observed(home)
    assert (turn.agent, turn.usage.input_tokens, turn.started_at) == ("codex", 100, START + 1.5)


def test_turn_in_both_ccxray_log_and_transcript_is_counted_once(home, import_fields):
    write_rows(get_claude_path(home), [build_assistant_row("m1", 1), build_assistant_row("m2", 2)])
    write_rows(get_rollout_path(home, OTHER), [*build_codex_header(OTHER), build_token_count_row(3, 3, 1)])
    rows = [
        build_log_row("t1", 1, sessionId=PARENT, responseId="m1"),
        build_log_row("t2", 2, sessionId=PARENT),
        build_log_row("t3", 3, sessionId=OTHER, provider="openai", responseMetadata={"id": "r3"}),
        build_log_row("t4", 4, sessionId=PARENT, responseId="only-in-the-log"),
    ]
    write_rows(home / ".ccxray/logs/index.ndjson", rows)
    assert import_fields("output_tokens") == [(1,), (2,), (3,), (4,)]
    get_claude_path(home).unlink()
    write_rows(home / ".ccxray/logs/index.ndjson", rows[::-1])
    assert import_fields("output_tokens") == [(1,), (2,), (3,), (4,)]
