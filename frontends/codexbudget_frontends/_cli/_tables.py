"""Tables that both `ccxray` and the Herdr plugin print."""

import shutil
from collections.abc import Iterable, Mapping, Sequence

import click

from ccxray_core import Quota
from ccxray_core.analysis import Totals
lazy from ccxray_core.analysis import Footprint

from ._formatting import (
    abbreviate_home_directory,
    build_cost_footnotes,
    fit_to_width,
    format_compact_number,
    format_duration,
    format_relative_time,
)
from ._output import print_table

_TOTALS_HEADINGS = ("turns", "input", "cache rd", "cache wr", "output", "cost")
_SESSION_ID_PREFIX_LENGTH = 13
_WIDE_TERMINAL_MIN_COLUMNS = 110
_NO_QUOTA_MESSAGE = """\
No quota has been recorded yet. Codex reports its quota in its transcripts.
For a Claude subscription, run `ccxray claude` or `ccxray setup-statusline`.
For Grok, run `ccxray grok`."""


def print_usage_groups(
    grouping: str,
    groups: Mapping[str | None, Totals],
    totals: Totals,
    session_titles: Mapping[str, str | None] | None = None,
) -> None:
    """Print a row for each of `groups`, a row for `totals` and the cost footnotes.

    `grouping` says what the keys of `groups` are, such as "day". `session_titles` maps session ids to titles.
    """
    labels = [
        grouping,
        *(_format_group_label(grouping, key, session_titles or {}) for key in groups),
        "total",
    ]
    rows = [_TOTALS_HEADINGS, *map(_format_totals_row, groups.values()), _format_totals_row(totals)]
    # On a narrow terminal, one total replaces the four token columns to leave width for session titles.
    if grouping == "session" and shutil.get_terminal_size().columns < _WIDE_TERMINAL_MIN_COLUMNS:
        total_tokens_column = [
            "tokens",
            *(format_compact_number(group.total_tokens) for group in groups.values()),
            format_compact_number(totals.total_tokens),
        ]
        rows = [
            (row[0], total_tokens, row[-1])
            for row, total_tokens in zip(rows, total_tokens_column, strict=True)
        ]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    label_width = max(10, min(shutil.get_terminal_size().columns - sum(widths), 2 + max(map(len, labels))))
    for index, (label, row) in enumerate(zip(labels, rows, strict=True)):
        line = fit_to_width(label, label_width, keep_end=grouping == "project") + "".join(
            map(str.rjust, row, widths, strict=True)
        )
        click.secho(line, bold=index in (0, len(labels) - 1) or None)
    print(*build_cost_footnotes(totals), sep="\n")


def print_mcp_overhead(servers: Iterable[Footprint]) -> None:
    """Print each MCP server's schema tokens, usage and recommendation."""
    rows = [
        (
            fit_to_width(server.server, 20).rstrip(),
            server.schema_tokens,
            f"{server.tools_used}/{server.tools}",
            f"{server.sessions_used}/{server.sessions}",
            server.verdict,
        )
        for server in servers
    ]
    print_table([("MCP server", "~schema tokens", "tools used", "sessions", "suggestion"), *rows])
    print("Schema tokens are estimates, and the suggestions are experimental.")


def serialize_quotas(quotas: Sequence[Quota], now: float) -> list[dict[str, object]]:
    """Convert `quotas` to JSON objects, adding whether each has reset by the timestamp `now`."""
    return [quota.to_dict() | {"has_reset": quota.has_reset(now)} for quota in quotas]


def print_quotas(quotas: Sequence[Quota], now: float) -> None:
    """Print `quotas` as of the timestamp `now`, or how to record one if there are none."""
    if quotas:
        print_table(
            [
                ("account", "window", "used", "resets", "seen"),
                *(_format_quota_row(quota, now) for quota in quotas),
            ]
        )
    else:
        print(_NO_QUOTA_MESSAGE)


def _format_group_label(grouping: str, key: str | None, session_titles: Mapping[str, str | None]) -> str:
    if key is None:
        return "(unknown)"
    if grouping == "session":
        return f"{key[:_SESSION_ID_PREFIX_LENGTH]} {session_titles.get(key) or ''}"
    return abbreviate_home_directory(key) if grouping == "project" else key


def _format_totals_row(totals: Totals) -> tuple[str, ...]:
    token_counts = (
        totals.input_tokens,
        totals.cache_read_tokens,
        totals.cache_write_tokens,
        totals.output_tokens,
    )
    is_usage_unknown = totals.turns_without_usage == totals.turns
    return (
        f"{totals.turns:,}",
        *("—" if is_usage_unknown else format_compact_number(count) for count in token_counts),
        str(totals.cost),
    )


def _format_quota_row(quota: Quota, now: float) -> tuple[str, ...]:
    account = quota.agent + ("" if quota.account == "default" else f" ({quota.account})")
    # After a reset, `used_percent` is obsolete and the new value has not been observed yet.
    used_text, reset_text = "?", "has reset"
    if not quota.has_reset(now):
        used_text = f"{quota.used_percent:.0f}%"
        reset_text = "?" if quota.resets_at is None else f"in {format_duration(quota.resets_at - now)}"
    return (
        account,
        f"{quota.window_name} {quota.limit}".strip(),
        used_text,
        reset_text,
        format_relative_time(quota.observed_at),
    )
