"""Renders an agent's status as the Herdr metadata tokens that form its sidebar badge. No I/O.

Herdr gives each token one fixed colour, so each badge line has one token per colour, and at most one of them
is set.
"""

from collections.abc import Sequence
from typing import Final

lazy from ccxray_core.analysis import Summary

lazy from ._agent_status import AgentStatus, RemainingBudget

TOKEN_PREFIX: Final = "ccxray_"
DEFAULT_BADGE_WIDTH: Final = 18
COLOURS: Final = {"green": "#5fb878", "yellow": "#d7a032", "red": "#e5605a"}

_STYLES: Final[dict[str, dict[str, object]]] = {
    **{name: {"fg": colour} for name, colour in COLOURS.items()},
    "neutral": {"dim": True},
}
_COLOURS_BY_LINE: Final = {
    "context": ("green", "yellow", "red", "neutral"),
    "note": ("yellow", "red", "neutral"),
    "budget": ("red", "neutral"),
}
SIDEBAR_ROWS: Final = [
    {f"{TOKEN_PREFIX}{line}_{colour}": _STYLES[colour] for colour in colours}
    for line, colours in _COLOURS_BY_LINE.items()
]
TOKEN_NAMES: Final = [name for row in SIDEBAR_ROWS for name in row]

_UNKNOWN_BLOCK: Final = "░"
_SPARKLINE_BLOCKS: Final = ((0, "▁"), (25, "▂"), (45, "▃"), (60, "▅"), (85, "▆"))
_ARROWS: Final = {"up": "↑", "down": "↓", None: ""}
_PERCENT_WIDTH: Final = len("↑100%?")
_SIDEBAR_WIDTH_RANGE: Final = range(18, 37)
_SIDEBAR_PADDING_WIDTH: Final = 4


def compute_badge_width(sidebar_width: int | None) -> int:
    """Return the badge width for `sidebar_width`, or the default if that is None or out of range."""
    if sidebar_width is not None and sidebar_width in _SIDEBAR_WIDTH_RANGE:
        return sidebar_width - _SIDEBAR_PADDING_WIDTH
    return DEFAULT_BADGE_WIDTH


def render_badge(agent_status: AgentStatus, width: int, now: float) -> dict[str, str | None]:
    """Render the sidebar badge of one agent.

    Args:
        agent_status: The agent to render.
        width: The badge's width, in terminal columns.
        now: The current Unix timestamp, for the time since the last turn.

    Returns:
        The text of each of the plugin's tokens, by token name. None clears that token.
    """
    lines = {"note": _render_note_line(agent_status, width, now)}
    if agent_status.match_kind != "not linked":
        lines["context"] = render_context_trend(agent_status.summary, width)
    if agent_status.budget:
        lines["budget"] = (
            _format_budget_line(agent_status.budget, width),
            "red" if agent_status.budget.is_urgent else "neutral",
        )
    token_values = {f"{TOKEN_PREFIX}{line}_{colour}": text for line, (text, colour) in lines.items()}
    return {name: token_values.get(name) for name in TOKEN_NAMES}


def render_context_trend(summary: Summary | None, width: int) -> tuple[str, str]:
    """Return the context sparkline and percentage of `summary`, and their colour.

    The newest sample is rightmost. The percentage is padded so that the sparkline does not shift.
    """
    if summary is None or all(sample is None for sample in summary.trend):
        return "?", "neutral"
    percent_text, colour = f"{_ARROWS[summary.direction]}{summary.context}", summary.band
    if summary.trend[-1] is None:
        percent_text, colour = "?", "neutral"
    padded_percent = percent_text.rjust(_PERCENT_WIDTH)
    return f"{_render_sparkline(summary.trend, width - len(padded_percent) - 1)} {padded_percent}", colour


def _render_sparkline(samples: Sequence[float | None], width: int) -> str:
    """Render the last `width` of `samples` as blocks, padded on the left with the unknown block."""
    visible_samples = samples[max(0, len(samples) - width) :]
    return "".join(map(_get_sparkline_block, visible_samples)).rjust(width, _UNKNOWN_BLOCK)


def format_age(seconds: float) -> str:
    """Format `seconds` in its largest whole unit, such as "3m", or as "now" below one minute."""
    for unit_seconds, unit in ((86_400, "d"), (3_600, "h"), (60, "m")):
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds:.0f}{unit}"
    return "now"


def _get_sparkline_block(percent: float | None) -> str:
    return (
        _UNKNOWN_BLOCK
        if percent is None
        else next((block for max_percent, block in _SPARKLINE_BLOCKS if percent <= max_percent), "█")
    )


def _render_note_line(agent_status: AgentStatus, width: int, now: float) -> tuple[str, str]:
    """Return the text and colour of the second line: the top alert, or else the cost and age."""
    summary, alert = agent_status.summary, agent_status.attention.alert
    if summary is None:
        return "not linked" if agent_status.match_kind == "not linked" else "ready", "neutral"
    if alert:
        colour = "red" if agent_status.attention.level == "red" else "yellow"
        return _choose_fitting_text(width, alert), colour
    cost = str(summary.totals.cost)
    age_text = "?" if summary.last_at is None else format_age(now - summary.last_at)
    return _choose_fitting_text(width, f"{cost} · {age_text}", f"{cost} {age_text}", cost), "neutral"


def _format_budget_line(budget: RemainingBudget, width: int) -> str:
    if budget.percent is None:
        return "budget ?"
    percent_text = f"{int(budget.percent)}%"
    return _choose_fitting_text(
        width, f"{budget.amount} left · {percent_text}", f"{budget.amount} left", f"{percent_text} left"
    )


def _choose_fitting_text(width: int, *candidates: str) -> str:
    """Return the first of `candidates` that fits in `width`, or else the last one truncated."""
    return next((text for text in candidates if len(text) <= width), f"{candidates[-1][: width - 1]}…")
