"""Compute the utilization of a context window, and the source of its size. No I/O."""

from ccxray_core import Turn, Usage
from ccxray_core.analysis import context_use


def build_turn(model, tokens, declared=None):
    return Turn(model=model, usage=Usage(input_tokens=tokens, output_tokens=50), context_window=declared)


sessions = {
    "no evidence": [build_turn("claude-sonnet-4-5", 80_000)],
    "declared once": [
        build_turn("claude-sonnet-4-5", 79_000, declared=1_000_000),
        build_turn("claude-sonnet-4-5", 80_000),
    ],
    "too large to be true": [build_turn("gpt-5.5", 130_000, declared=100_000)],
}
for name, turns in sessions.items():
    context = context_use(turns)
    print(f"{name}: {context} of {context.window.size_tokens:,} ({context.window.source})")
