"""Reservation, settlement and release of holds, for both the gateway and `Budget.hold`.

The limit check and the hold are one transaction, and a hold is durable before its request may be sent.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from typing import Any, Final, Protocol

import attrs

from ccxray_core.clock import Clock
from ccxray_core.text import escape_for_display
from ccxray_core.turn import Usage

from ..budget import (
    Admit,
    Ask,
    Balance,
    Decision,
    Deny,
    Limit,
    MaxRates,
    ModelPricing,
    PriceCatalog,
    Record,
    RequestState,
    Run,
    Wait,
    decide,
    get_utc_day,
    list_billable_days,
)
from ..errors import BudgetError, Code, Refused
from ..ledger import Ledger, LedgerTransaction
from ..policy import Policy
from . import _refusal_messages
from ._balances import (
    check_no_overruns,
    collect_limits,
    read_balances,
)
from ._member_limits import MemberLimitsProvider, StalePolicyError
from ._provider_clock import ProviderTime, estimate_provider_time, save_clock_skew
from ._run_tracker import RunTracker
from ._usage_breakdown import build_usage_breakdown

_log: Final = logging.getLogger("codexbudget")


class PolicyProvider(Protocol):
    """A callable that returns the active policy."""

    def __call__(self, model: str | None = None) -> Policy:
        """Return the active policy, or raise `Refused` if no request, or none to `model`, may be sent."""


@attrs.define
class _AdmissionHints:
    """Results of one manager's latest admission, which its reservations share to avoid ledger queries.

    Attributes:
        prefetch_holders: The accounts (`Limit.holder`) of that request, which the next admission is likely to
            query too.
        is_near_limit: Whether a limit reaches `warning_percent` if all holds in flight are spent.
    """

    prefetch_holders: Sequence[str] = ()
    is_near_limit: bool = False


class ReservationManager:
    """Creates reservations against a ledger, on behalf of one payer.

    Args:
        ledger: The ledger that stores the holds.
        policy_provider: Returns the active policy.
        clock: The local clock.
        price_catalog: The source of rates for models that the policy does not price.
        on_warning: Receives warning messages. The default logs them to the `codexbudget` logger.
        run: The run that the holds belong to, or None.
        member_limits_provider: In a team, returns the paying member's limits, or None for the owner.

    Attributes:
        ledger: The ledger that stores the holds.
        get_policy: The `policy_provider` argument.
        clock: The local clock.
        price_catalog: The price catalog.
        member_limits_provider: The provider of member limits, or None outside a team.
        run_tracker: Binds the requests to a run, or is None if they belong to no run.
    """

    def __init__(
        self,
        ledger: Ledger,
        policy_provider: PolicyProvider,
        clock: Clock,
        price_catalog: PriceCatalog,
        *,
        on_warning: Callable[[str], None] | None = None,
        run: Run | None = None,
        member_limits_provider: MemberLimitsProvider | None = None,
    ) -> None:
        self.ledger, self.get_policy, self.clock = ledger, policy_provider, clock
        self.price_catalog, self.member_limits_provider = price_catalog, member_limits_provider
        self.run_tracker = RunTracker(run) if run else None
        self._on_warning = on_warning or _log.warning
        self._hints = _AdmissionHints()

    def create_reservation(
        self,
        model: str,
        ask: Ask,
        provider_time: ProviderTime | None = None,
        *,
        session_id: str | None = None,
    ) -> Reservation:
        """Create a reservation. Nothing is held until its `try_reserve` returns True.

        Args:
            model: The name of the model.
            ask: The token counts to reserve.
            provider_time: A recent reading of the provider's clock. None uses the corrected local clock.
            session_id: The agent's session id, which selects the run to resume.

        Returns:
            The new reservation.
        """
        return Reservation(self, self._hints, model, ask, provider_time, session_id)

    def check_ready(self, model: str | None = None) -> None:
        """Check every precondition of a reservation except the remaining balance.

        Args:
            model: The name of the model. The default is the policy's default model.

        Raises:
            Refused: The policy or the ledger is unusable, requests are paused, or a dollar limit applies
                and the model has no valid price.
        """
        try:
            self._check_ready_once(model)
        except StalePolicyError:
            self._check_ready_once(model)

    def _check_ready_once(self, model: str | None) -> None:
        policy = self.get_policy(model)
        with self.ledger.open_transaction() as transaction:
            check_no_overruns(transaction)
            if self.run_tracker is not None:
                self.run_tracker.check_not_paused(transaction)
            now = estimate_provider_time(transaction, self.clock).timestamp
            member_limits = self.member_limits_provider and self.member_limits_provider(transaction, policy)
        limits = collect_limits(
            policy, member_limits, self.run_tracker.requested_run if self.run_tracker else None
        )
        if _has_usd_limit(limits):
            pricing = ModelPricing(policy, model or policy.defaults.model, self.price_catalog)
            _require_valid_prices(pricing, pricing.get_max_rates(1, now, now), get_utc_day(now))

    def pause_run(self, code: Code, message: str) -> None:
        """Refuse the run's requests with `code` and `message` until `Accounts.continue_run` is called.

        It has no effect if this manager has no run.
        """
        if self.run_tracker is not None:
            with self.ledger.open_transaction() as transaction:
                self.run_tracker.pause_run(
                    transaction, code, message, estimate_provider_time(transaction, self.clock).timestamp
                )

    def emit_warning(self, message: str) -> None:
        """Pass `message` to the warning callback. An exception from the callback is only logged."""
        try:
            self._on_warning(message)
        except Exception:
            _log.exception("The warning callback failed for the message: %s", message)


@attrs.frozen
class _AdmissionResult:
    """The result of one admission transaction.

    Attributes:
        decision: Whether the request is admitted, waits or is denied.
        record: The request's record, which is in the ledger unless `decision` is `Wait`.
        limits: All limits of the payer.
        balances: The balances of the applicable limits on the first day, before the hold.
        refusal: The error to raise after the commit if `decision` is `Deny`, otherwise None.
    """

    decision: Decision
    record: Record
    limits: list[Limit]
    balances: list[Balance]
    refusal: Refused | None


class Reservation:
    """One request's hold, from admission until settlement or release.

    It is thread-safe, and every step may be repeated. Use `ReservationManager.create_reservation` to create
    one.

    Attributes:
        ask: The requested token counts.
        record: The record of the hold. It is valid once `try_reserve` has returned True.
        balance: The balance of the model's pool just before the hold was recorded. In a team, it is that of
            the organisation, the project or the member, whichever has the least remaining.
    """

    POLL_INTERVAL_SECONDS: Final = 0.02

    record: Record
    balance: Balance

    def __init__(
        self,
        reservations: ReservationManager,
        hints: _AdmissionHints,
        model: str,
        ask: Ask,
        provider_time: ProviderTime | None,
        session_id: str | None,
    ) -> None:
        self.ask = ask
        self._reservations, self._hints, self._clock = reservations, hints, reservations.clock
        self._model, self._provider_time = model, provider_time
        self._session_id = escape_for_display(session_id, 200) if session_id else None
        self._request_id = _generate_request_id()
        self._created_uptime = self._clock.uptime()
        self._lock = threading.Lock()
        self._is_reserved = self._is_cancelled = False

    def try_reserve(self, *, may_wait: bool = True) -> bool:
        """Try to reserve the request's budget.

        Args:
            may_wait: Whether to wait for holds in flight, up to the policy's `max_wait_seconds`, before the
                output cap is lowered or the request is refused.

        Returns:
            True if the hold is recorded. False if the caller should retry after `POLL_INTERVAL_SECONDS`, or
                if the reservation was cancelled.

        Raises:
            Refused: The request exceeds a limit, which is recorded in the ledger, or may not be sent for
                another reason.
        """
        with self._lock:
            if self._is_reserved or self._is_cancelled:
                return self._is_reserved
            reservations = self._reservations
            try:
                result = self._run_admission(may_wait)
            except StalePolicyError:
                result = self._run_admission(may_wait)
            if reservations.run_tracker is not None:
                reservations.run_tracker.confirm_run(result.record.run_id, self._session_id)
            if result.refusal is not None:
                raise result.refusal
            self._store_admission_result(result)
            return self._is_reserved

    @property
    def remaining_seconds(self) -> float:
        """The seconds until the deadline, counting system sleep. At 0 or less, nothing may be sent."""
        return self.record.deadline_at - self._get_provider_timestamp()

    def settle(
        self,
        usage: Usage,
        *,
        response_id: str | None = None,
        note: str | None = None,
        tier: str | None = None,
        regional: bool = False,
    ) -> None:
        """Replace the hold with the actual usage and cost.

        Usage above the hold is an overrun, which pauses all requests until it is acknowledged. A call
        overrides any earlier outcome except a settlement with equal or higher usage.

        Args:
            usage: The usage that the provider reported.
            response_id: The provider's response id.
            note: Text to store in the record.
            tier: The service tier that the provider reported, or None if unknown.
            regional: Whether inference was restricted to one country, which costs more.
        """
        cost = self._pricing.compute_cost(usage, self.record.started_at, tier, regional=regional)
        self._end_hold(RequestState.SETTLED, usage=usage, micro_usd=cost, response_id=response_id, note=note)

    def release(self, note: str) -> None:
        """Release the hold of a request that was never sent or was rejected unbilled. `note` says why.

        It has no effect once the request is settled or reconciled.
        """
        self._end_hold(RequestState.RELEASED, note=note)

    def mark_uncertain(self, note: str, *, response_id: str | None = None) -> None:
        """Keep the whole hold charged because the usage is unknown. `note` says why.

        It has no effect if the hold has already ended.
        """
        self._end_hold(RequestState.UNCERTAIN, response_id=response_id, note=note)

    def cancel(self) -> None:
        """Cancel before sending, and release the hold even if another thread is still acquiring it."""
        with self._lock:
            self._is_cancelled = True
        if self._is_reserved:
            self.release("it was cancelled before it was sent")

    def _run_admission(self, may_wait: bool) -> _AdmissionResult:
        """Read the active policy, and run one admission transaction in a group commit."""
        reservations = self._reservations
        policy = reservations.get_policy(self._model)
        may_wait &= self._clock.uptime() - self._created_uptime < policy.defaults.max_wait_seconds
        self._pricing = ModelPricing(policy, self._model, reservations.price_catalog)
        # Load the price catalog now, because loading is slow and must not happen while the ledger is locked.
        self._pricing.get_max_rates(1, 0, 0)
        self._has_written = False
        try:
            return reservations.ledger.run_in_group_commit(
                partial(self._decide_and_record, policy, may_wait), self._hints.prefetch_holders
            )
        except Refused:
            if self._has_written:
                self._release_unconfirmed_reservation()
            raise

    def _get_provider_timestamp(self) -> float:
        """Return the upper bound of the provider's current time."""
        assert self._provider_time is not None
        return self._provider_time.get_upper_bound(self._clock)

    def _decide_and_record(
        self, policy: Policy, may_wait: bool, transaction: LedgerTransaction
    ) -> _AdmissionResult:
        """Check the request against all its limits, and append its record unless it must wait."""
        reservations = self._reservations
        member_limits = reservations.member_limits_provider and reservations.member_limits_provider(
            transaction, policy
        )
        check_no_overruns(transaction)
        if self._provider_time is None:
            self._provider_time = estimate_provider_time(transaction, self._clock)
        save_clock_skew(self._provider_time, transaction, self._clock)
        started_at = self._provider_time.get_lower_bound(self._clock)
        deadline_at = self._get_provider_timestamp() + policy.deadline_seconds
        run = (
            reservations.run_tracker.resolve_run(transaction, self._session_id, started_at)
            if reservations.run_tracker
            else None
        )
        pool, limits = policy.get_model(self._model).pool, collect_limits(policy, member_limits, run)
        days = list_billable_days(started_at, deadline_at)
        rates = self._pricing.get_max_rates(self.ask.input_tokens, started_at, deadline_at)
        if holds_usd := _has_usd_limit(limits):
            _require_valid_prices(self._pricing, rates, days[0])
        applicable_balances = [
            balance
            for balance in read_balances(transaction, limits, days)
            if balance.limit.scope in (None, pool)
        ]
        decision = decide(self.ask, applicable_balances, may_wait=may_wait, rates=rates)
        member = member_limits.member if member_limits else None
        refusal = None
        if isinstance(decision, Deny):
            usage_breakdown = build_usage_breakdown(transaction, decision.balance, started_at, member)
            refusal = _refusal_messages.build_limit_refusal(
                decision, self.ask, usage_breakdown, started_at, is_member=member_limits is not None
            )
        record = Record(
            id=self._request_id,
            phase=RequestState.RESERVED if isinstance(decision, Admit) else RequestState.REFUSED,
            pool=pool,
            model=self._model,
            started_at=started_at,
            deadline_at=deadline_at,
            input_tokens=self.ask.input_tokens,
            max_output_tokens=(decision if isinstance(decision, Admit) else self.ask).max_output_tokens,
            note=f"it did not fit {_refusal_messages.describe_limit(decision.balance.limit)}"
            if isinstance(decision, Deny)
            else None,
            run_id=run.id if run else None,
            project=member_limits.project if member_limits else None,
            member=member,
            rates=rates,
            holds_usd=holds_usd,
        )
        if not isinstance(decision, Wait):
            transaction.append_record(record)
            self._has_written = True
        return _AdmissionResult(
            decision,
            record,
            limits,
            [balance for balance in applicable_balances if balance.day == days[0]],
            refusal,
        )

    def _store_admission_result(self, result: _AdmissionResult) -> None:
        """Update this reservation and the shared `_AdmissionHints` from the committed `result`."""
        record = self.record = result.record
        self._hints.prefetch_holders = record.holders
        self._is_reserved, self._limits = isinstance(result.decision, Admit), result.limits
        self.balance = min(
            (balance for balance in result.balances if balance.limit.scope),
            key=lambda balance: balance.remaining,
        )
        held_by_unit = {"tokens": record.held_tokens, "micro_usd": record.held_micro_usd or 0, "requests": 1}
        # If no limit is near `warning_percent`, settlement skips reading the balances again.
        self._may_warn = self._hints.is_near_limit = any(
            balance.is_past(
                self._pricing.policy.warning_percent, balance.reserved + held_by_unit[balance.limit.unit]
            )
            for balance in result.balances
        )

    def _release_unconfirmed_reservation(self) -> None:
        """Defer the release of a hold whose commit reported an error, and switch to a new request id.

        The database may have committed the hold, with only its acknowledgement lost.
        """
        request_id, self._request_id = self._request_id, _generate_request_id()
        self._reservations.ledger.defer_write(
            lambda transaction: transaction.advance_request(
                request_id, RequestState.RELEASED, note="it was never sent"
            )
        )

    def _end_hold(self, phase: RequestState, **changes: Any) -> None:
        """Move the request to `phase` with the record fields `changes`, and emit any warnings.

        If the ledger is unavailable, the write is deferred and a warning is emitted instead of an error.
        """
        changes["ended_at"] = self._get_provider_timestamp()
        if changes.get("response_id"):
            # Escape `response_id`: it comes from the provider, and PostgreSQL cannot store NUL.
            changes["response_id"] = escape_for_display(changes["response_id"])

        def record_outcome(transaction: LedgerTransaction) -> list[str]:
            record = transaction.advance_request(self._request_id, phase, self.record, **changes)
            return self._record_warnings(transaction, record) if record else []

        try:
            warnings = self._reservations.ledger.run_in_group_commit(record_outcome)
        except BudgetError as error:
            # Defer the write and do not raise: the stored hold still covers the request, so the client can
            # receive its response.
            self._reservations.ledger.defer_write(
                lambda transaction: transaction.advance_request(self._request_id, phase, **changes)
            )
            warnings = [
                f"The outcome of {self._request_id} is not recorded yet, and its hold remains. {error}"
            ]
        for warning in warnings:
            self._reservations.emit_warning(warning)

    def _record_warnings(self, transaction: LedgerTransaction, record: Record) -> list[str]:
        """Return the overrun and low-balance warnings for the ended `record`.

        Each low-balance warning appends a `warned` event, so that a limit warns only once a day.
        """
        warnings = [str(_refusal_messages.build_overrun_refusal(record))] if record.overran else []
        if not (self._may_warn or self._hints.is_near_limit or record.overran):
            return warnings
        now = self._get_provider_timestamp()
        for balance in read_balances(transaction, self._limits, [get_utc_day(now)]):
            limit = balance.limit
            subject = " ".join(filter(None, (limit.holder, limit.scope or f"{limit.unit}/{limit.period}")))
            should_warn = limit.scope in (None, record.pool) and balance.is_past(
                self._pricing.policy.warning_percent
            )
            if should_warn and not transaction.has_event("warned", balance.day, subject):
                transaction.append_event(
                    "warned", now, subject, balance.spent, holder=limit.holder, unit=limit.unit
                )
                warnings.append(_refusal_messages.format_low_balance_warning(balance, now))
        return warnings


def _generate_request_id() -> str:
    # The timestamp prefix makes ids increase, so inserts stay at one end of the index as it grows.
    return f"req_{int(time.time()):08x}{os.urandom(6).hex()}"


def _has_usd_limit(limits: Sequence[Limit]) -> bool:
    return any(limit.unit == "micro_usd" for limit in limits)


def _require_valid_prices(pricing: ModelPricing, rates: MaxRates | None, day: date) -> None:
    """Raise `Refused` if `rates` is None, or if the policy's prices apply and expired before `day`."""
    policy = pricing.policy
    if rates is None:
        raise Refused(
            Code.MODEL_UNPRICED,
            f"{pricing.model} has no price on the {policy.get_service_tier(pricing.model)} tier.",
        )
    valid_until = policy.spending.prices_valid_until
    if pricing.has_policy_prices and valid_until is not None and day > valid_until:
        raise Refused(Code.PRICES_EXPIRED, f"The policy's prices were valid until {valid_until}.")
