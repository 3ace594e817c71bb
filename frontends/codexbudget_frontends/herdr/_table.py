"""Lays out agent statuses as lines of styled cells for a given width. No I/O and no markup parsing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from ccxray_core import pluralize
from ccxray_core.analysis import Attention, Summary
from ccxray_core.history import ToolUse

from .._cli._formatting import (
    abbreviate_home_directory,
    fit_to_width,
    format_compact_number,
    format_duration,
    format_relative_time,
)
from ._agent_status import AgentStatus
from ._badge import format_age, render_context_trend

Cell = tuple[str, str]
"""A text and its style name: an attention level, `neutral`, `strong` or `plain`."""
Line = list[Cell]

LEVEL_ICONS: Final = {"red": "●", "yellow": "▲", "ready": "✓", "green": "·"}

_COLUMN_SEPARATOR: Final = "  "
_MIN_NAME_WIDTH: Final = 20
_MAX_NAME_WIDTH: Final = 36
_NEXT_STEP_WIDTH: Final = 52
_LABEL_WIDTH: Final = 10
_CONTEXT_WIDTH: Final = 15
_MAX_LISTED_TOOLS: Final = 8


class Column(NamedTuple):
    """One column of the status table.

    Attributes:
        heading: The heading text.
        width: The width, in terminal columns.
        min_screen_width: The narrowest screen on which the column is shown.
        render_cell: Returns the column's cell for an agent.
        is_number: Whether the text is right-aligned.
    """

    heading: str
    width: int
    min_screen_width: int
    render_cell: Callable[[AgentStatus], Cell]
    is_number: bool = False


def get_display_name(agent_status: AgentStatus) -> str:
    """Return the pane's name, or else `project/title` for an agent with no pane."""
    if agent_status.pane:
        return agent_status.pane.name
    project = (
        (agent_status.summary and agent_status.summary.project)
        or (agent_status.launch and agent_status.launch.cwd)
        or ""
    )
    title = (summary.title or summary.id[:8]) if (summary := agent_status.summary) else None
    return "/".join(filter(None, (project.rstrip("/").rpartition("/")[2], title)))


def get_display_state(agent_status: AgentStatus) -> str:
    """Return Herdr's status for the pane, "running" for a launch with no pane, or else "-"."""
    return agent_status.pane.status if agent_status.pane else "running" if agent_status.launch else "-"


def _wrap_summary_renderer(render_summary: Callable[[Summary], str | Cell]) -> Callable[[AgentStatus], Cell]:
    """Adapt `render_summary` to take an `AgentStatus`, rendering a dash if it has no summary."""

    def render_cell(agent_status: AgentStatus) -> Cell:
        rendered = render_summary(agent_status.summary) if agent_status.summary else ("-", "neutral")
        return (rendered, "plain") if isinstance(rendered, str) else rendered

    return render_cell


def _render_context_cell(agent_status: AgentStatus) -> Cell:
    if agent_status.summary is None:
        return "not linked" if agent_status.match_kind == "not linked" else "ready", "neutral"
    text, colour = render_context_trend(agent_status.summary, _CONTEXT_WIDTH)
    return text.rjust(_CONTEXT_WIDTH), colour


def _render_remaining_cell(agent_status: AgentStatus) -> Cell:
    """Render the remaining budget or, for a subscription, the remainder of the most used quota."""
    if agent_status.budget:
        text = "?" if agent_status.budget.percent is None else agent_status.budget.amount
        return text, "red" if agent_status.budget.is_urgent else "plain"
    if not (agent_status.summary and agent_status.summary.quotas):
        return "-", "neutral"
    most_used_quota = max(agent_status.summary.quotas, key=lambda quota: quota.used_percent)
    text = f"{max(0, 100 - most_used_quota.used_percent):.0f}% of {most_used_quota.window_name}"
    return text, "red" if most_used_quota.is_low(agent_status.summary.as_of) else "plain"


def _render_failures_cell(summary: Summary) -> Cell:
    """Render how many of the last six turns had a failed tool call."""
    return f"{summary.failed_turns}/6", ("neutral", "yellow", "red")[min(2, summary.failed_turns)]


