"""Synthetic sessions and budget usage, recorded through the public API, for dashboard screenshots.

Running this module regenerates docs/dashboard.png. The product computes every figure in it from these turns.
"""

import io
import json
import os
import random
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from PIL import Image

from browsers import launch_chromium, wait_until_loaded
from ccxray_core import History, ToolCall, Turn, Usage
from ccxray_core.hub import Hub
from ccxray_core.observation import Bodies, Observation, Quota, Title
from ccxray_core.testing import FakeClock
from ccxray_core.turn import Prompt, ToolResult, ToolSchema
from codexbudget import Budget
from codexbudget_frontends.dashboard import Dashboard
from policies import MODEL, build_policy_text
from processes import ROOT

CLAUDE = {"agent": "claude", "provider": "anthropic", "model": "claude-opus-5-6", "context_window": 200_000}
SONNET = CLAUDE | {"model": "claude-sonnet-4-5"}
CODEX = {"agent": "codex", "provider": "openai", "model": MODEL}
GROK = {"agent": "grok", "provider": "xai", "model": "grok-4.6"}
# Title, project, agent fields, turn count, seconds since the last turn, and number of final turns that fail.
LIVE_SESSIONS = [
    ("Fix the flaky checkout test", "storefront", CLAUDE, 46, 20, 2),
    ("Move billing to the new tax API", "billing", SONNET, 84, 95, 0),
    ("Add paging to the orders endpoint", "orders-api", CODEX, 38, 150, 0),
    ("Write the upgrade guide", "docs-site", GROK, 17, 420, 0),
]
PAST_TITLES = [
    "Speed up the image pipeline",
    "Find why refunds round wrongly",
    "Review the search ranking change",
    "Replace the date picker",
    "Split the settings module",
    "Retry failed webhooks with backoff",
    "Remove the unused feature flags",
    "Add an index for the invoice report",
    "Explain the cart's state machine",
]
TOOL_CALLS = [
    ("Read", {"file_path": "src/checkout/cart.py"}, "def total(cart):\n    return sum(cart.lines)\n"),
    ("Read", {"file_path": "tests/test_checkout.py"}, "def test_total():\n    assert total(cart) == 42\n"),
    ("Bash", {"command": "pytest tests/test_checkout.py -q"}, "............\n12 passed in 1.84s\n"),
    ("Bash", {"command": "git log --oneline -20"}, "4f2a9c1 Round each line before summing\n"),
    ("Grep", {"pattern": "reserve_stock"}, "src/checkout/stock.py:31:def reserve_stock(order):\n"),
    (
        "Edit",
        {"file_path": "src/checkout/stock.py", "old_string": "sleep(1)", "new_string": "wait()"},
        "Done",
    ),
    ("mcp__tracker__search", {"query": "checkout timeout"}, "2 open tickets\n"),
]
FAILED_TOOL_CALL = (
    "Bash",
    {"command": "pytest tests/test_checkout.py -x -q"},
    "......F\nFAILED tests/test_checkout.py::test_two_buyers_one_item\n"
    "AssertionError: expected 1 order, found 2\n1 failed, 6 passed in 0.92s\n",
)
THINKING_TEXT = "Both buyers read the stock before either writes it, so the sleep only hides the race."
REPLY_TEXT = (
    "The test fails when **two orders** reach `reserve_stock` together. I will run it alone to confirm."
)
TOOL_SCHEMAS = (
    *(ToolSchema(name=name, size_bytes=9_000) for name in ("Bash", "Read", "Edit", "Grep")),
    *(
        ToolSchema(name=f"mcp__tracker__{name}", server="tracker", size_bytes=7_000)
        for name in ("search", "edit")
    ),
    *(
        ToolSchema(name=f"mcp__charts__{name}", server="charts", size_bytes=6_000)
        for name in ("draw", "list")
    ),
)
SYSTEM_PROMPT = "".join(
    f"Rule {number} of this made-up system prompt stands here.\n" for number in range(1, 300)
)


