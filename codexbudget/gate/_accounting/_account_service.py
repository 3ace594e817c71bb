"""The interface that a local ledger's `Accounts` and a team member's remote accounts share."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Protocol

from ...budget import Record, Run
from ._accounts import LAST_RUN, ReconciliationOutcome
from ._baselines import OptionalUsd
from ._reports import Report, RunReport
from ._usage_report import UsageReport


class AccountService(Protocol):
    """Reports on a budget, and the owner's operations on it. `Accounts` describes each method in full.

    For a team member, the reports come from the coordinator, and the owner's operations raise `Refused` with
    `Code.OWNER_ONLY`.
    """

    def get_usage(
        self, day: date | None = None, *, run: str | None = None, pace: bool = False
    ) -> UsageReport:
        """Report the balance of every limit."""

    def get_report(self, recent: int) -> Report:
        """Report today's balances, usage by model and run, and unresolved requests."""

    def runs(self, count: int = 20, *, folder: str | None = None) -> list[RunReport]:
        """List the most recent runs."""

    def run(self, run_id: str = LAST_RUN, *, folder: str | None = None) -> RunReport:
        """Get the report of one run."""

    def continue_run(self, run_id: str = LAST_RUN, *, folder: str | None = None) -> Run:
        """Unpause a run, and return it as it was before the call."""

    def check_not_paused(self) -> None:
        """Raise `Refused` if all requests are paused."""

    def set_baselines(
        self,
        tokens_by_pool: Mapping[str, int],
        *,
        usd_today: OptionalUsd = None,
        usd_month: OptionalUsd = None,
    ) -> None:
        """Record usage that occurred outside the ledger. Only the owner may call it."""

    def grant(
        self,
        *,
        tokens: int | None = None,
        usd: OptionalUsd = None,
        requests: int | None = None,
        pool: str | None = None,
        run: str | None = None,
        folder: str | None = None,
        reason: str = "",
    ) -> UsageReport:
        """Raise today's limits, or the limits of one run. Only the owner may call it."""

    def reconcile(
        self,
        request_ids: Sequence[str] | None,
        verdict: ReconciliationOutcome,
        reason: str,
        *,
        usd: OptionalUsd = None,
    ) -> list[Record]:
        """Resolve uncertain holds. Only the owner may call it."""

    def acknowledge_overruns(self) -> list[Record]:
        """Accept all usage that exceeded its hold. Only the owner may call it."""
