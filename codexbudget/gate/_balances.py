"""Selection of the limits that apply to a payer, and reading of their balances."""

from collections.abc import Sequence
from datetime import date
from typing import Final

from ..budget import GLOBAL_HOLDER, Balance, Limit, balances, policy_limits
from ..ledger import LedgerTransaction
from ..policy import Policy
lazy from ..budget import Run
lazy from ._member_limits import MemberLimits
lazy from ._refusal_messages import build_overrun_refusal

BURN_RATE_SAMPLE_SIZE: Final = 100
"""The number of most recent requests from which a burn rate is computed."""


def collect_limits(policy: Policy, member_limits: MemberLimits | None, run: Run | None) -> list[Limit]:
    """Return the limits of `policy`, followed by those of `member_limits` and `run` if set."""
    return [
        *policy_limits(policy),
        *(member_limits.limits if member_limits else ()),
        *(run.build_limits(policy.controls) if run else ()),
    ]


def read_balances(
    transaction: LedgerTransaction, limits: Sequence[Limit], days: Sequence[date]
) -> list[Balance]:
    """Read balances from the ledger.

    Args:
        transaction: The transaction to read in.
        limits: The limits, with all pools of each holder.
        days: The UTC days, in ascending order.

    Returns:
        The balance of each limit on the first day, then of each limit on the next day, and so on.
    """
    charges = transaction.read_charges(days, sorted({GLOBAL_HOLDER, *(limit.holder for limit in limits)}))
    return [balance for day in days for balance in balances(limits, charges, day)]


def check_no_overruns(transaction: LedgerTransaction) -> None:
    """Raise `Refused` if any overrun is unacknowledged, which pauses all requests."""
    for record in transaction.list_open_records("overrun"):
        raise build_overrun_refusal(record)
