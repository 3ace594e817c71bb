"""Writes Claude Code and Codex transcripts of a given total size. Usage: corpus.py HOME [MEGABYTES]."""

import asyncio
import base64
import inspect
import json
import random
import sys
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

SAMPLE_TEXT = "".join(
    map(inspect.getsource, (inspect, asyncio.base_events, asyncio.tasks, json.decoder, random))
)
START = datetime(2026, 10, 1, tzinfo=UTC)
CLAUDE_SHARE = 0.7


class SessionGenerator:
    def __init__(self, rng, totals):
        self.rng, self.totals = rng, totals
        self.id = self.generate_uuid()
        self.current_time = START + timedelta(seconds=rng.randrange(60 * 86_400))
        self.cwd, self.context_tokens = f"/code/project-{rng.randrange(25)}", 0
        self.turn_count = min(2_000, 1 + int(rng.lognormvariate(3.3, 1.1)))

    def generate_uuid(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128)))

    def generate_id(self, prefix):
        return f"{prefix}_{self.rng.getrandbits(96):024x}"

    def generate_text(self, typical_chars):
        size = min(90_000, 20 + int(typical_chars * self.rng.lognormvariate(0, 1.3)))
        start = self.rng.randrange(len(SAMPLE_TEXT) - size)
        return SAMPLE_TEXT[start : start + size]

    def generate_encrypted_content(self):
        return base64.b64encode(self.rng.randbytes(self.rng.randrange(200, 1_200))).decode()

    def advance_timestamp(self):
        self.current_time += timedelta(seconds=self.rng.expovariate(1 / 6))
        return self.current_time.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def generate_usage(self):
        cached_tokens = self.context_tokens if self.context_tokens < 160_000 else 0
        new_tokens, output = (
            self.rng.randrange(100, 4_000) + 12_000 * (not cached_tokens),
            self.rng.randrange(20, 1_500),
        )
        self.context_tokens = cached_tokens + new_tokens
        self.totals.update(turns=1, cache_read_tokens=cached_tokens, output_tokens=output)
        return cached_tokens, new_tokens, output

    def iter_claude_rows(self):
        parent, model = None, self.rng.choice(["claude-sonnet-4-5", "claude-opus-4-5"])

        def build_row(kind, message, **extra_fields):
            nonlocal parent
            previous_uuid, parent = parent, self.generate_uuid()
            common_fields = {"cwd": self.cwd, "sessionId": self.id, "version": "2.1.300", "gitBranch": "main"}
            envelope = {
                "parentUuid": previous_uuid,
                "isSidechain": False,
                "userType": "external",
                **common_fields,
                "type": kind,
            }
            return envelope | {
                "message": message,
                "uuid": parent,
                "timestamp": self.advance_timestamp(),
                **extra_fields,
            }

        for turn_index in range(self.turn_count):
            if turn_index % 12 == 0:
                yield build_row("user", {"role": "user", "content": self.generate_text(150)})
            (cached_tokens, new_tokens, output), call, result = (
                self.generate_usage(),
                self.generate_id("toolu"),
                self.generate_text(2_000),
            )
            usage = {
                "input_tokens": 4,
                "cache_creation_input_tokens": new_tokens,
                "cache_read_input_tokens": cached_tokens,
            }
            usage["cache_creation"] = {
                "ephemeral_5m_input_tokens": new_tokens,
                "ephemeral_1h_input_tokens": 0,
            }
            usage |= {"output_tokens": output, "service_tier": "standard"}
            message = {"id": self.generate_id("msg"), "type": "message", "role": "assistant", "model": model}
            tool, request = self.rng.choice(["Bash", "Read", "Edit", "Grep"]), self.generate_id("req")
            blocks = [
                {
                    "type": "thinking",
                    "thinking": self.generate_text(200),
                    "signature": self.generate_encrypted_content(),
                },
                {"type": "text", "text": self.generate_text(100)},
                {"type": "tool_use", "id": call, "name": tool, "input": {"command": self.generate_text(100)}},
            ]
            for block in blocks[self.rng.randrange(3) :]:
                yield build_row(
                    "assistant",
                    message | {"content": [block], "stop_reason": "tool_use", "usage": usage},
                    requestId=request,
                )
            result_block = {
                "tool_use_id": call,
                "type": "tool_result",
                "content": result,
                "is_error": turn_index % 20 == 19,
            }
            yield build_row(
                "user",
                {"role": "user", "content": [result_block]},
                toolUseResult={"stdout": result, "stderr": ""},
            )

    def iter_codex_rows(self):
        def build_row(kind, **payload):
            return {"timestamp": self.advance_timestamp(), "type": kind, "payload": payload}

        total = Counter()
        instructions = {"text": SAMPLE_TEXT[:14_000]}
        yield build_row(
            "session_meta", id=self.id, cwd=self.cwd, cli_version="0.150.0", base_instructions=instructions
        )
        for turn_index in range(self.turn_count):
            if turn_index % 12 == 0:
                prompt = self.generate_text(150)
                yield build_row("turn_context", cwd=self.cwd, model="gpt-5.5")
                yield build_row(
                    "response_item",
                    type="message",
                    role="user",
                    content=[{"type": "input_text", "text": prompt}],
                )
                yield build_row("event_msg", type="user_message", message=prompt)
            (cached_tokens, new_tokens, output), call = self.generate_usage(), self.generate_id("call")
            last_usage = {
                "input_tokens": cached_tokens + new_tokens,
                "cached_input_tokens": cached_tokens,
                "output_tokens": output,
            }
            last_usage |= {
                "reasoning_output_tokens": output // 3,
                "total_tokens": cached_tokens + new_tokens + output,
            }
            total.update(last_usage)
            arguments = json.dumps({"cmd": self.generate_text(100)})
            result = (
                f"Wall time: 0.1 seconds\nProcess exited with code 0\nOutput:\n{self.generate_text(2_000)}"
            )
            info = {
                "total_token_usage": dict(total),
                "last_token_usage": last_usage,
                "model_context_window": 258_400,
            }
            yield build_row(
                "response_item",
                type="reasoning",
                summary=[],
                encrypted_content=self.generate_encrypted_content(),
            )
            yield build_row(
                "response_item", type="function_call", name="exec_command", arguments=arguments, call_id=call
            )
            yield build_row("response_item", type="function_call_output", call_id=call, output=result)
            yield build_row("event_msg", type="token_count", info=info)


def write_corpus(home, megabytes=1_000, seed=1):
    """Write about `megabytes` of transcripts under `home`, and return their turn and token totals."""
    rng, totals, sizes = random.Random(seed), Counter(), Counter()
    while sizes.total() < megabytes * 10**6:
        session = SessionGenerator(rng, totals)
        agent = "claude" if sizes["claude"] <= CLAUDE_SHARE * sizes.total() else "codex"
        if agent == "claude":
            path = Path(home, ".claude/projects", session.cwd.replace("/", "-"), f"{session.id}.jsonl")
        else:
            name = f"{session.current_time:%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S}-{session.id}.jsonl"
            path = Path(home, ".codex/sessions", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = (
            json.dumps(build_row, separators=(",", ":")) + "\n"
            for build_row in getattr(session, f"iter_{agent}_rows")()
        )
        sizes[agent] += path.write_text("".join(rows))
    return dict(totals)


if __name__ == "__main__":
    print(json.dumps(write_corpus(sys.argv[1], *map(int, sys.argv[2:]))))
