"""The evidence that an account's usage is free, which free-only billing requires before any request.

The owner's attestation covers every eligible model. A free row in the Usage API covers only that row's model.
Both kinds expire, and both become invalid when the policy's OpenAI models, their pools' ceilings or the base
URL change. A paid row invalidates all evidence.
"""

import hashlib
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any, Final, Literal

import attrs

from ccxray_core.clock import Clock
from ccxray_core.text import escape_for_display

from ...errors import BudgetError, Code, Refused
from ...policy import Policy
from ...state_directory import StateDirectory

# The provider gives 30 days' notice before it ends free use.
MAX_VALID_DAYS: Final = 30
USAGE_API_VALID_DAYS: Final = 7
DAY_SECONDS: Final = 86_400

_EVIDENCE_FILE: Final = "free-use.json"
_ALL_MODELS_KEY: Final = "*"
_ACCEPT_CHARGES_HINT: Final = "accept charges with `codex-api billing metered`."
_MAX_LISTED_ROWS: Final = 3


@attrs.frozen(kw_only=True)
class Evidence:
    """A record that the account's usage is free, for one model or for every eligible model.

    Attributes:
        source: `"owner"` for the owner's attestation, or `"usage-api"` for a free row in the Usage API.
        reference: Where the owner saw the evidence, or a description of the matching row.
        verified_at: The time at which the evidence was recorded, in UTC.
        valid_until: The time at which the evidence expires, in UTC.
    """

    source: Literal["owner", "usage-api"]
    reference: str
    verified_at: datetime
    valid_until: datetime


class FreeUseEvidenceStore:
    """Stores free-use evidence and observed paid usage. It is `Installation.billing`.

    Args:
        state_directory: The directory that contains the evidence file.
        clock: The time source for recording and expiring evidence.
    """

    def __init__(self, state_directory: StateDirectory, clock: Clock) -> None:
        self._state_directory, self._clock = state_directory, clock

    def record_attestation(self, policy: Policy, *, evidence: str, days: int = MAX_VALID_DAYS) -> datetime:
        """Record the owner's attestation that usage under `policy` is free, replacing any earlier one.

        Args:
            policy: The policy that the attestation covers.
            evidence: A description of where the owner saw that usage is free.
            days: The validity period, from 1 to 30 days.

        Returns:
            The time at which the attestation expires.

        Raises:
            BudgetError: `evidence` is blank, or `days` is out of range.
            Refused: No model in `policy` can be free, or paid usage has not been acknowledged.
        """
        if not evidence.strip():
            next_step = "Describe where you saw that usage is free."
            raise BudgetError(Code.BAD_ARGUMENT, "`evidence` must not be empty.", next_step)
        if not 1 <= days <= MAX_VALID_DAYS:
            message = f"`days` must be from 1 to {MAX_VALID_DAYS}, got {days}."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Pass a number of days in that range.")
        list_free_eligible_models(policy)
        return self._save_evidence(policy, _ALL_MODELS_KEY, "owner", evidence.strip(), days)

    def check_sending_allowed(self, policy: Policy, model: str | None = None) -> datetime | None:
        """Check that the billing mode allows requests to be sent.

        Args:
            policy: The policy that sets the billing mode.
            model: The model to check, or `None` to accept evidence for any model.

        Returns:
            The time at which the evidence expires, or `None` if billing is metered.

        Raises:
            Refused: Billing is free-only, and there is no valid evidence.
        """
        if policy.billing == "metered":
            return None
        return self.get_evidence(policy, model).valid_until

    def get_evidence(
        self, policy: Policy, model: str | None = None, *, usage_api_only: bool = False
    ) -> Evidence:
        """Look up the valid evidence that expires last.

        Args:
            policy: The policy that the evidence must have been recorded under.
            model: The model to look up, or `None` for any model.
            usage_api_only: Whether to ignore the owner's attestation.

        Returns:
            The evidence with the latest `valid_until`.

        Raises:
            Refused: The model cannot be free, paid usage has not been acknowledged, or the evidence is
                missing, expired or for a different policy.
        """
        model_keys = [
            *list_free_eligible_models(policy, model),
            *([] if usage_api_only else [_ALL_MODELS_KEY]),
        ]
        stored = self._state_directory.read_json(_EVIDENCE_FILE)
        _check_no_paid_use(stored)
        entries = [entry for name, entry in stored.get("evidence", {}).items() if name in model_keys]
        policy_digest = _compute_policy_digest(policy)
        latest_entry = max(
            (entry for entry in entries if entry["terms"] == policy_digest),
            key=lambda entry: entry["valid_until"],
            default=None,
        )
        if not entries:
            reason = f"nothing shows that this account's use{f' of {model}' if model else ''} is free"
        elif latest_entry is None:
            reason = "the policy has changed since free use was verified"
        elif self._clock.now() >= latest_entry["valid_until"]:
            reason = "the record of free use has expired"
        else:
            timestamps = {
                name: datetime.fromtimestamp(latest_entry[name], UTC)
                for name in ("verified_at", "valid_until")
            }
            return Evidence(source=latest_entry["source"], reference=latest_entry["reference"], **timestamps)
        raise Refused(Code.FREE_USE_UNVERIFIED, f"Billing is free-only, and {reason}.")

    def by_model(self, policy: Policy) -> dict[str, Evidence | Refused]:
        """Get the free-use status of every model in a policy.

        Args:
            policy: The policy whose models are checked.

        Returns:
            For each model name, its valid evidence or the `Refused` error that a request would raise. The
                dict is empty if billing is metered.
        """
        evidence_by_model: dict[str, Evidence | Refused] = {}
        for name in policy.models if policy.billing == "free-only" else ():
            try:
                evidence_by_model[name] = self.get_evidence(policy, name)
            except Refused as refusal:
                evidence_by_model[name] = refusal
        return evidence_by_model

    def check_no_paid_use(self) -> None:
        """Check that no paid usage is blocking free-only requests.

        Raises:
            Refused: The provider reported paid usage that the owner has not acknowledged.
        """
        _check_no_paid_use(self._state_directory.read_json(_EVIDENCE_FILE))

    def acknowledge_paid_use(self) -> None:
        """Acknowledge the paid usage that has been reported so far.

        Requests still need new evidence, and further paid usage blocks them again.
        """
        with self._state_directory.edit_json(_EVIDENCE_FILE) as stored:
            stored.pop("stop", None)

    def record_free_use(self, policy: Policy, model: str, reference: str) -> None:
        """Record a free row of the Usage API as evidence for `USAGE_API_VALID_DAYS`.

        Args:
            policy: The policy that the evidence covers.
            model: The row's model.
            reference: A description of the row and of the request that it matches.

        Raises:
            Refused: Paid usage has not been acknowledged.
        """
        self._save_evidence(policy, model, "usage-api", reference, USAGE_API_VALID_DAYS)

    def record_paid_use(self, policy: Policy, tokens_by_row: Mapping[str, int], since: date) -> bool:
        """Record paid rows. Under free-only billing, an increase blocks requests and clears all evidence.

        Args:
            policy: The policy that sets the billing mode.
            tokens_by_row: The paid tokens by row label. Each label starts with the row's ISO date.
            since: The first day whose previously stored rows are retained.

        Returns:
            Whether any row is new or has more tokens than before.
        """
        with self._state_directory.edit_json(_EVIDENCE_FILE) as stored:
            previous_tokens = {
                row: tokens for row, tokens in stored.get("paid", {}).items() if row >= str(since)
            }
            increased_tokens = {
                row: tokens for row, tokens in tokens_by_row.items() if tokens > previous_tokens.get(row, 0)
            }
            stored["paid"] = previous_tokens | increased_tokens
            if increased_tokens and policy.billing == "free-only":
                stored.update(stop=stored.get("stop", {}) | increased_tokens, evidence={})
        return bool(increased_tokens)

    def _save_evidence(
        self, policy: Policy, model_key: str, source: str, reference: str, days: int
    ) -> datetime:
        """Store evidence under `model_key`, valid for `days`, and return its expiry time.

        It replaces any earlier evidence under that key. Unacknowledged paid usage raises `Refused`.
        """
        now = self._clock.now()
        with self._state_directory.edit_json(_EVIDENCE_FILE) as stored:
            _check_no_paid_use(stored)
            stored.setdefault("evidence", {})[model_key] = {
                "source": source,
                "reference": escape_for_display(reference, 1000),
                "verified_at": now,
                "valid_until": now + days * DAY_SECONDS,
                "terms": _compute_policy_digest(policy),
            }
        return datetime.fromtimestamp(now + days * DAY_SECONDS, UTC)


