"""Enforce a search provider's monthly quota of free calls.

The owner's evidence of a free plan is stored in a JSON file. Each call is debited in the ledger before it is
sent and confirmed afterwards, and no call is allowed while a debit is unconfirmed.
"""

import hashlib
from typing import Final

from ccxray_core.clock import Clock

from ..budget import get_utc_day
from ..errors import BudgetError, Code, Refused
from ..ledger import Ledger, LedgerTransaction
from ..state_directory import StateDirectory

MAX_FREE_CALLS: Final = {"tavily": 1000, "exa": 500, "brave": 1000}
"""Each provider's monthly free credit, divided by the amount that is debited for one call."""

_EVIDENCE_FILE: Final = "search-evidence.json"
# Tavily rate-limits its usage endpoint separately from searches, so the reported credit is cached.
_CREDIT_TTL_SECONDS: Final = 120


class SearchQuota:
    """The quota of free search calls for one provider and API key, per UTC month.

    Args:
        state_directory: The directory that holds the evidence file.
        ledger: The ledger that records debits.
        clock: The source of the current time.
        provider: `tavily`, `exa` or `brave`.
        api_key: The provider's API key.

    Attributes:
        provider: The search provider's name.
        api_key: The provider's API key.
    """

    def __init__(
        self, state_directory: StateDirectory, ledger: Ledger, clock: Clock, provider: str, api_key: str
    ) -> None:
        self._state_directory, self._ledger, self._clock = state_directory, ledger, clock
        self.provider, self.api_key = provider, api_key

    def record_evidence(self, *, evidence: str, calls: int) -> None:
        """Record the owner's statement that the API key has free calls this month and cannot be charged.

        Args:
            evidence: How the owner confirmed this.
            calls: The total number of free calls in this UTC month, including those already made.

        Raises:
            BudgetError: `evidence` is blank, or `calls` is not from 1 to the provider's maximum.
        """
        if not evidence.strip():
            next_step = "Describe how you confirmed that the plan is free."
            raise BudgetError(Code.BAD_ARGUMENT, "`evidence` is empty.", next_step)
        max_calls = MAX_FREE_CALLS[self.provider]
        if not 1 <= calls <= max_calls:
            message = f"`calls` must be from 1 to {max_calls} for {self.provider}, got {calls}."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Pass this month's number of free calls.")
        with self._state_directory.edit_json(_EVIDENCE_FILE) as records:
            records[self.provider] = {
                "evidence": evidence,
                "calls": calls,
                "for": self._build_evidence_scope(),
            }

    def get_remaining_calls(self) -> int:
        """Count the free calls that remain this month.

        Returns:
            The number of calls, which is at least 1.

        Raises:
            Refused: There is no current evidence, a debit is unconfirmed, or no call remains.
        """
        with self._ledger.open_transaction() as transaction:
            return self._require_remaining_calls(transaction)

    def record_credit(self, remaining_calls: int) -> None:
        """Cache the credit that the provider reports.

        `record_evidence` must have been called for this provider.

        Args:
            remaining_calls: The number of free calls that remain according to the provider.
        """
        credit = {"at": self._clock.now(), "debits": self._count_debits() + remaining_calls}
        with self._state_directory.edit_json(_EVIDENCE_FILE) as records:
            records[self.provider]["credit"] = credit

    def has_recent_credit(self) -> bool:
        """Return whether the cached credit is under two minutes old and is not used up."""
        credit = self._state_directory.read_json(_EVIDENCE_FILE).get(self.provider, {}).get("credit")
        is_recent = credit and 0 <= self._clock.now() - credit["at"] < _CREDIT_TTL_SECONDS
        return bool(is_recent and self._count_debits() < credit["debits"])

    def _count_debits(self) -> int:
        with self._ledger.open_transaction() as transaction:
            return self._read_month_total(transaction, "search_debited")

    def debit_call(self) -> None:
        """Debit one call before it is sent. No other call is allowed until `confirm_debits`.

        Raises:
            Refused: There is no current evidence, a debit is unconfirmed, or no call remains.
        """
        with self._ledger.open_transaction() as transaction:
            self._require_remaining_calls(transaction)
            transaction.append_event("search_debited", self._clock.now(), self.provider, 1)

    def confirm_debits(self) -> int:
        """Accept the cost of the unconfirmed calls, which allows further calls. Their debits remain.

        Returns:
            The number of debits confirmed.
        """
        with self._ledger.open_transaction() as transaction:
            if unconfirmed_count := max(0, self._count_unconfirmed(transaction)):
                transaction.append_event(
                    "search_confirmed", self._clock.now(), self.provider, unconfirmed_count
                )
        return unconfirmed_count

    def _require_remaining_calls(self, transaction: LedgerTransaction) -> int:
        """Return the number of remaining calls, or raise `Refused` if no call is allowed."""
        record = self._state_directory.read_json(_EVIDENCE_FILE).get(self.provider, {})
        if record.get("for") != self._build_evidence_scope():
            message = f"There is no evidence that this {self.provider} key is free this month."
            raise Refused(Code.SEARCH_UNVERIFIED, message, "Record it with `codex-api tools verify`.")
        if self._count_unconfirmed(transaction) > 0:
            raise Refused(Code.SEARCH_UNCERTAIN, f"The cost of a call to {self.provider} is not yet known.")
        if (
            remaining_calls := int(record["calls"]) - self._read_month_total(transaction, "search_debited")
        ) <= 0:
            raise Refused(Code.SEARCH_EXHAUSTED, f"No free {self.provider} calls remain this month.")
        return remaining_calls

    def _count_unconfirmed(self, transaction: LedgerTransaction) -> int:
        return self._read_month_total(transaction, "search_debited") - self._read_month_total(
            transaction, "search_confirmed"
        )

    def _read_month_total(self, transaction: LedgerTransaction, kind: str) -> int:
        return transaction.sum_month_events(kind, get_utc_day(self._clock.now()), self.provider)

    def _build_evidence_scope(self) -> str:
        """Return the UTC month and the API key's hash, which limit where evidence is valid."""
        return f"{get_utc_day(self._clock.now()):%Y-%m} {hashlib.sha256(self.api_key.encode()).hexdigest()}"