def _format_cache_hit_rate(summary: Summary) -> str:
    return "?" if (rate := summary.totals.cache_hit_rate) is None else f"{rate:.0%}"


def _format_recent_cost(summary: Summary) -> str:
    return str(summary.recent.cost) if summary.recent.turns else "-"


def _format_last_turn_age(summary: Summary) -> str:
    return "?" if summary.last_at is None else format_age(summary.as_of - summary.last_at)


_COLUMNS: Final = (
    Column("AGENT", 6, 70, lambda agent_status: (agent_status.agent or "?", "plain")),
    Column(
        "STATE",
        7,
        0,
        lambda agent_status: (
            get_display_state(agent_status),
            "red" if get_display_state(agent_status) == "blocked" else "plain",
        ),
    ),
    Column("MODEL", 17, 135, _wrap_summary_renderer(lambda summary: summary.model or "?")),
    Column("CONTEXT", _CONTEXT_WIDTH, 0, _render_context_cell),
    Column("COST", 9, 0, _wrap_summary_renderer(lambda summary: str(summary.totals.cost)), is_number=True),
    Column("5 MIN", 7, 100, _wrap_summary_renderer(_format_recent_cost), is_number=True),
    Column("LEFT", 10, 76, _render_remaining_cell, is_number=True),
    Column(
        "TURNS",
        6,
        116,
        _wrap_summary_renderer(lambda summary: format_compact_number(summary.totals.turns)),
        is_number=True,
    ),
    Column("FAIL", 4, 90, _wrap_summary_renderer(_render_failures_cell), is_number=True),
    Column("CACHE", 5, 145, _wrap_summary_renderer(_format_cache_hit_rate), is_number=True),
    Column("LAST", 4, 108, _wrap_summary_renderer(_format_last_turn_age), is_number=True),
    Column("EVIDENCE", 8, 155, lambda agent_status: (agent_status.attention.confidence, "neutral")),
)


class StatusTable:
    """The column layout for a list of agents at one screen width.

    On a wide screen each agent takes one line. Otherwise its concern and next step take a second line.
    """

    def __init__(self, screen_width: int, agent_statuses: Sequence[AgentStatus]) -> None:
        self._screen_width = screen_width
        self._visible_columns = [column for column in _COLUMNS if column.min_screen_width <= screen_width]
        available_width = (
            screen_width - 2 - sum(column.width + len(_COLUMN_SEPARATOR) for column in self._visible_columns)
        )
        longest_name_width = max(
            [_MIN_NAME_WIDTH, *(len(get_display_name(agent_status)) for agent_status in agent_statuses)]
        )
        spare_name_width = available_width - _NEXT_STEP_WIDTH - len(_COLUMN_SEPARATOR)
        self._is_wide = spare_name_width >= _MIN_NAME_WIDTH
        self._name_width = (
            min(longest_name_width, _MAX_NAME_WIDTH, spare_name_width)
            if self._is_wide
            else max(6, available_width)
        )
        self._next_step_width = available_width - self._name_width - len(_COLUMN_SEPARATOR)

    def format_heading(self) -> str:
        cells = [
            "  " + "NAME".ljust(self._name_width),
            *(_fit_to_column(column.heading, column) for column in self._visible_columns),
        ]
        return _COLUMN_SEPARATOR.join([*cells, *["NEXT STEP"] * self._is_wide])

    def render_row(self, agent_status: AgentStatus) -> list[Line]:
        """Return the one or two lines that display `agent_status`."""
        attention = agent_status.attention
        line = [
            (f"{LEVEL_ICONS[attention.level]} ", attention.level),
            (fit_to_width(get_display_name(agent_status), self._name_width), "strong"),
        ]
        for column in self._visible_columns:
            text, style = column.render_cell(agent_status)
            line.append((_COLUMN_SEPARATOR + _fit_to_column(text, column), style))
        style = "neutral" if attention.level == "green" else attention.level
        if not self._is_wide:
            next_step = _format_advice(attention)
            return [line, [("  " + fit_to_width(next_step, max(1, self._screen_width - 2)).rstrip(), style)]]
        next_step = (
            ""
            if attention.concern == "fine"
            else f"{attention.concern.replace('_', ' ')}: {attention.next_step}"
        )
        return [[*line, (_COLUMN_SEPARATOR + fit_to_width(next_step, self._next_step_width).rstrip(), style)]]


