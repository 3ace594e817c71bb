"""Formatting of the remaining budget. This module avoids click, so that `usage` starts quickly."""

from codexbudget import Installation, LimitUsage, UsageReport, current_usage
from codexbudget.runtime import is_inside_sandbox

from .._cli._output import print_result, print_warning


def format_usage_lines(usage: UsageReport) -> list[str]:
    """Return a line for each pool, plus one each for any dollar limits and run limits."""
    lines = [format_pool_line(pool) for pool in usage.pools]
    if usage.dollars:
        lines.append(
            f"Dollars: {'; '.join(f'{format_remaining(limit)} {limit.label}' for limit in usage.dollars)}"
        )
    if usage.run:
        lines.append(f"This run: {'; '.join(map(format_remaining, usage.run))}")
    return lines


def get_reconcile_hint(installation: Installation) -> str:
    """Return the next step for an uncertain hold, which a team member cannot resolve alone."""
    return "ask the team's owner" if installation.membership else "see `codex-api reconcile`"


def format_pool_line(pool: LimitUsage) -> str:
    return f"{pool.id}{f' ({pool.label})' if pool.label else ''}: {format_remaining(pool)}"


def format_remaining(limit: LimitUsage) -> str:
    """Format `limit` as "N / M tokens remaining", naming the team level that caps it, if any."""
    unit = "" if limit.unit == "micro_usd" else f" {limit.unit}"
    limiting_level = (
        f" (limited by the {limit.limited_by})" if limit.limited_by not in (None, "member") else ""
    )
    return f"{limit.shown(limit.remaining)} / {limit.shown(limit.allowance)}{unit} remaining{limiting_level}"


def print_usage(*, as_json: bool) -> None:
    """Print the remaining budget and, on the host, warn about an unapproved policy edit."""
    usage = current_usage()
    print_result(usage.to_json(), "\n".join(format_usage_lines(usage)), as_json=as_json)
    if not is_inside_sandbox() and (unapproved_edit := Installation().policy.find_unapproved_edit()):
        print_warning(str(unapproved_edit))
