"""Generates a large history: DIRECTORY [TURNS]. A million turns take a few minutes and about 1 GB."""

import inspect
import random
import re
import sys
import time
import uuid
from pathlib import Path

from ccxray_core import History, ToolCall, Turn, Usage
from ccxray_core.history._storage import _text_index
from ccxray_core.observation import Observation, Title
from ccxray_core.transcripts import TextSegment
from ccxray_core.turn import Prompt, ToolResult, ToolSchema

LONG_SESSION, LONG_LAUNCH, LONG_TURNS = "long", "long-launch", 2_000
YEAR_SECONDS = 365 * 86_400
WORDS = re.findall(r"[A-Za-z_]{2,}", inspect.getsource(inspect) + inspect.getsource(random))
MODELS = [
    ("claude", "anthropic", "claude-sonnet-4-5"),
    ("claude", "anthropic", "claude-opus-5-6"),
    ("codex", "openai", "gpt-5.5"),
    ("codex", "openai", "gpt-6.1-sol"),
    ("grok", "xai", "grok-4.6"),
]
TOOLS = ["Bash"] * 5 + ["Read"] * 3 + ["Edit", "Edit", "mcp__tracker__search"]
SCHEMAS = tuple(ToolSchema(name=name, size_bytes=2_000) for name in ("Bash", "Read", "Edit"))
SCHEMAS += (ToolSchema(name="mcp__tracker__search", server="tracker", size_bytes=9_000),)


def generate_sentence(rng, word_count):
    start = rng.randrange(len(WORDS) - word_count)
    return " ".join(WORDS[start : start + word_count])


def generate_session(rng, name, count, ends_at, launch_id):
    agent, provider, model = MODELS[0] if name == LONG_SESSION else rng.choice(MODELS)
    common_fields = {
        "agent": agent,
        "provider": provider,
        "model": model,
        "session_id": name,
        "account": "default",
    }
    common_fields |= {"cwd": f"/code/project-{int(rng.triangular(0, 60, 0))}", "git_branch": "main"}
    common_fields |= {"launch_id": launch_id, "status": "completed", "first_token_seconds": 0.8}
    prompts = [Prompt(system=f"You are {agent}.\nRule {index}.", tools=SCHEMAS) for index in range(2)]
    gaps = [rng.expovariate(1 / 40) + 2 for _ in range(count)]
    turns, results, context, started_at = [], [], 0, ends_at - sum(gaps)
    for index, gap in enumerate(gaps):
        started_at, is_subagent = started_at + gap, index % 100 >= 85
        read, written = (context, rng.randrange(200, 3_000)) if 0 < context < 170_000 else (0, 15_000)
        context = context if is_subagent else read + written
        tool, call_id = rng.choice(TOOLS), f"call_{name}_{index}"
        call = ToolCall(call_id=call_id, name=tool, arguments=f'{{"input":"{generate_sentence(rng, 5)}"}}')
        failures = int(rng.random() < 0.04)
        results.append(ToolResult(call_id=call_id, failures=failures, size_bytes=written * 3))
        counters = {"cache_read_tokens": read, "cache_write_tokens": written, "cache_write_1h_tokens": 0}
        turns.append(
            Turn(
                response_id=f"msg_{rng.getrandbits(96):024x}",
                started_at=started_at,
                duration_seconds=rng.uniform(1, 20),
                role="subagent" if is_subagent else "main",
                thread_id=f"agent-{index // 100}" if is_subagent else None,
                usage=Usage(input_tokens=5, output_tokens=rng.randrange(20, 900), **counters),
                tool_calls=(call,),
                prompt=prompts[index > count // 2],
                **common_fields,
            )
        )
    title = Title(session_id=name, text=generate_sentence(rng, 7))
    return Observation(turns=turns, results=results, titles=[title])


def store_observation(history, rng, observation):
    """Store `observation` with the text that indexing would add, without writing gigabytes of transcripts."""
    history.add(observation)
    turn_segments = []
    for index, turn in enumerate(observation.turns):
        (call,) = turn.tool_calls
        segments = [TextSegment("prompt", generate_sentence(rng, 25))] * (index % 10 == 0)
        segments += [TextSegment("text", generate_sentence(rng, 20))] * (index % 3 == 0)
        segments.append(TextSegment("tool_call", call.arguments, call.name, call.call_id))
        turn_segments += [(turn.response_id, segment) for segment in segments]
    with history._database.open_transaction(write=True) as db:
        _text_index.store_segments(
            db, turn_segments, {turn.response_id: turn.started_at for turn in observation.turns}
        )


def fill_history(directory, turns=1_000_000, seed=1):
    """Add sessions of about 100 turns over the past year. The latest is `LONG_SESSION`, which ends now."""
    rng, now = random.Random(seed), time.time()
    long_turns = min(turns, LONG_TURNS)
    remaining_turns = other_turns = turns - long_turns
    with History.open(directory) as history:
        while remaining_turns:
            count = min(remaining_turns, 1 + int(rng.expovariate(1 / 100)))
            remaining_turns -= count
            name = str(uuid.UUID(int=rng.getrandbits(128)))
            store_observation(
                history,
                rng,
                generate_session(
                    rng, name, count, now - 60 - YEAR_SECONDS * remaining_turns / other_turns, name[:16]
                ),
            )
        store_observation(
            history, rng, generate_session(rng, LONG_SESSION, long_turns, time.time(), LONG_LAUNCH)
        )
    return Path(directory)


if __name__ == "__main__":
    fill_history(sys.argv[1], *map(int, sys.argv[2:]))