def record_session(history, rng, title, project, agent, turn_count, ends_at, failed_turn_count, *, has_text):
    session_id = f"{rng.getrandbits(32):08x}-51c7-4a0e-9d3b-{rng.getrandbits(48):012x}"
    common_fields = agent | {
        "session_id": session_id,
        "cwd": f"/code/{project}",
        "git_branch": "main",
        "account": "default",
    }
    gaps = [rng.uniform(5, 24) for _ in range(turn_count)]
    started_at, context_tokens_by_thread, messages = (
        ends_at - sum(gaps),
        {},
        [{"role": "user", "content": title}],
    )
    history.add(Observation(titles=[Title(session_id=session_id, text=title)]))
    observations = []
    for number, gap in enumerate(gaps):
        started_at, is_failed = started_at + gap, number >= turn_count - failed_turn_count
        thread_id = f"helper-{number % 2}" if 14 <= number < 24 and turn_count > 30 else None
        prompt = Prompt(system=SYSTEM_PROMPT + "Keep answers short.\n" * (number >= 28), tools=TOOL_SCHEMAS)
        previous_tokens, added_tokens = (
            context_tokens_by_thread.get(thread_id, 18_000),
            int(rng.expovariate(1 / 1_900)) + 200,
        )
        cache_read_tokens = previous_tokens if thread_id in context_tokens_by_thread and number != 28 else 0
        context_tokens_by_thread[thread_id] = previous_tokens + added_tokens
        uncached_field = "cache_write_tokens" if agent["agent"] == "claude" else "input_tokens"
        counters = {
            "input_tokens": 4,
            "cache_read_tokens": cache_read_tokens,
            uncached_field: previous_tokens + added_tokens - cache_read_tokens,
        }
        tool, arguments, result = FAILED_TOOL_CALL if is_failed else rng.choice(TOOL_CALLS)
        call = ToolCall(call_id=f"call_{session_id}_{number}", name=tool, arguments=json.dumps(arguments))
        turn = Turn(
            response_id=f"msg_{rng.getrandbits(80):020x}",
            status="completed",
            stop_reason="tool_use",
            started_at=started_at,
            first_token_seconds=rng.uniform(0.6, 1.6),
            duration_seconds=rng.uniform(2, 5) * (6 if thread_id else 1),
            role="subagent" if thread_id else "main",
            thread_id=thread_id,
            usage=Usage(output_tokens=rng.randrange(80, 900), cache_write_1h_tokens=0, **counters),
            tool_calls=(call,),
            prompt=prompt,
            **common_fields,
        )
        content = [
            {"type": "thinking", "thinking": THINKING_TEXT},
            {"type": "text", "text": REPLY_TEXT},
            {"type": "tool_use", "id": call.call_id, "name": tool, "input": arguments},
        ]
        request = {"model": turn.model, "system": prompt.system, "messages": messages}
        response = {"id": turn.response_id, "type": "message", "role": "assistant", "content": content}
        bodies = Bodies(request=json.dumps(request).encode(), response=json.dumps(response).encode())
        result_block = {
            "type": "tool_result",
            "tool_use_id": call.call_id,
            "content": result,
            "is_error": is_failed,
        }
        messages = [
            *messages,
            {"role": "assistant", "content": content},
            {"role": "user", "content": [result_block]},
        ]
        tool_result = ToolResult(call_id=call.call_id, failures=int(is_failed), size_bytes=added_tokens * 3)
        observations.append(Observation(turns=[turn], results=[tool_result], bodies=bodies))
    if not has_text:
        turns, results = (
            [getattr(observation, field_name)[0] for observation in observations]
            for field_name in ("turns", "results")
        )
        observations = [Observation(turns=turns, results=results)]
    for observation in observations:
        history.add(observation)


def populate_history(history, days=30):
    rng, now = random.Random(4), time.time()
    for day in range(days, 0, -1):
        for _ in range(rng.choice((1, 2, 2, 3, 4))):
            _, project, agent, *_ = rng.choice(LIVE_SESSIONS)
            ends_at, turn_count = now - day * 86_400 + rng.uniform(0, 20_000), rng.randrange(15, 75)
            title = rng.choice(PAST_TITLES)
            record_session(history, rng, title, project, agent, turn_count, ends_at, 0, has_text=False)
    for title, project, agent, turn_count, age_seconds, failed_turn_count in LIVE_SESSIONS:
        has_text = agent["agent"] == "claude"
        record_session(
            history,
            rng,
            title,
            project,
            agent,
            turn_count,
            now - age_seconds,
            failed_turn_count,
            has_text=has_text,
        )
    windows = [
        ("claude", 300, 62, 2.2, "max"),
        ("claude", 10_080, 34, 77, "max"),
        ("codex", 300, 18, 4, "plus"),
    ]
    history.add_quotas(
        Quota(agent, minutes, used_percent, now - 30, resets_at=now + hours * 3_600, plan=plan)
        for agent, minutes, used_percent, hours, plan in windows
    )


def populate_budget(state_directory):
    prices = {"input_usd_per_million": 2.5, "output_usd_per_million": 10}
    policy = build_policy_text(daily_tokens=2_500_000, model=prices, spending={"daily_usd": 10})
    clock = FakeClock(datetime.now(UTC) - timedelta(hours=4))
    with closing(Budget.create(state_directory, policy, clock=clock)) as budget:
        for number in range(24):
            clock.advance(595)
            with budget.hold(MODEL, input_tokens=20_000 + 1_900 * number) as hold:
                hold.settle(Usage(input_tokens=20_000 + 1_900 * number, output_tokens=500))


def main():
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        os.environ.clear()
        os.environ.update(
            HOME=directory, CODEX_API_HOME=f"{directory}/budget", CCXRAY_HOME=f"{directory}/history"
        )
        with History.open() as history:
            populate_history(history)
        populate_budget(Path(directory, "budget"))
        with Hub(port=0, dashboard=Dashboard()) as hub:
            page = browser.new_page(viewport={"width": 1360, "height": 842}, color_scheme="dark")
            page.goto(hub.dashboard)
            page.get_by_text("Live", exact=True).wait_for()
            wait_until_loaded(page)
            screenshot = Image.open(io.BytesIO(page.screenshot()))
    screenshot.quantize(dither=Image.Dither.NONE, method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(
        ROOT / "docs/dashboard.png", optimize=True
    )


if __name__ == "__main__":
    main()
