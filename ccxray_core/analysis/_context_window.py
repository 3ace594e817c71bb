"""Size and provenance of a model's context window, and its utilization."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Final, Literal

from ..agents import is_short_context_model
from ..frozen_value import FrozenValue
lazy from ..turn import Turn

WindowSource = Literal["declared", "observed", "default", "imported", "contradicted"]
"""The evidence on which the size of a `ContextWindow` is based."""

_CLAUDE_DEFAULT_TOKENS: Final = 200_000
_CLAUDE_LONG_TOKENS: Final = 1_000_000
# The window that each CLI assumes, as (model prefix, pattern, tokens). Codex treats 95% of its catalog's size
# as usable.
_CLI_WINDOW_SIZES: Final = (
    ("claude-", r"(opus-5-6|sonnet-5-6|haiku-5-5)\b", _CLAUDE_LONG_TOKENS),
    ("gpt-", r"(6\.2-sol|6\.1-(sol|terra))\b", 475_000),
    ("gpt-", r"(6(\.[23])?-astra|6-(sol|luna)|5\.6-(sol|terra|luna)|5\.5)\b", 258_400),
    ("grok-", r"4\.[56]\b", 500_000),
    ("grok-", r"4(-\d{4})?$", 256_000),
    ("grok-", r"build\b", 2_000_000),
)


class ContextWindow(FrozenValue):
    """The size of a context window, with its provenance.

    Attributes:
        size_tokens: The window's size.
        source: `declared` by the request or transcript; `observed` for this model or from a large context;
            `imported` from a hint in the agent's settings; Claude's `default`; or `contradicted` by a turn
            that exceeded `size_tokens`.
    """

    size_tokens: int
    source: WindowSource

    @property
    def is_certain(self) -> bool:
        """Whether the size is declared or observed. Only then may it colour a badge or raise an alert."""
        return self.source in ("declared", "observed")


class ContextUse(FrozenValue):
    """The utilization of a context window.

    Attributes:
        used_tokens: The size of the context, or `None` if unknown.
        window: The context window, or `None` if unknown.
    """

    used_tokens: int | None
    window: ContextWindow | None

    @property
    def percent(self) -> float | None:
        """The percentage used, or `None` if unknown. Over 100 means that the window size is wrong."""
        return compute_context_percent(self.used_tokens, self.window)

    @property
    def text(self) -> str:
        """The display text: `60%`, `60%?` (assumed window), `130%✗` (contradicted) or `?` (unknown)."""
        if self.percent is None or self.window is None:
            return "?"
        suffix = "✗" if self.window.source == "contradicted" else "" if self.window.is_certain else "?"
        return f"{self.percent:.0f}%{suffix}"

    def __str__(self) -> str:
        return self.text


def compute_context_percent(used_tokens: int | None, window: ContextWindow | None) -> float | None:
    """Return `used_tokens` as a percentage of `window`, or `None` if either is unknown."""
    return None if used_tokens is None or window is None else 100 * used_tokens / window.size_tokens


def context_window(
    model: str | None, *, declared: int | None = None, hint: int | None = None, peak_tokens: int | None = None
) -> ContextWindow | None:
    """Determine the context window of one model in one conversation.

    Args:
        model: The model's name, or `None` if unknown.
        declared: The largest window that a request or transcript declared, in tokens.
        hint: The largest window that the agent's local settings suggest, in tokens.
        peak_tokens: The largest context of any turn.

    Returns:
        The window from the most reliable source, or `None` if there is no evidence. Its source is
            `contradicted` if `peak_tokens` exceeds its size.
    """
    model_name, peak = (model or "").lower(), peak_tokens or 0
    is_claude, (is_short_only, cli_window_tokens) = "claude" in model_name, _get_model_window(model_name)
    if declared and not (is_short_only and declared > _CLAUDE_DEFAULT_TOKENS):
        window = ContextWindow(declared, "declared")
    elif cli_window_tokens:
        window = ContextWindow(cli_window_tokens, "observed")
    elif is_claude and not is_short_only and (peak > _CLAUDE_DEFAULT_TOKENS or model_name.endswith("[1m]")):
        window = ContextWindow(_CLAUDE_LONG_TOKENS, "observed")
    elif hint and not is_short_only:
        window = ContextWindow(hint, "imported")
    elif is_claude:
        window = ContextWindow(_CLAUDE_DEFAULT_TOKENS, "default")
    else:
        return None
    return ContextWindow(window.size_tokens, "contradicted") if peak > window.size_tokens else window


@lru_cache(maxsize=256)
def _get_model_window(model: str) -> tuple[bool, int | None]:
    """Return whether `model` lacks long-context support, and its CLI's window size or `None`."""
    size_tokens = next(
        (
            size_tokens
            for prefix, pattern, size_tokens in _CLI_WINDOW_SIZES
            if prefix in model and re.search(prefix + pattern, model)
        ),
        None,
    )
    return is_short_context_model(model), size_tokens


def _get_context_tokens(turn: Turn) -> int | None:
    """Return the context size of `turn`, or `None` if it has no usage or sums several responses."""
    return turn.usage.context_tokens if turn.usage and turn.responses == 1 else None


def context_use(turns: Iterable[Turn]) -> ContextUse:
    """Compute the context utilization of a session's main conversation.

    Args:
        turns: The session's turns, in chronological order. Subagent turns and side calls are ignored.

    Returns:
        The context size of the latest turn that has usage, with the window of that turn's model. Both are
            `None` if there is no main turn.
    """
    main_turns = [turn for turn in turns if turn.role in ("main", None)]
    if not main_turns:
        return ContextUse(None, None)
    latest_turn = next((turn for turn in reversed(main_turns) if turn.usage), main_turns[-1])
    same_model_turns = [turn for turn in main_turns if turn.model == latest_turn.model]
    window = context_window(
        latest_turn.model,
        declared=max(turn.context_window or 0 for turn in same_model_turns),
        hint=max(turn.context_window_hint or 0 for turn in same_model_turns),
        peak_tokens=max(_get_context_tokens(turn) or 0 for turn in same_model_turns),
    )
    return ContextUse(_get_context_tokens(latest_turn), window)
