"""Full-text search, the privacy of its index, and stars."""

import base64
import inspect
import json
import random
import time

import pytest

import transcript_files as files
from ccxray_core import RecordError
from ccxray_core.history._queries import _search
from ccxray_core.observation import Bodies
from ccxray_core.turn import Prompt
from ccxray_core.wire import encode_event
from processes import run_ccxray
from turns import SECRET, START, build_turn, read_history_bytes, record_turns, write_transcript


def record_exchange(history, name, prompt, reply="", arguments=None, at=0, keep_text=True, **fields):
    content = [
        {"type": "text", "text": reply},
        *([files.build_tool_use("c", "Bash", command=arguments)] if arguments else []),
    ]
    request, response = {"messages": [{"role": "user", "content": prompt}]}, {"content": content}
    bodies = Bodies(request=json.dumps(request).encode(), response=json.dumps(response).encode())
    record_turns(history, build_turn(name, at, **fields), bodies=bodies, keep_text=keep_text)
    history.index_text(transcripts=False)


def search_turns(history, text, **options):
    return [(hit.turn_id, hit.kind) for hit in history.search(text, **options).items]


@pytest.mark.parametrize(
    ("query", "highlighted"),
    [
        ("CAFE", ["Café"]),
        ("near OR", ["NEAR", "or"]),
        ('"rate limit"', ["rate-limit"]),
        ("text: -x* (cart.py", ["text", "x", "cart.py"]),
        ("予算", ["予算"]),
        ("limi", ["limi"]),
        ('"limit rate"', None),
        ("café NOT missing", None),
        ('" * ^ \0 \ud800', None),
        ("", None),
    ],
)
def test_search_treats_query_operators_as_plain_words(history, query, highlighted):
    record_exchange(history, "a", "Café NEAR the rate-limit, or text x in cart.py 今月の予算です")
    hits = history.search(query).items
    assert [[text for text, is_match in hit.snippet if is_match] for hit in hits] == (
        [highlighted] if highlighted else []
    )


@pytest.mark.parametrize("max_prefiltered_turns", [0, 100])
def test_search_pages_hits_newest_first_and_applies_filters(history, monkeypatch, max_prefiltered_turns):
    monkeypatch.setattr(_search, "_MAX_PREFILTERED_TURNS", max_prefiltered_turns)
    record_exchange(
        history, "new", "Find the needle", "No needle here", at=9_000, session_id="s2", cwd="/code/other"
    )
    record_exchange(history, "old", "Look", arguments="cd src\nneedle --fast")
    all_hits = [("new", "text"), ("new", "prompt"), ("old", "tool_call")]
    assert search_turns(history, "needle") == all_hits
    assert search_turns(history, "needle", after=history.search("needle", limit=2).next) == all_hits[2:]
    assert search_turns(history, "needle", kind="prompt") == all_hits[1:2]
    for old_turn_filter in ({"cwd": "/code/app"}, {"session": "s1"}, {"until": START + 60}):
        assert search_turns(history, "needle", **old_turn_filter) == all_hits[2:]
    assert search_turns(history, "needle", agent="grok") == []
    with pytest.raises(RecordError, match="1,000 characters"):
        history.search("a " * 501)


def test_index_text_indexes_each_turn_once_and_prefers_live_bodies(history, home):
    write_transcript(home, prompt=f"The needle is {SECRET}")
    write_transcript(home, "fork", prompt=f"The needle is {SECRET}")
    history.import_transcripts()
    assert search_turns(history, "needle") == []
    history.index_text()
    assert search_turns(history, "needle") == [("r1", "prompt")]
    record_exchange(history, "r1", "The needle, live")
    write_transcript(home, prompt="The needle, again")
    history.index_text()
    assert [hit.snippet[-1][0] for hit in history.search("needle").items] == [", live"]
    assert SECRET[-20:].lower().encode() not in read_history_bytes(history).lower()


@pytest.mark.parametrize(
    "mechanism", ["launch", "late launch", "setting", "exclude", "prune", "prune text", "retention"]
)
def test_excluded_or_pruned_text_is_absent_from_index_and_database_file(history, home, mechanism):
    write_transcript(home, prompt="zanzibar")
    write_transcript(home, "s2", ids=["r2"], prompt="timbuktu", cwd="/code/other")
    if mechanism in ("late launch", "prune", "prune text", "retention"):
        history.index_text()
        assert search_turns(history, "zanzibar")
    if mechanism in ("setting", "exclude", "retention"):
        history.configure(
            **{
                "setting": {"bodies": False},
                "exclude": {"exclude": ["/code/app"]},
                "retention": {"retention_days": 1},
            }[mechanism]
        )
    if "launch" in mechanism:
        record_exchange(history, "r1", "zanzibar", keep_text=False)
    if "prune" in mechanism:
        record_turns(history, build_turn("later", 9_000))
        history.prune(
            history.plan_prune(cwd="/code/app", older_than=START + 60), text_only=mechanism == "prune text"
        )
    write_transcript(home, ids=["r1", "r1"], prompt="zanzibar")
    history.import_transcripts()
    history.index_text()
    assert search_turns(history, "zanzibar") == []
    assert bool(search_turns(history, "timbuktu")) == (mechanism not in ("setting", "retention"))
    # A session's title is retained while any of its turns has text.
    title_count = sum(session.title == "zanzibar" for session in history.sessions())
    assert read_history_bytes(history).count(b"anzibar") == title_count


