"""Options and option parsers that several commands share."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import click

from codexbudget import BudgetError, RunLimits
from codexbudget.budget import parse_micro_usd


def parse_token_count(text: str | int) -> int:
    """Parse a non-negative integer whose digits may be grouped with commas or underscores."""
    if not re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}", stripped_text := str(text).strip()):
        raise click.BadParameter(f"{stripped_text!r} is not a whole number of tokens, such as 100000.")
    return int(re.sub("[,_]", "", stripped_text))


def parse_pool_tokens(
    _context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, int]:
    """Parse `POOL=TOKENS` `pairs` into token counts by pool. This is a click callback."""
    return _parse_pool_values(pairs, parse_token_count)


def parse_pool_limits(
    _context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, int | str]:
    """Parse `POOL=TOKENS` or `POOL=none` `pairs` into limits by pool. This is a click callback."""
    return _parse_pool_values(pairs, lambda text: text if text.lower() == "none" else parse_token_count(text))


def _parse_pool_values[Value](pairs: Iterable[str], parse_value: Callable[[str], Value]) -> dict[str, Value]:
    values_by_pool = {}
    for pair in pairs:
        pool, separator, value_text = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"{pair!r} is not of the form POOL=TOKENS, such as Daily=12000.")
        values_by_pool[pool] = parse_value(value_text)
    return values_by_pool


def validate_usd(text: str) -> str:
    """Return `text` if it is a valid dollar amount, so that an invalid one fails before any write."""
    try:
        parse_micro_usd(text)
    except BudgetError as error:
        raise click.BadParameter(f"{error.message} {error.next_step}") from error
    return text


def create_usd_option(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Create a click option that takes a dollar amount."""
    return click.option(name, type=validate_usd, metavar="AMOUNT", help=help)


usd_today_option = create_usd_option("--usd-today", "Dollars already spent today (UTC), elsewhere.")
usd_month_option = create_usd_option(
    "--usd-month", "Dollars already spent this month, today included, elsewhere."
)
record_option = click.option(
    "--record", is_flag=True, help="Store requests and responses in ccxray's history too."
)


def add_run_limit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--max-tokens`, `--max-usd` and `--max-requests` to `command`, which receives them as `limits`."""

    @click.option("--max-tokens", type=parse_token_count, metavar="N", help="Limit this run to N tokens.")
    @click.option("--max-usd", metavar="AMOUNT", help="Limit this run to AMOUNT dollars.")
    @click.option("--max-requests", type=int, metavar="N", help="Limit this run to N requests.")
    @functools.wraps(command)
    def wrapper(
        max_tokens: int | None, max_usd: str | None, max_requests: int | None, **other_options: Any
    ) -> Any:
        limits = RunLimits(tokens=max_tokens, usd=max_usd, requests=max_requests)
        return command(limits=limits, **other_options)

    return wrapper
