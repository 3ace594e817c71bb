"""Ledger reports and owner operations: grants, baselines, reconciliation and runs. No provider calls."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Final, Literal

import attrs

from ccxray_core.clock import Clock
from ccxray_core.text import escape_for_display

from ...budget import GLOBAL_HOLDER, Unit, format_holder, get_utc_day, parse_micro_usd, resolve_report_day
from ...errors import BudgetError, Code
from ...ledger import Ledger, LedgerTransaction
from ...policy import Policy
from .._balances import (
    BURN_RATE_SAMPLE_SIZE,
    check_no_overruns,
    collect_limits,
    read_balances,
)
from .._provider_clock import estimate_provider_time
from ._usage_report import UsageReport, build_usage_report
lazy from ...budget import Record, RequestState, Run
lazy from .._member_limits import MemberLimitsProvider
lazy from ._baselines import OptionalUsd, record_baselines, require_count, resolve_pool_name
lazy from ._reports import Report, RunReport, build_report, build_run_report

ReconciliationOutcome = Literal["used", "unused"] | int
"""What an uncertain hold was billed: all of it, nothing, or a number of tokens."""

LAST_RUN: Final = "last"
_MAX_PAUSED_RUN_CANDIDATES: Final = 20
_MAX_REASON_LENGTH: Final = 1000


class Accounts:
    """Reports on a ledger, and the owner's operations on it. Get one from `Installation.accounts`.

    Every method raises `Refused` if the ledger is unavailable.

    Args:
        ledger: The ledger to read and write.
        policy: The policy that defines the limits.
        clock: The local clock.
        member_limits_provider: If set, reports cover only that team member's usage.
    """

    def __init__(
        self,
        ledger: Ledger,
        policy: Policy,
        clock: Clock,
        member_limits_provider: MemberLimitsProvider | None = None,
    ) -> None:
        self._ledger, self._policy, self._clock = ledger, policy, clock
        self._member_limits_provider = member_limits_provider

    def get_usage(
        self, day: date | None = None, *, run: str | None = None, pace: bool = False
    ) -> UsageReport:
        """Report the balance of every limit.

        Args:
            day: The UTC day. The default is today.
            run: The id of a run or of one of its launches. The run's limits are included once it has made a
                request. An unknown id is not an error, and adds no limits.
            pace: Whether to include burn rates.

        Returns:
            The balances.

        Raises:
            BudgetError: `day` is out of range.
        """
        with self._ledger.open_transaction() as transaction:
            launch_run = transaction.runs.find_by_launch(run) if run else None
            is_visible = launch_run is not None and self._get_member_name(transaction) in (
                None,
                launch_run.member,
            )
            return self._build_usage_report(
                transaction, day, launch_run if is_visible else None, include_burn_rate=pace
            )

    def get_report(self, recent: int) -> Report:
        """Report today's balances, usage by model and run, and unresolved requests.

        Args:
            recent: The number of recent requests to include.

        Returns:
            The report, with burn rates.
        """
        with self._ledger.open_transaction() as transaction:
            return build_report(
                transaction,
                self._build_usage_report(transaction, None, None, include_burn_rate=True),
                recent,
                self._get_member_name(transaction),
            )

    def runs(self, count: int = 20, *, folder: str | None = None) -> list[RunReport]:
        """List the most recent runs.

        Args:
            count: The maximum number of runs.
            folder: A project directory. If set, only runs in that directory are listed.

        Returns:
            A report for each run, newest first.
        """
        with self._ledger.open_transaction() as transaction:
            return self._build_run_reports(
                transaction,
                transaction.runs.list_latest(
                    count, project_directory=folder, member=self._get_member_name(transaction)
                ),
            )

    def run(self, run_id: str = LAST_RUN, *, folder: str | None = None) -> RunReport:
        """Get the report of one run.

        Args:
            run_id: The id of the run, or `last` for the latest run in `folder` or, if it has none, the latest
                of all.
            folder: The project directory in which `last` is looked up first.

        Returns:
            The run's report.

        Raises:
            BudgetError: There is no such run.
        """
        with self._ledger.open_transaction() as transaction:
            return self._build_run_reports(transaction, [self._find_run(transaction, run_id, folder)])[0]

    def continue_run(self, run_id: str = LAST_RUN, *, folder: str | None = None) -> Run:
        """Unpause a run, which makes it the latest run. No agent is started.

        A run that is not paused is left unchanged.

        Args:
            run_id: The id of the run, or `last` as in `run`. If the latest run is not paused, `last` selects
                a recent paused run that has no project directory, such as that of `codex-api serve`.
            folder: The project directory in which `last` is looked up first.

        Returns:
            The run as it was before the call, including its pause code and message.

        Raises:
            BudgetError: There is no such run.
        """
        with self._ledger.open_transaction() as transaction:
            run = self._find_run(transaction, run_id, folder)
            if run.pause_code is None and run_id == LAST_RUN:
                recent_runs = transaction.runs.list_latest(
                    _MAX_PAUSED_RUN_CANDIDATES, member=self._get_member_name(transaction)
                )
                run = next(
                    (candidate for candidate in recent_runs if candidate.pause_code and not candidate.folder),
                    run,
                )
            if run.pause_code is not None:
                transaction.runs.save(attrs.evolve(run, pause_code=None, pause_message=None))
                transaction.append_event("continued", self._get_provider_timestamp(transaction), run.id, 0)
        return run

    def check_not_paused(self) -> None:
        """Raise `Refused` if an unacknowledged overrun pauses all requests."""
        with self._ledger.open_transaction() as transaction:
            check_no_overruns(transaction)

    def set_baselines(
        self,
        tokens_by_pool: Mapping[str, int],
        *,
        usd_today: OptionalUsd = None,
        usd_month: OptionalUsd = None,
    ) -> None:
        """Record usage that occurred outside this ledger. Each value replaces the previous one.

        Args:
            tokens_by_pool: Today's external token usage, by pool name. An omitted pool keeps its value.
            usd_today: Today's external spending in dollars. None keeps the current value.
            usd_month: This month's external spending in dollars, including today's. None adjusts the current
                value by the change in `usd_today`. A value below today's is raised to it.

        Raises:
            BudgetError: A pool is unknown or an amount is invalid.
        """
        with self._ledger.open_transaction() as transaction:
            record_baselines(transaction, self._policy, tokens_by_pool, self._clock, usd_today, usd_month)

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
        """Raise today's limits, or the limits of one run. Either all amounts are granted or none is.

        Repeated grants add up. The unspent part of a grant to today's limits expires at 00:00 UTC.

        Args:
            tokens: The tokens to add to `pool` or `run`.
            usd: The dollars to add to the daily and monthly budgets, or to `run`.
            requests: The requests to add to `run`.
            pool: The pool that receives `tokens`. The default is the default model's pool. It cannot be
                combined with `run`.
            run: The id of the run whose limits are raised, or `last`. None raises today's limits.
            folder: The project directory in which `last` is looked up first.
            reason: Text to store with the grant.

        Returns:
            The balances after the grant.

        Raises:
            BudgetError: No amount is passed or one is not positive; `pool` is passed with `run` or without
                `tokens`, or `requests` without `run`; the pool, run or limit does not exist; or the
                grant would exceed a free-only pool's `daily_tokens`.
        """
        amounts = _parse_grant_amounts(tokens, usd, requests)
        _check_grant_target(amounts, pool, run)
        with self._ledger.open_transaction() as transaction:
            target_run = self._find_run(transaction, run, folder) if run else None
            for unit, amount in amounts.items():
                self._apply_grant(
                    transaction,
                    target_run,
                    pool,
                    unit,
                    amount,
                    escape_for_display(reason, _MAX_REASON_LENGTH),
                )
            return self._build_usage_report(transaction, None, target_run)

    def reconcile(
        self,
        request_ids: Sequence[str] | None,
        verdict: ReconciliationOutcome,
        reason: str,
        *,
        usd: OptionalUsd = None,
    ) -> list[Record]:
        """Resolve uncertain holds with the usage that the owner has determined.

        Repeating a call changes nothing, and a different `verdict` corrects an earlier one.

        Args:
            request_ids: The requests to resolve, or None for all uncertain requests.
            verdict: The outcome of each request: `used` charges the whole hold, `unused` charges nothing, and
                an integer charges that many tokens.
            reason: Text to store with each record.
            usd: The cost of each request in dollars. The default is the maximum cost of its tokens.

        Returns:
            The records that changed.

        Raises:
            BudgetError: `verdict` or `usd` is invalid, or a request is unknown or is neither uncertain nor
                reconciled.
        """
        verdict = _parse_reconciliation_outcome(verdict)
        changes = {
            "micro_usd": None if usd is None else parse_micro_usd(usd),
            "note": escape_for_display(reason, _MAX_REASON_LENGTH),
        }
        with self._ledger.open_transaction() as transaction:
            records = (
                transaction.list_open_records("uncertain")
                if request_ids is None
                else [_find_reconcilable_record(transaction, request_id) for request_id in request_ids]
            )
            updated_records = []
            for record in records:
                tokens = (
                    {"used": record.held_tokens, "unused": 0}[verdict]
                    if isinstance(verdict, str)
                    else verdict
                )
                updated_records.append(
                    transaction.advance_request(
                        record.id, RequestState.RECONCILED, reconciled_tokens=tokens, **changes
                    )
                )
        return [record for record in updated_records if record]

    def acknowledge_overruns(self) -> list[Record]:
        """Accept all usage that exceeded its hold, so that requests are no longer paused.

        Returns:
            The records of the overruns that were acknowledged.
        """
        with self._ledger.open_transaction() as transaction:
            records = transaction.list_open_records("overrun")
            for record in records:
                transaction.acknowledge_overrun(record, self._get_provider_timestamp(transaction))
        return records

    def _get_provider_timestamp(self, transaction: LedgerTransaction) -> float:
        return estimate_provider_time(transaction, self._clock).timestamp

    def _get_member_name(self, transaction: LedgerTransaction) -> str | None:
        """Return the team member to whom reports are restricted, or None for the owner."""
        member_limits = self._member_limits_provider and self._member_limits_provider(
            transaction, self._policy
        )
        return member_limits.member if member_limits else None

    def _build_usage_report(
        self,
        transaction: LedgerTransaction,
        day: date | None,
        run: Run | None,
        *,
        include_burn_rate: bool = False,
    ) -> UsageReport:
        now = self._get_provider_timestamp(transaction)
        member_limits = self._member_limits_provider and self._member_limits_provider(
            transaction, self._policy
        )
        limits = collect_limits(self._policy, member_limits, run)
        balances = read_balances(transaction, limits, [resolve_report_day(day, now)])
        burn_rate_sample = None
        if include_burn_rate:
            member = member_limits.member if member_limits else None
            burn_rate_sample = transaction.list_recent_records(BURN_RATE_SAMPLE_SIZE, member=member), now
        return build_usage_report(
            balances, self._policy, is_member=member_limits is not None, burn_rate_sample=burn_rate_sample
        )

    def _build_run_reports(self, transaction: LedgerTransaction, runs: Sequence[Run]) -> list[RunReport]:
        uncertain_records = transaction.list_open_records("uncertain")
        return [
            build_run_report(
                transaction, run, self._build_usage_report(transaction, None, run), uncertain_records
            )
            for run in runs
        ]

    def _find_run(self, transaction: LedgerTransaction, run_id: str, project_directory: str | None) -> Run:
        """Return the run `run_id` or `last`. Raise `BudgetError` if it is unknown or another member's."""
        member, run_id = self._get_member_name(transaction), escape_for_display(run_id).strip().lower()
        if run_id == LAST_RUN:
            matching_runs = transaction.runs.list_latest(
                1, project_directory=project_directory, member=member
            ) or transaction.runs.list_latest(1, member=member)
        else:
            matching_runs = [
                run for run in [transaction.runs.get(run_id)] if run and member in (None, run.member)
            ]
        if not matching_runs:
            message = "No run has made a request yet." if run_id == LAST_RUN else f"There is no run {run_id}."
            raise BudgetError(Code.BAD_ARGUMENT, message, "`codex-api session list` shows the runs.")
        return matching_runs[0]

    def _apply_grant(
        self,
        transaction: LedgerTransaction,
        run: Run | None,
        pool: str | None,
        unit: Unit,
        amount: int,
        reason: str,
    ) -> None:
        """Record a grant in `unit`. Raise `BudgetError` if there is no such limit or it cannot be raised."""
        policy, now = self._policy, self._get_provider_timestamp(transaction)
        holder_id = format_holder("run", run.id) if run else GLOBAL_HOLDER
        scope = None
        if unit == "tokens" and run is None:
            scope = resolve_pool_name(policy, pool) if pool else policy.get_model(policy.defaults.model).pool
        target_balances = [
            balance
            for balance in read_balances(transaction, collect_limits(policy, None, run), [get_utc_day(now)])
            if (balance.limit.holder, balance.limit.unit, balance.limit.scope) == (holder_id, unit, scope)
        ]
        if not target_balances:
            subject = f"Run {run.id}" if run else "Today"
            message = f"{subject} has no limit in {unit.replace('micro_usd', 'dollars')}"
            next_step = "`codex-api session list` shows each run's limits; pass --run to raise one of them."
            raise BudgetError(Code.BAD_ARGUMENT, f"{message}, so a grant has nothing to raise.", next_step)
        allowance, max_allowance = target_balances[0].allowance, target_balances[0].limit.most
        if max_allowance is not None and allowance + amount > max_allowance:
            raise BudgetError(
                Code.FREE_ALLOWANCE_EXCEEDED,
                f"Billing is free-only, and pool {scope}'s free allowance of {max_allowance:,} tokens "
                f"leaves {max_allowance - allowance:,} to grant.",
            )
        transaction.add_grant(now, holder_id, scope, unit, amount, reason)


