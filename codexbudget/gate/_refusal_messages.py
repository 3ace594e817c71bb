"""The text of budget refusals and warnings."""

import os
from collections.abc import Sequence
from typing import Final

from ccxray_core.text import escape_for_display

from ..budget import (
    GLOBAL_HOLDER,
    Ask,
    Balance,
    Deny,
    Limit,
    Record,
    Unit,
    format_amount,
    format_usd,
    get_reset_time,
    get_utc_day,
)
from ..errors import Code, Refused, explain
from ._usage_breakdown import UsageBreakdown, UsageGroup

_GRANT_FLAG_BY_UNIT: Final = {"tokens": "--tokens N", "micro_usd": "--usd AMOUNT", "requests": "--requests N"}
_MAX_LISTED_GROUPS: Final = 2


def describe_limit(limit: Limit) -> str:
    """Return a noun phrase for `limit`, such as `pool Daily`, `the daily budget` or `this run`."""
    kind, _, name = limit.holder.partition(":")
    if limit.period == "run":
        return "this run"
    description = (
        f"pool {limit.scope}"
        if limit.scope
        else f"the {'daily' if limit.period == 'day' else 'monthly'} budget"
    )
    return description if limit.holder == GLOBAL_HOLDER else f"{kind} {name}'s part of {description}"


def build_limit_refusal(
    denial: Deny, ask: Ask, usage_breakdown: UsageBreakdown, now: float, *, is_member: bool
) -> Refused:
    """Build the refusal for a request that exceeds a limit.

    Args:
        denial: The limiting balance and the required amount.
        ask: The token counts of the request.
        usage_breakdown: The models and runs that consumed the limit.
        now: The current Unix time.
        is_member: Whether the recipient is a team member, who cannot grant or reconcile.
    """
    balance, limit = denial.balance, denial.balance.limit
    requirement_by_unit = {
        "tokens": f"; this request needs {denial.needed:,} "
        f"({ask.input_tokens:,} input + {ask.required_output_tokens:,} output)",
        "micro_usd": f"; this request could cost {format_usd(denial.needed, round_up=True)}",
        "requests": "",
    }
    detail_sentences = [
        sentence_template.format(format_amount(value, limit.unit, round_up=True))
        for value, sentence_template in (
            (balance.reserved, "{} are held for requests in flight."),
            (balance.uncertain, "{} are held for requests with an uncertain outcome."),
            (
                balance.carried,
                "{} are carried over from earlier requests that were uncertain or near midnight.",
            ),
            (balance.spent - balance.allowance, "Usage is {} over the limit, which a grant covers first."),
        )
        if value > 0
    ]
    if limit.period != "run" and balance.day > get_utc_day(now):
        return Refused(
            _get_refusal_code(limit),
            f"{_format_remaining(balance)} tomorrow{requirement_by_unit[limit.unit]}, "
            "and could run past midnight.",
            "A grant cannot raise tomorrow's limit. Try again after 00:00 UTC, in "
            f"{format_duration(get_reset_time(get_utc_day(now)).timestamp() - now)}.",
        )
    sentences = [
        f"{_format_remaining(balance)}{requirement_by_unit[limit.unit]}.",
        *detail_sentences,
        _format_usage_breakdown(usage_breakdown, limit.unit, is_member=is_member),
        _format_reset_time(balance, now),
    ]
    code = _get_refusal_code(limit)
    next_step = _format_next_step(denial, code, is_member=is_member)
    if not is_member and limit.unit != "requests" and (balance.uncertain or balance.carried):
        next_step += " `codex-api reconcile` frees what was not billed."
    return Refused(code, " ".join(filter(None, sentences)), next_step)


def format_low_balance_warning(balance: Balance, now: float) -> str:
    """Format the warning that `balance` has reached the policy's `warning_percent`."""
    percent = balance.spent * 100 // max(1, balance.allowance)
    return f"{_format_remaining(balance)} ({percent}% used). {_format_reset_time(balance, now)}".rstrip()


def build_overrun_refusal(record: Record) -> Refused:
    """Build the refusal that reports that the usage of `record` exceeded its hold."""
    usage_text, hold_text = f"used {record.charged_tokens:,} tokens", f"{record.held_tokens:,} were"
    if record.charged_tokens <= record.held_tokens:
        usage_text = f"cost {format_usd(record.charged_micro_usd or 0, round_up=True)}"
        hold_text = f"{format_usd(record.held_micro_usd or 0)} was"
    return Refused(
        Code.USAGE_ABOVE_HOLD, f"Requests are paused: {record.id} {usage_text}, but {hold_text} held."
    )


