"""Compact formatting of numbers, durations, paths and text for an 80-column terminal."""

import os
import time
from unicodedata import combining, east_asian_width

from ccxray_core import escape_for_display, pluralize
lazy from ccxray_core.analysis import Totals


def format_compact_number(number: int) -> str:
    """Format `number` with a K, M or B suffix, or in full if it is below 10,000."""
    for magnitude, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "K")):
        if number >= max(magnitude * 0.99995, 10_000):
            return f"{number / magnitude:.1f}{suffix}"
    return f"{number:,}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in its two largest units of days, hours and minutes, as in "2 h 5 min"."""
    days, remaining_minutes = divmod(max(0, round(seconds / 60)), 1_440)
    hours, minutes = divmod(remaining_minutes, 60)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_relative_time(timestamp: float) -> str:
    """Format the time since the Unix `timestamp`, as in "5 min ago"."""
    return "just now" if time.time() - timestamp < 60 else f"{format_duration(time.time() - timestamp)} ago"


def abbreviate_home_directory(path: str) -> str:
    """Replace the user's home directory at the start of `path` with `~`."""
    home_directory = os.path.expanduser("~").rstrip("/")
    return (
        "~" + path.removeprefix(home_directory)
        if home_directory and f"{path}/".startswith(f"{home_directory}/")
        else path
    )


def fit_to_width(text: str, width: int, *, keep_end: bool = False) -> str:
    """Escape `text`, then pad or truncate it to exactly `width` terminal columns.

    An ellipsis replaces the end of truncated text, or its start if `keep_end` is true.
    """
    escaped_text = escape_for_display(text, 2_000)
    if _measure_display_width(escaped_text) > width:
        escaped_text = escaped_text[-width:] if keep_end else escaped_text[:width]
        while _measure_display_width(escaped_text) >= width:
            escaped_text = escaped_text[1:] if keep_end else escaped_text[:-1]
        escaped_text = f"…{escaped_text}" if keep_end else f"{escaped_text}…"
    return escaped_text + " " * (width - _measure_display_width(escaped_text))


def build_cost_footnotes(totals: Totals) -> list[str]:
    """Return footnotes on how the cost in `totals` was priced and which turns it excludes."""
    cost, footnotes = totals.cost, []
    if totals.subscription_turns:
        footnotes.append(
            f"Cost is API-equivalent: {pluralize(totals.subscription_turns, 'turn')} ran on a subscription."
        )
    elif cost.usd is not None:
        footnotes.append("Cost is at API prices; on a subscription it is API-equivalent, not what you pay.")
    if cost.is_estimate:
        footnotes.append(f"~ The rate of {pluralize(cost.estimated_turns, 'turn')} is assumed.")
    if unknown_price_turn_count := cost.unpriced_turns - totals.turns_without_usage:
        footnotes.append(
            f"The cost excludes {pluralize(unknown_price_turn_count, 'unpriced turn')}. "
            "See `ccxray config --help`."
        )
    if totals.turns_without_usage:
        turn_count_text = pluralize(totals.turns_without_usage, "turn")
        footnotes.append(f"{turn_count_text} reported no usage, so the sums are lower bounds.")
    return footnotes


def _measure_display_width(text: str) -> int:
    """Count terminal columns: 0 for a combining character, 2 for a wide one and otherwise 1."""
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)
