"""Parsers for each provider's reports of an account's usage windows."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from ..quota import Quota
from ..timestamps import parse_timestamp
from ..wire import Capture, as_count, as_number, as_object, as_text

_ANTHROPIC_HEADER_PATTERN: Final = re.compile(
    r"(anthropic-ratelimit-unified-(\d{1,3})([hd])(?:[_-](\w+))?)-utilization"
)
_CODEX_HEADER_PATTERN: Final = re.compile(r"(x-(codex[\w-]*)-(?:primary|secondary))-used-percent")
_MINUTES_PER_UNIT: Final = {"h": 60, "d": 1440}


def parse_anthropic_quotas(capture: Capture) -> Iterator[Quota]:
    """Yield a quota for each `anthropic-ratelimit-unified-*-utilization` response header."""
    headers = capture.response_headers
    for name, value in headers.items():
        if (match := _ANTHROPIC_HEADER_PATTERN.fullmatch(name)) and (
            used_fraction := as_number(value)
        ) is not None:
            yield Quota(
                agent="claude",
                window_minutes=int(match[2]) * _MINUTES_PER_UNIT[match[3]],
                limit=match[4] or "",
                used_percent=round(100 * used_fraction, 6),
                resets_at=as_number(headers.get(f"{match[1]}-reset")),
                observed_at=capture.started_at,
            )


def parse_codex_header_quotas(headers: Mapping[str, Any], observed_at: float) -> Iterator[Quota]:
    """Yield a quota for each window in the `x-codex-*` entries of `headers`."""
    for name in headers:
        if match := _CODEX_HEADER_PATTERN.fullmatch(name):
            keys = ("used_percent", "window_minutes", "reset_at", "reset_after_seconds")
            window = {key: headers.get(f"{match[1]}-{key.replace('_', '-')}") for key in keys}
            limit_name = as_text(headers.get(f"x-{match[2]}-limit-name")) or match[2].replace("-", "_")
            yield from _parse_codex_window(
                window, limit_name, as_text(headers.get("x-codex-plan-type")), observed_at
            )


def parse_codex_event_quotas(event: Mapping[str, Any], observed_at: float) -> Iterator[Quota]:
    """Yield a quota for each window of each limit in a `codex.rate_limits` event."""
    metered_limit_name = (
        as_text(event.get("metered_limit_name")) or as_text(event.get("limit_name")) or "codex"
    )
    windows_by_limit = {
        metered_limit_name: event.get("rate_limits"),
        **as_object(event.get("additional_rate_limits")),
    }
    for limit_name, windows in windows_by_limit.items():
        for key in ("primary", "secondary"):
            yield from _parse_codex_window(
                as_object(as_object(windows).get(key)),
                limit_name,
                as_text(event.get("plan_type")),
                observed_at,
            )


def _parse_codex_window(
    window: Mapping[str, Any], limit_name: str, plan: str | None, observed_at: float
) -> Iterator[Quota]:
    """Yield the quota that `window` describes, or nothing if the window is unused."""
    used_percent, window_minutes = (
        as_number(window.get("used_percent")),
        as_number(window.get("window_minutes")),
    )
    resets_at, reset_after_seconds = (
        as_number(window.get("reset_at")),
        as_number(window.get("reset_after_seconds")),
    )
    # A plan with only one window reports zeros for the other.
    if used_percent is not None and (used_percent or window_minutes or resets_at):
        yield Quota(
            agent="codex",
            window_minutes=as_count(int(window_minutes)) if window_minutes else None,
            limit="" if limit_name == "codex" else limit_name,
            used_percent=used_percent,
            resets_at=resets_at or (observed_at + reset_after_seconds if reset_after_seconds else None),
            observed_at=observed_at,
            plan=plan,
        )


def parse_grok_quotas(billing: Mapping[str, Any], observed_at: float) -> Iterator[Quota]:
    """Yield the quota in Grok's `billing` response, if it reports usage."""
    config = as_object(billing.get("config"))
    period = as_object(config.get("currentPeriod"))
    used_percent, used_amount, monthly_limit = (
        _parse_amount(config.get(key)) for key in ("creditUsagePercent", "used", "monthlyLimit")
    )
    if used_percent is None and used_amount is not None and monthly_limit:
        used_percent = 100 * used_amount / monthly_limit
    period_start = parse_timestamp(as_text(period.get("start", config.get("billingPeriodStart"))))
    period_end = parse_timestamp(as_text(period.get("end", config.get("billingPeriodEnd"))))
    window_minutes = (
        7 * 1440
        if "WEEKLY" in str(period.get("type"))
        else round((period_end - period_start) / 60)
        if period_start and period_end
        else None
    )
    if used_percent is not None:
        yield Quota(
            agent="grok",
            window_minutes=window_minutes,
            used_percent=used_percent,
            resets_at=period_end,
            observed_at=observed_at,
        )


def _parse_amount(value: object) -> float | None:
    """Parse a number that may be wrapped as `{"val": number}`."""
    return as_number(value.get("val") if isinstance(value, dict) else value)