def format_output_cap_warning(sent_cap: int, full_cap: int) -> str:
    """Format the warning that a response reached `sent_cap`. `full_cap` is the cap before any reduction."""
    cause = "set by the request or by max_output_tokens in the policy"
    if sent_cap < full_cap:
        cause = f"lowered from {full_cap:,} to fit the remaining budget"
    return f"A response stopped at its output cap of {sent_cap:,} tokens, {cause}."


def format_duration(seconds: float) -> str:
    """Format `seconds`, rounded up to minutes, as `3 h 5 min`, or as whole days from 48 hours up."""
    hours, minutes = divmod(-int(-seconds // 60), 60)
    return f"{hours // 24} days" if hours >= 48 else f"{hours} h {minutes} min"


def _get_refusal_code(limit: Limit) -> Code:
    if limit.period == "run":
        return Code.RUN_LIMIT
    if limit.holder != GLOBAL_HOLDER:
        return Code.ALLOCATION_EXHAUSTED
    return Code.POOL_EXHAUSTED if limit.scope else Code.SPENDING_LIMIT


def _format_next_step(denial: Deny, code: Code, *, is_member: bool) -> str:
    limit, flag = denial.balance.limit, _GRANT_FLAG_BY_UNIT[denial.balance.limit.unit]
    if code is Code.RUN_LIMIT:
        if is_member:
            return "Start a new session, or resume this one with a higher --max limit."
        run_id = limit.holder.removeprefix("run:")
        return f"Raise the limit with `codex-api grant --run {run_id} {flag}`, or start a new session."
    if is_member:
        return explain(Code.ALLOCATION_EXHAUSTED).next_step
    grant_command = f"`codex-api grant {f'--pool {limit.scope} ' if limit.scope else ''}{flag}`"
    if limit.most is not None and denial.balance.spent + denial.needed > limit.most:
        return (
            "No grant may exceed the free allowance. Wait for the reset, or run `codex-api billing metered`."
        )
    if denial.needed > limit.ceiling:
        return (
            f"The request exceeds the whole limit. Shorten it, or raise today's limit with {grant_command}."
        )
    return f"Wait for the reset, or raise today's limit with {grant_command}."


def _format_remaining(balance: Balance) -> str:
    name, unit = describe_limit(balance.limit), balance.limit.unit
    amounts_text = f"{format_amount(balance.remaining, unit)} of {format_amount(balance.allowance, unit)}"
    return f"{name[0].upper()}{name[1:]} has {amounts_text}{'' if unit == 'micro_usd' else f' {unit}'} left"


def _format_usage_breakdown(usage_breakdown: UsageBreakdown, unit: Unit, *, is_member: bool) -> str:
    """Return a sentence with the largest models and runs and the burn rate, or an empty string."""

    def format_groups(usage_groups: Sequence[UsageGroup]) -> str:
        top_groups = usage_groups[:_MAX_LISTED_GROUPS]
        return ", ".join(
            f"{_describe_usage_group(usage_group)} {format_amount(getattr(usage_group, unit), unit)}"
            for usage_group in top_groups
        )

    parts = [
        f"by {dimension}, {format_groups(usage_groups)}"
        for dimension, usage_groups in (("model", usage_breakdown.models), ("run", usage_breakdown.runs))
        if usage_groups
    ]
    if usage_breakdown.burn_rate.per_hour:
        parts.append(f"recently {format_amount(usage_breakdown.burn_rate.per_hour, unit)} an hour")
    return f"{'Your use' if is_member else 'Used'}: {'; '.join(parts)}." if parts else ""


def _describe_usage_group(usage_group: UsageGroup) -> str:
    """Return the agent and directory name of `usage_group`, or its name if it has no directory."""
    if usage_group.folder is None:
        return usage_group.name
    directory_name = escape_for_display(os.path.basename(usage_group.folder), 40)
    return f"{usage_group.agent or 'a program'} in {directory_name}"


def _format_reset_time(balance: Balance, now: float) -> str:
    """Return a sentence with the reset time of `balance`, or an empty string for a run limit."""
    if balance.limit.period == "run":
        return ""
    reset = get_reset_time(balance.day, balance.limit.period)
    return f"It resets at 00:00 UTC on {reset:%Y-%m-%d}, in {format_duration(reset.timestamp() - now)}."