def render_details(agent_status: AgentStatus, tools: Sequence[ToolUse], screen_width: int) -> list[Line]:
    """Return the labelled lines of the details panel for `agent_status` and its `tools`."""
    value_width = max(1, screen_width - _LABEL_WIDTH)
    return [
        [
            (label.ljust(_LABEL_WIDTH), "neutral"),
            (fit_to_width(" · ".join(filter(None, values)), value_width).rstrip(), "plain"),
        ]
        for label, *values in _iter_detail_fields(agent_status, tools)
    ]


def _iter_detail_fields(
    agent_status: AgentStatus, tools: Sequence[ToolUse]
) -> Iterator[tuple[str, *tuple[str | None, ...]]]:
    """Yield a label and its values for each line of the details panel. Values may be None."""
    attention, summary = agent_status.attention, agent_status.summary
    yield "Next", _format_advice(attention)
    match_text = {"launch": "linked by its launch", "session id": "linked by its session id"}.get(
        agent_status.match_kind
    )
    yield "Evidence", f"confidence {attention.confidence}", attention.evidence, match_text
    if summary:
        totals, context, context_change = summary.totals, summary.context, summary.context_change
        yield (
            "Session",
            summary.title,
            abbreviate_home_directory(summary.project or ""),
            summary.git_branch,
            summary.id,
        )
        used_text = "?" if context.used_tokens is None else format_compact_number(context.used_tokens)
        window_text = (
            context.window
            and f"of {format_compact_number(context.window.size_tokens)} ({context.window.source})"
        )
        change_text = None if context_change is None else f"{context_change:+.0f} points lately"
        yield "Context", f"{context}", f"{used_text} {window_text or 'tokens'}", change_text, summary.model
        recent_cost_text = f"{summary.recent.cost} in 5 min" if summary.recent.turns else None
        last_turn_text = None if summary.last_at is None else f"last {format_relative_time(summary.last_at)}"
        turns_text = pluralize(totals.turns, "turn")
        yield (
            "Cost",
            str(totals.cost),
            recent_cost_text,
            turns_text,
            last_turn_text,
            f"cache {_format_cache_hit_rate(summary)}",
        )
        calls_text = pluralize(sum(tool.calls for tool in tools), "call")
        if any(tool.is_lower_bound for tool in tools):
            calls_text = calls_text.replace(" ", "+ ")
        failures_text = f"{sum(tool.failures for tool in tools):,} failed"
        yield (
            "Tools",
            calls_text,
            failures_text,
            ", ".join(
                f"{listed_tool.name} {listed_tool.calls:,}" for listed_tool in tools[:_MAX_LISTED_TOOLS]
            ),
        )
    if budget := agent_status.budget:
        remaining_text = "" if budget.percent is None else f" left ({int(budget.percent)}%)"
        yield "Budget", f"{budget.label}: {budget.amount}{remaining_text}"
    elif summary and summary.quotas:
        yield "Quota", " · ".join(_format_quotas(summary))


def _format_advice(attention: Attention) -> str:
    """Return the reason for `attention`, followed by the next step if there is a concern."""
    return attention.reason if attention.concern == "fine" else f"{attention.reason} {attention.next_step}"


def _format_quotas(summary: Summary) -> Iterator[str]:
    for quota in summary.quotas:
        reset_text = (
            ""
            if quota.resets_at is None
            else f", resets in {format_duration(quota.resets_at - summary.as_of)}"
        )
        yield f"{f'{quota.window_name} {quota.limit}'.strip()} {quota.used_percent:.0f}% used{reset_text}"


def _fit_to_column(text: str, column: Column) -> str:
    return fit_to_width(text.rjust(column.width) if column.is_number else text, column.width)
