"""Dollar amounts as integer millionths (micro-USD): parsing and formatting."""

from decimal import Decimal
from typing import Final

from ..errors import BudgetError, Code

MILLION: Final = 1_000_000
_MAX_USD: Final = 10**9


def parse_micro_usd(usd: object) -> int:
    """Convert a dollar amount to millionths of a dollar, rounded down.

    Args:
        usd: A number, or its text with an optional leading `$`.

    Returns:
        The amount in millionths of a dollar.

    Raises:
        BudgetError: `usd` is not a number from 0 to 1,000,000,000.
    """
    try:
        amount = Decimal(str(usd).strip().removeprefix("$"))
        if 0 <= amount <= _MAX_USD:
            return int(amount * MILLION)
    except ArithmeticError:
        pass
    raise BudgetError(
        Code.BAD_ARGUMENT,
        f"{str(usd)[:40]!r} is not a valid dollar amount.",
        f"Use a number from 0 to {_MAX_USD:,}, such as 2.50.",
    )


def format_usd(amount_micro_usd: int, *, round_up: bool = False) -> str:
    """Format an amount as dollars, such as `$1,234.50` or `$0.0012`.

    Args:
        amount_micro_usd: The amount in millionths of a dollar.
        round_up: Whether to round a positive amount up. The default is to truncate.

    Returns:
        The amount with two decimals, or with as many as show two significant digits of a small amount.
    """
    if amount_micro_usd < 0:
        return f"-{format_usd(-amount_micro_usd)}"
    rounding_step = 10 ** min(4, max(0, len(str(amount_micro_usd)) - 2))
    whole_dollars, fraction = divmod(
        -(-amount_micro_usd // rounding_step) * rounding_step
        if round_up
        else amount_micro_usd // rounding_step * rounding_step,
        MILLION,
    )
    return f"${whole_dollars:,}.{f'{fraction:06d}'.rstrip('0'):0<2}"