@pytest.mark.parametrize(("kind", "name"), [("turn", "a"), ("session", "s1"), ("project", "/code/app/")])
def test_star_protects_turns_from_prune_and_retention(history, kind, name):
    record_exchange(history, "a", "needle")
    record_exchange(history, "b", "needle", session_id="s2", cwd=None)
    history.star(kind, name)
    plan = history.plan_prune(older_than="1d")
    assert (plan.turns, plan.starred_turns, history.prune(plan)) == (1, 1, 1)
    history.configure(retention_days=1)
    record_turns(history, build_turn("today", time.time() - START, session_id="s3"))
    assert search_turns(history, "needle") == [("a", "prompt")]
    assert [(star.kind, star.name) for star in history.stars()] == [(kind, name.rstrip("/"))]
    history.star(kind, name, on=False)
    assert (history.stars(), history.prune(plan)) == ([], 1)
    with pytest.raises(RecordError, match="has no"):
        history.star(kind, "unknown")


@pytest.mark.parametrize("other_turn_state", ["pruned before", "counters only", "with text"])
def test_prune_retains_shared_system_prompt_only_for_turn_with_text(history, other_turn_state):
    prompt = Prompt(system="The client is Acme.")
    record_turns(history, build_turn("a", prompt=prompt))
    record_turns(
        history,
        build_turn("b", prompt=prompt, session_id="s2"),
        keep_text=other_turn_state != "counters only",
    )
    for session in ["s2"] * (other_turn_state == "pruned before") + ["s1"]:
        history.prune(history.plan_prune(session=session), text_only=True)
    stored_prompt = history.system_prompt(history.turn("a").system_hash)
    assert stored_prompt == (prompt.system if other_turn_state == "with text" else None)


@pytest.mark.subprocess
def test_search_command_escapes_control_characters_and_applies_filters(home):
    write_transcript(home, prompt="Find the \x1b[2J needle")
    output = run_ccxray("search", "NEEDLE", "--in", "prompt").stdout
    assert "prompt: Find the \\x1b[2J needle" in output
    assert "\x1b" not in output
    assert json.loads(run_ccxray("search", "needle", "--json", "--agent", "grok").stdout)["hits"] == []


@pytest.mark.subprocess
def test_star_command_adds_lists_and_removes_star_that_prune_respects(home):
    write_transcript(home)
    assert run_ccxray("star", "latest").stdout == "Starred session s1.\n"
    assert "Kept 1 starred turn." in run_ccxray("prune", "--session", "s1", "--yes").stdout
    assert "s1" in run_ccxray("star").stdout
    assert json.loads(run_ccxray("star", "s1", "--remove", "--json").stdout) == {"stars": []}
    assert "has no turn" in run_ccxray("star", "--turn", "x", status=1).stderr


@pytest.mark.parametrize(("api", "max_megabytes"), [("responses", 6), ("messages", 3)])
@pytest.mark.slow
def test_database_size_is_bounded_for_200_indexed_turns_of_one_conversation(history, api, max_megabytes):
    rng, source, items, sent_bytes = random.Random(1), inspect.getsource(inspect), [], 0

    def sample_text(size):
        start = rng.randrange(len(source) - size)
        return source[start : start + size]

    for n in range(200):
        reply, encrypted_reasoning, arguments = (
            sample_text(600),
            base64.b64encode(rng.randbytes(600)).decode(),
            {"command": sample_text(150)},
        )
        deltas = [reply[index : index + 5] for index in range(0, 600, 5)]
        if api == "responses":
            request = {"instructions": source[:20_000], "input": items}
            output_items = [
                {"type": "reasoning", "encrypted_content": encrypted_reasoning},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]},
                {
                    "type": "function_call",
                    "call_id": f"c{n}",
                    "name": "shell",
                    "arguments": json.dumps(arguments),
                },
            ]
            events = [
                {
                    "type": "response.output_text.delta",
                    "delta": delta,
                    "obfuscation": rng.randbytes(5).hex(),
                }
                for delta in deltas
            ]
            events += [{"type": "response.output_item.done", "item": item} for item in output_items]
            events.append(
                {
                    "type": "response.completed",
                    "response": {"instructions": source[:20_000], "output": output_items},
                }
            )
            new_items = [
                *output_items,
                {"type": "function_call_output", "call_id": f"c{n}", "output": sample_text(2_000)},
            ]
        else:
            request = {"system": source[:20_000], "messages": items}
            output_items = [
                {"type": "thinking", "signature": encrypted_reasoning},
                {"type": "text", "text": reply},
                files.build_tool_use(f"c{n}", "Bash", **arguments),
            ]
            events = [
                {"type": "content_block_start", "index": index, "content_block": block}
                for index, block in enumerate(output_items)
            ]
            events += [
                {"type": "content_block_delta", "index": 1, "delta": {"text": delta}} for delta in deltas
            ]
            result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": sample_text(2_000)}
            new_items = [
                {"role": "assistant", "content": output_items},
                {"role": "user", "content": [result]},
            ]
        bodies = Bodies(request=json.dumps(request).encode(), response=b"".join(map(encode_event, events)))
        record_turns(history, build_turn(f"r{n}", n, prompt=Prompt(system=source[:20_000])), bodies=bodies)
        items, sent_bytes = items + new_items, sent_bytes + len(bodies.request)
    history.index_text()
    assert len(history.search("command", limit=500).items) >= 200
    assert sent_bytes > 70e6
    assert len(read_history_bytes(history)) < max_megabytes * 1e6
