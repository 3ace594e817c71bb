"""Comparison of OpenAI's Usage API with the ledger.

An audit records evidence of free usage, detects paid usage, and raises the pools' baselines by the usage that
bypassed the gateway.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Final

import anyio
import attrs
from anyio.from_thread import start_blocking_portal
from anyio.to_thread import run_sync

from ccxray_core.service import unwrap_exception_group
lazy from ccxray_core.serialization import structure_value, unstructure_value

from ...budget import GLOBAL_HOLDER, Charge, Record, RequestState, get_reset_time, get_utc_day
from ...errors import BudgetError, Refused
from ...policy import Policy
from ...state_directory import StateDirectory
from .._credentials import ADMIN_PROVIDER
from ._evidence import DAY_SECONDS, MAX_VALID_DAYS, USAGE_API_VALID_DAYS, Evidence, list_free_eligible_models
from ._usage_api import UsageApiClient, UsageRow, open_usage_api

if TYPE_CHECKING:
    from .._installation import Installation

AUDIT_INTERVAL_SECONDS: Final = 600

_AUDIT_FILE: Final = "provider-usage.json"
_POLL_INTERVAL_SECONDS: Final = 1
_MAX_RECENT_REQUESTS: Final = 500
_MINUTE_SECONDS: Final = 60
_CLOCK_SKEW_TOLERANCE_SECONDS: Final = 5
_RENEWAL_THRESHOLD_SECONDS: Final = (USAGE_API_VALID_DAYS - 1) * DAY_SECONDS
_MAX_REQUEST_AGE_SECONDS: Final = 2 * DAY_SECONDS


@attrs.frozen(kw_only=True)
class Reading:
    """A snapshot of OpenAI's Usage API for one UTC day, covering the whole organisation.

    Attributes:
        read_at: The time of the snapshot, in UTC.
        date: The UTC day that the snapshot covers.
        outside_tokens: The tokens that the provider reports in excess of the ledger, by pool. Each value is a
            lower bound, because the provider publishes rows with a delay.
        rows: The day's usage by model, service tier and API key.
    """

    read_at: datetime
    date: date
    outside_tokens: dict[str, int]
    rows: tuple[UsageRow, ...]


class Audit:
    """Compares OpenAI's Usage API with the ledger, using the admin key.

    Args:
        installation: The installation whose ledger, baselines and free-use evidence are updated.
    """

    def __init__(self, installation: Installation) -> None:
        self._installation, self._state_directory = installation, StateDirectory(installation.path)
        self._next_attempt_uptime = 0.0

    @property
    def has_admin_key(self) -> bool:
        """Whether an admin key is stored, which `read` requires."""
        return self._installation.keys.has(ADMIN_PROVIDER)

    def last(self) -> Reading | None:
        """Load the latest stored usage snapshot, without calling the provider.

        Returns:
            The snapshot, or `None` if the Usage API has never been read successfully.
        """
        stored = self._state_directory.read_json(_AUDIT_FILE).get("reading")
        return _parse_reading(stored) if stored else None

    def get_last_error(self) -> str | None:
        """Return the error message of the latest audit, or `None` if it succeeded or none has run."""
        return self._state_directory.read_json(_AUDIT_FILE).get("failure")

    def read(self) -> Reading:
        """Fetch the provider's usage now, and update the installation from it.

        This increases today's baselines and records evidence of free usage. Under free-only billing, new paid
        usage blocks further requests.

        Returns:
            The new snapshot of today's usage.

        Raises:
            Refused: There is no approved policy or admin key, or the Usage API request failed.
        """
        with start_blocking_portal() as portal:
            return portal.call(partial(self._run_audit, renew_only=False))

    def verify_free_use(
        self,
        *,
        has_attestation: bool = False,
        acknowledge_paid_use: bool = False,
        on_reading: Callable[[Reading], None] = lambda _reading: None,
        on_acknowledged: Callable[[], None] = lambda: None,
        on_warning: Callable[[str], None] = lambda _warning: None,
    ) -> Evidence | None:
        """Check for paid usage, and look for evidence of free usage, as `codex-api billing verify` does.

        If an admin key is stored, the Usage API is read first, so an acknowledgement covers its newest rows.

        Args:
            has_attestation: Whether the owner will attest that usage is free. A failed read is then only a
                warning, and no evidence is looked up.
            acknowledge_paid_use: Whether to acknowledge the paid usage that has been reported so far.
            on_reading: Called with the new snapshot, even if the verification then fails.
            on_acknowledged: Called after the acknowledgement, even if the verification then fails.
            on_warning: Called with the error message of a failed read, if `has_attestation` is true.

        Returns:
            The valid evidence, or `None` if billing is metered, `has_attestation` is true or there is no
                admin key. Under free-only billing, the owner then attests with `installation.billing`.

        Raises:
            Refused: The policy has unapproved edits, or paid usage has not been acknowledged. Without
                `has_attestation`, also if the read fails or shows no free usage.
        """
        policy, billing = self._installation.policy.get_effective(), self._installation.billing
        if self.has_admin_key:
            try:
                on_reading(self.read())
            except Refused as error:
                if not has_attestation:
                    raise
                on_warning(str(error))
        if acknowledge_paid_use:
            billing.acknowledge_paid_use()
            on_acknowledged()
        billing.check_no_paid_use()
        if has_attestation or not self.has_admin_key or policy.billing != "free-only":
            return None
        return billing.get_evidence(policy)

    @asynccontextmanager
    async def run_in_background(self, on_warning: Callable[[str], None]) -> AsyncIterator[None]:
        """Audit periodically in a background task while the context is open. No request waits for it.

        An audit runs when no process has attempted one for `AUDIT_INTERVAL_SECONDS`.

        Args:
            on_warning: Called with each new finding or error message.
        """
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll_usage, on_warning)
            yield
            tasks.cancel_scope.cancel()

    async def _poll_usage(self, on_warning: Callable[[str], None]) -> None:
        """Run each audit when it is due, and report the warnings that the previous one did not."""
        previous_warnings: list[str] = []
        while True:
            try:
                warnings = (
                    await self._run_scheduled_audit()
                    if await run_sync(self._is_audit_due)
                    else previous_warnings
                )
            except BudgetError as error:
                warnings = [str(error)]
            except Exception as error:
                warnings = [f"The provider's usage could not be checked: {unwrap_exception_group(error)!r}."]
            for warning in warnings:
                if warning not in previous_warnings:
                    on_warning(warning)
            previous_warnings = warnings
            await anyio.sleep(_POLL_INTERVAL_SECONDS)

    def _is_audit_due(self) -> bool:
        """Return whether there is an admin key and no audit was attempted in the current interval."""
        if self._installation.clock.uptime() < self._next_attempt_uptime or not self.has_admin_key:
            return False
        age_seconds = self._installation.clock.now() - self._state_directory.read_json(_AUDIT_FILE).get(
            "tried_at", 0
        )
        return not 0 <= age_seconds < AUDIT_INTERVAL_SECONDS

    async def _run_scheduled_audit(self) -> list[str]:
        """Run an audit, and return a warning for each pool whose outside usage has increased."""
        # Also rate-limit in memory: on a full disk `tried_at` is not saved, so every poll would be due.
        self._next_attempt_uptime = self._installation.clock.uptime() + AUDIT_INTERVAL_SECONDS
        previous_reading = await run_sync(self.last)
        reading = await self._run_audit(renew_only=True)
        if (await run_sync(self._installation.policy.approved)).billing == "free-only":
            await run_sync(self._installation.billing.check_no_paid_use)
        previous_outside_tokens = (
            previous_reading.outside_tokens
            if previous_reading and previous_reading.date == reading.date
            else {}
        )
        return [
            f"OpenAI reports {tokens:,} tokens of pool {pool} today that did not go through codex-api. "
            "They count against it; `codex-api billing show` has the rows."
            for pool, tokens in reading.outside_tokens.items()
            if tokens > previous_outside_tokens.get(pool, 0)
        ]

    async def _run_audit(self, *, renew_only: bool) -> Reading:
        """Fetch and process the provider's usage, and store the error message if that fails.

        Args:
            renew_only: Whether to skip models that have no valid evidence to renew.
        """
        policy, admin_key, today, first_day = await run_sync(self._load_audit_inputs)
        try:
            async with open_usage_api(policy.get_base_url("openai"), admin_key) as api:
                rows = await api.fetch_rows("1d", int(get_reset_time(first_day).timestamp()) - DAY_SECONDS)
                reading = await run_sync(self._process_usage_rows, policy, rows, first_day, today)
                for request in await run_sync(self._select_requests_to_verify, policy, rows, renew_only):
                    await self._verify_request_was_free(request, api, policy)
        except Exception as error:
            await run_sync(self._update_audit_file, {"failure": str(unwrap_exception_group(error))})
            raise
        return reading

    def _load_audit_inputs(self) -> tuple[Policy, str, date, date]:
        """Return the approved policy, the admin key, today's date and the first day to fetch."""
        # Use the approved policy: the admin key must not be sent to a base URL that has not been reviewed.
        policy, admin_key = self._installation.policy.approved(), self._installation.keys.get(ADMIN_PROVIDER)
        today, last_reading = self._installation.accounts.get_usage().date, self.last()
        # The provider publishes rows with a delay, so fetch the day before `last_reading` again.
        start_day = min(last_reading.date, today) - timedelta(1) if last_reading else today
        return policy, admin_key, today, max(start_day, today - timedelta(MAX_VALID_DAYS))

    def _process_usage_rows(
        self, policy: Policy, rows: Sequence[UsageRow], first_day: date, today: date
    ) -> Reading:
        """Record the paid usage in `rows`, update the baselines, and store and return today's snapshot."""
        models, paid_tokens_by_row = _list_openai_models(policy), Counter[str]()
        watched_since = self._state_directory.read_json(_AUDIT_FILE).get("watched_since", today.isoformat())
        for row in rows:
            day = get_utc_day(row.start_time).isoformat()
            if not row.is_free and (row.model is None or row.match_model(models)) and day >= watched_since:
                row_labels = row.model or "unknown model", row.tier or "unknown", row.key_id or "no key"
                paid_tokens_by_row["{} ({}, {} tier, {})".format(day, *row_labels)] += row.tokens
        if self._installation.billing.record_paid_use(policy, paid_tokens_by_row, first_day):
            # Requests that precede the paid usage no longer show that usage is free, so record a cutoff.
            self._update_audit_file(
                {"last_before_paid_use": [request.id for request in self._get_recent_requests(1)]}
            )
        today_rows = [row for row in rows if get_utc_day(row.start_time) == today]
        reading = Reading(
            read_at=datetime.fromtimestamp(self._installation.clock.now(), UTC),
            date=today,
            outside_tokens=self._raise_baselines(policy, today_rows, today),
            rows=tuple(today_rows),
        )
        self._update_audit_file(
            {"reading": _serialize_reading(reading), "failure": None, "watched_since": watched_since}
        )
        return reading

    def _raise_baselines(self, policy: Policy, rows: Sequence[UsageRow], today: date) -> dict[str, int]:
        """Increase each pool's baseline to the tokens in `rows` that the ledger does not account for.

        The ledger is read after the provider, so it contains every gateway request that `rows` can include.

        Returns:
            The tokens used outside the ledger, by OpenAI pool.
        """
        models, outside_tokens = _list_openai_models(policy), Counter[str]()
        pools = {policy.models[name].pool for name in models}
        for row in rows:
            if name := row.match_model(models):
                outside_tokens[policy.models[name].pool] += row.tokens
            elif row.is_free and policy.billing == "free-only":
                # The API does not report which free allowance the row used, so count it against every pool.
                outside_tokens.update(dict.fromkeys(pools, row.tokens))
        with self._installation.ledger.open_transaction() as transaction:
            charges = [
                charge
                for charge in transaction.read_charges([today], [GLOBAL_HOLDER])
                if isinstance(charge, Charge)
            ]
        for charge in charges:
            if charge.bucket != "reserved" and (charge.period != "day" or charge.bucket == "granted"):
                continue
            if charge.model in models:
                outside_tokens[policy.models[charge.model].pool] -= charge.tokens
            elif charge.model not in policy.models and policy.billing == "free-only":
                outside_tokens.subtract(dict.fromkeys(pools, charge.tokens))
        accounts = self._installation.accounts
        with self._state_directory.hold_lock():
            usage = accounts.get_usage()
            # Never lower a baseline: rows are delayed, and the owner may have set a higher value.
            raised_baselines = {
                pool.id: outside_tokens[pool.id]
                for pool in usage.pools
                if outside_tokens[pool.id] > pool.baseline
            }
            if usage.date == today:
                accounts.set_baselines(raised_baselines)
        return {pool: max(0, outside_tokens[pool]) for pool in policy.pools if pool in pools}

    def _select_requests_to_verify(
        self, policy: Policy, rows: Sequence[UsageRow], renew_only: bool
    ) -> list[Record]:
        """Return the oldest and newest recent settled request of each model that has a free row.

        The oldest is included because the provider may not have published the newest yet. The result is
        empty if billing is metered or paid usage is unacknowledged.
        """
        try:
            self._installation.billing.check_no_paid_use()
            eligible_models = list_free_eligible_models(policy) if policy.billing == "free-only" else []
        except Refused:
            return []
        min_started_at = self._installation.clock.now() - _MAX_REQUEST_AGE_SECONDS
        cutoff_request_ids = self._state_directory.read_json(_AUDIT_FILE).get("last_before_paid_use", ())
        recent_requests = takewhile(
            lambda request: request.id not in cutoff_request_ids,
            self._get_recent_requests(_MAX_RECENT_REQUESTS),
        )
        settled_requests = [
            request
            for request in recent_requests
            if request.phase is RequestState.SETTLED and request.started_at >= min_started_at
        ]
        requests: list[Record] = []
        for model in filter(None, {row.match_model(eligible_models) for row in rows if row.is_free}):
            if not renew_only or self._should_renew_evidence(policy, model):
                model_requests = [request for request in settled_requests if request.model == model]
                requests += dict.fromkeys(model_requests[-1:] + model_requests[:1])
        return requests

    def _should_renew_evidence(self, policy: Policy, model: str) -> bool:
        """Return whether `model` has valid evidence that expires within the renewal threshold."""
        try:
            valid_until = self._installation.billing.get_evidence(policy, model).valid_until
        except Refused:
            # Invalid evidence, as after a policy change, is renewed only when the owner requests it.
            return False
        return valid_until.timestamp() - self._installation.clock.now() < _RENEWAL_THRESHOLD_SECONDS

    def _get_recent_requests(self, count: int) -> list[Record]:
        with self._installation.ledger.open_transaction() as transaction:
            return transaction.list_recent_records(count)

    async def _verify_request_was_free(self, request: Record, api: UsageApiClient, policy: Policy) -> None:
        """Record free-use evidence if a free row matches the model, minute and tokens of `request`.

        OpenAI enables free usage per project, so a free row is evidence only if it can include this request.
        """
        start_time = (
            int(request.started_at - _CLOCK_SKEW_TOLERANCE_SECONDS) // _MINUTE_SECONDS * _MINUTE_SECONDS
        )
        end_time = (
            int((request.ended_at or request.deadline_at) + _CLOCK_SKEW_TOLERANCE_SECONDS) // _MINUTE_SECONDS
            + 1
        ) * _MINUTE_SECONDS
        for row in await api.fetch_rows("1m", start_time, end_time):
            if row.is_free and row.match_model([request.model]) and row.tokens >= request.charged_tokens > 0:
                formatted_time = f"{datetime.fromtimestamp(row.start_time, UTC):%Y-%m-%d %H:%M} UTC"
                reference = f"{request.id} is under {row.tier} at {formatted_time}, key {row.key_id}"
                await run_sync(self._installation.billing.record_free_use, policy, request.model, reference)
                return

    def _update_audit_file(self, fields: dict[str, Any]) -> None:
        """Merge `fields` into the audit file, and set its `tried_at` to the current time."""
        with self._state_directory.edit_json(_AUDIT_FILE) as stored:
            stored.update(fields, tried_at=self._installation.clock.now())


def _list_openai_models(policy: Policy) -> list[str]:
    return [name for name, model in policy.models.items() if model.provider == "openai"]


def _serialize_reading(reading: Reading) -> dict[str, Any]:
    """Convert `reading` to its form in the audit file, where `read_at` is in Unix seconds."""
    return {**unstructure_value(reading), "read_at": reading.read_at.timestamp()}


def _parse_reading(stored: dict[str, Any]) -> Reading:
    """Convert the output of `_serialize_reading` back to a `Reading`."""
    read_at = datetime.fromtimestamp(stored["read_at"], UTC)
    return structure_value({**stored, "read_at": read_at.isoformat()}, Reading)