def list_free_eligible_models(policy: Policy, model: str | None = None) -> list[str]:
    """Return the models of `policy` that are eligible for free usage, or only `model` if it is given.

    Raises:
        Refused: The result would be empty.
    """
    names = [
        name
        for name in (policy.models if model is None else [model])
        if policy.get_model(name).provider == "openai" and not name.startswith(("ft:", "text-embedding-"))
    ]
    if not names:
        raise Refused(
            Code.FREE_USE_UNVERIFIED,
            f"Billing is free-only, and {model or 'every model in the policy'} is always charged.",
            f"Use one of OpenAI's stock language models, or {_ACCEPT_CHARGES_HINT}",
        )
    return names


def _check_no_paid_use(stored: Mapping[str, Any]) -> None:
    """Raise `Refused` if `stored`, the content of the evidence file, has unacknowledged paid rows."""
    if paid_rows := stored.get("stop"):
        formatted_rows = "; ".join(
            f"{tokens:,} tokens on {row}" for row, tokens in list(paid_rows.items())[:_MAX_LISTED_ROWS]
        )
        omitted_count = len(paid_rows) - _MAX_LISTED_ROWS
        overflow_suffix = f", and {omitted_count:,} more" if omitted_count > 0 else ""
        raise Refused(
            Code.PAID_USE_SEEN,
            f"Billing is free-only, and OpenAI reports paid use: {formatted_rows}{overflow_suffix}.",
        )


def _compute_policy_digest(policy: Policy) -> str:
    """Return a digest of the policy settings on which free usage depends."""
    pool_by_model = {name: model.pool for name, model in policy.models.items() if model.provider == "openai"}
    models = sorted((name, pool, policy.get_pool_ceiling(pool)) for name, pool in pool_by_model.items())
    return hashlib.sha256(repr((policy.get_base_url("openai"), models)).encode()).hexdigest()
