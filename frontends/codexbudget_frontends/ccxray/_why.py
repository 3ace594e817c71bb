"""The `why` command, which attributes token usage to its sources and suggests savings."""

import textwrap

import click

from ccxray_core import escape_for_display, pluralize
from ccxray_core.analysis import Attribution, Summary, TokenShare, plain
from ccxray_core.history import Filters

from .._cli._formatting import (
    abbreviate_home_directory,
    build_cost_footnotes,
    fit_to_width,
    format_compact_number,
    format_relative_time,
)
from .._cli._history_import import open_updated_history
from .._cli._lazy_group import json_option
from .._cli._output import print_json
from ._filter_options import agent_option, no_import_option

_SHARE_LABELS = {
    "system_prompt": "System prompt",
    "tool_schemas": "Built-in tool schemas",
    "mcp_server": "MCP server",
    "opening": "Opening context: system prompt, tools",
    "tool_result": "Results of",
    "conversation": "Conversation: prompts and replies",
    "subagent": "Subagents",
    "side_call": "Side calls",
    "output": "Output, with reasoning",
    "unsplit": "Input that cannot be split",
}
_CACHE_MISS_DESCRIPTIONS = {
    "idle": "after the cache had expired",
    "prompt_changed": "after the system prompt or tools changed",
    "model_changed": "after a change of model",
    "other": "with no recorded cause",
}
_MAX_PRINTED_SHARES = 12
_MAX_PRINTED_SUGGESTIONS = 3
_BAR_WIDTH = 20


@click.command()
@click.argument("session", required=False)
@click.option("--window", metavar="AGE", help="All sessions in the last 5h, 7d or any other age.")
@agent_option
@no_import_option
@json_option
def why(session: str | None, window: str | None, agent: str | None, no_import: bool, as_json: bool) -> None:
    """Rank the sources of token usage in SESSION, by default the latest."""
    if session and window:
        raise click.UsageError("Pass SESSION or --window, not both.")
    history, filters = open_updated_history(no_import), Filters(since=window, agent=agent)
    summary = None if window else history.session(session=session or "latest", agent=agent)
    if summary is not None:
        filters = Filters(session=summary.id)
    totals, attribution = history.totals(**filters), history.why(**filters)
    if as_json:
        print_json({"session": plain(summary), "totals": totals.to_json(), **attribution.to_json()})
        return
    if summary is not None:
        print_session_summary(summary)
    token_text = "Unknown" if 0 < totals.turns == totals.turns_without_usage else f"{totals.total_tokens:,}"
    print(f"{token_text} tokens in {pluralize(totals.turns, 'turn')}, costing {totals.cost}.")
    if attribution.shares:
        _print_attribution(attribution)
    print(*build_cost_footnotes(totals), sep="\n")


def print_session_summary(summary: Summary) -> None:
    """Print a session's title, agent, project, context usage and health (labelled "Weather")."""
    window = summary.context.window
    click.secho(fit_to_width(summary.title or "(no title)", 80).rstrip(), bold=True)
    heading_parts = (summary.agent, summary.id, summary.last_at and format_relative_time(summary.last_at))
    print(escape_for_display(" · ".join(str(part) for part in heading_parts if part)))
    if summary.project:
        print(fit_to_width(abbreviate_home_directory(summary.project), 80, keep_end=True).rstrip())
    window_text = f" of {window.size_tokens:,} tokens ({window.source})" if window else ""
    print(f"Context: {summary.context}{window_text}")
    evidence = "; ".join(signal.evidence for signal in summary.weather.signals[:2])
    print(
        textwrap.fill(f"Weather: {summary.weather.level}" + (f": {evidence}" if evidence else ""), 80),
        end="\n\n",
    )


def _print_attribution(attribution: Attribution) -> None:
    """Print the largest token shares, the largest tool results, cache misses and suggestions."""
    print()
    for share in attribution.shares[:_MAX_PRINTED_SHARES]:
        fraction = share.tokens / attribution.total_tokens
        token_text = "~" * share.is_estimate + format_compact_number(share.tokens)
        label, bar = fit_to_width(_format_share_label(share), 40), "█" * round(fraction * _BAR_WIDTH)
        print(f"{label}{token_text:>9}{fraction:>6.0%}  {bar}".rstrip())
    if remaining_shares := attribution.shares[_MAX_PRINTED_SHARES:]:
        label = fit_to_width(f"{len(remaining_shares)} smaller ones", 40)
        token_text = "~" + format_compact_number(sum(share.tokens for share in remaining_shares))
        print(f"{label}{token_text:>9}")
    if attribution.largest_results:
        print("\nLargest tool results (size x requests that included the result)")
        for result in attribution.largest_results:
            call_text = fit_to_width(f"{result.tool} {result.arguments or ''}", 56)
            print(f"  {call_text}{'~' + format_compact_number(result.size_tokens):>9} x {result.requests:,}")
    if attribution.cache_miss_tokens:
        token_text = format_compact_number(attribution.cache_miss_tokens)
        print(f"\nCache misses: ~{token_text} of the input above was not read from cache")
        for cause, missed_tokens in attribution.cache_miss_causes.items():
            print(f"  {'~' + format_compact_number(missed_tokens):>9} {_CACHE_MISS_DESCRIPTIONS[cause]}")
    print("\nTo save")
    for share in attribution.shares[:_MAX_PRINTED_SUGGESTIONS]:
        suggestion = f"{escape_for_display(_format_share_label(share).partition(':')[0])}: {share.saving}"
        print(textwrap.fill(suggestion, 80, initial_indent="  ", subsequent_indent="    "))
    print("\n~ Estimated from sizes. An item counts once for each request that includes it.")


def _format_share_label(share: TokenShare) -> str:
    name = f"({share.name})" if share.kind == "side_call" and share.name else share.name
    return f"{_SHARE_LABELS[share.kind]} {name}".rstrip()