def _parse_grant_amounts(tokens: int | None, usd: OptionalUsd, requests: int | None) -> dict[Unit, int]:
    """Return the amounts that are set, by unit. There must be at least one, and each must be positive."""
    amounts: dict[Unit, int] = {}
    if tokens is not None:
        require_count(tokens, "`tokens`", minimum=1)
        amounts["tokens"] = tokens
    if usd is not None:
        amounts["micro_usd"] = parse_micro_usd(usd)
        if amounts["micro_usd"] == 0:
            message = f"`usd` must be at least 0.000001, got {escape_for_display(usd, 40)}."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Pass a larger amount, or omit `usd`.")
    if requests is not None:
        require_count(requests, "`requests`", minimum=1)
        amounts["requests"] = requests
    if not amounts:
        raise BudgetError(
            Code.BAD_ARGUMENT, "The grant has no amount.", "Pass `tokens`, `usd` or `requests`."
        )
    return amounts


def _check_grant_target(amounts: Mapping[Unit, int], pool: str | None, run: str | None) -> None:
    """Raise `BudgetError` unless `pool` and `run` are consistent with each other and with `amounts`."""
    if pool and run:
        raise BudgetError(Code.BAD_ARGUMENT, "`pool` and `run` cannot be combined.", "Pass only one of them.")
    if pool and "tokens" not in amounts:
        message = f"`pool='{escape_for_display(pool)}'` requires `tokens`, because a pool limits only tokens."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Pass `tokens`, or omit `pool`.")
    if "requests" in amounts and not run:
        message = f"`requests={amounts['requests']}` requires `run`, because only a run limits requests."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Pass `run`, or omit `requests`.")


def _parse_reconciliation_outcome(verdict: ReconciliationOutcome) -> ReconciliationOutcome:
    """Return `verdict`, in lower case if it is text. Raise `BudgetError` if it is invalid."""
    if not isinstance(verdict, str):
        require_count(verdict, "The token count in `verdict`")
        return verdict
    match verdict.lower():
        case "used":
            return "used"
        case "unused":
            return "unused"
    message = f"`verdict={escape_for_display(repr(verdict), 40)}` is not a known outcome."
    raise BudgetError(Code.BAD_ARGUMENT, message, 'Pass "used", "unused" or an integer token count.')


def _find_reconcilable_record(transaction: LedgerTransaction, request_id: str) -> Record:
    """Return the record of `request_id`, or raise `BudgetError` unless it is uncertain or reconciled."""
    record = transaction.get_record(escape_for_display(request_id))
    if record is None or record.phase not in (RequestState.UNCERTAIN, RequestState.RECONCILED):
        description = f"is {record.phase}, not uncertain" if record else "is not in the ledger"
        next_step = "`codex-api reconcile` lists the uncertain requests."
        raise BudgetError(
            Code.BAD_ARGUMENT, f"Request {escape_for_display(request_id)} {description}.", next_step
        )
    return record
