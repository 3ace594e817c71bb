"""Diagnostic checks of the machine and the installation. No check calls a provider."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Final, Literal

import attrs

from ccxray_core.diagnostics import Check
from ccxray_core.text import pluralize

from ..budget import Run
from ..errors import BudgetError, Code, Refused, explain
from ..gate import ReservationManager
from ..policy import SandboxSettings
from ..sandbox import probe_backends
from ._billing._evidence import DAY_SECONDS
from ._billing._usage_audit import Audit
from ._disk_space import check_free_disk_space
from ._installation import Installation

_EVIDENCE_EXPIRY_WARNING_DAYS: Final = 3
_PRICE_EXPIRY_WARNING_DAYS: Final = 14


def diagnose_machine(backend_name: str = "auto") -> list[Check]:
    """Check the platform and the sandbox back ends.

    Args:
        backend_name: The back end to check, or `"auto"` for each candidate up to the first that can start.

    Returns:
        One result for the platform, and one for each checked back end and each of its notes.

    Raises:
        SandboxError: `backend_name` is unknown.
    """
    machine_description = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    checks, probe_results = (
        [Check("machine", "ok", machine_description)],
        list(probe_backends(backend_name, SandboxSettings())),
    )
    for backend, unavailable_reason in probe_results:
        if unavailable_reason is None:
            checks.append(Check("sandbox", "ok", f"{backend.name} can start"))
        else:
            checks.append(
                Check(
                    "sandbox",
                    "problem" if probe_results[-1][1] else "note",
                    f"{backend.name}: {unavailable_reason}",
                )
            )
        checks += [Check("sandbox", "note", note) for note in backend.get_notes()]
    return checks


def diagnose_installation(installation: Installation) -> list[Check]:
    """Check everything that a launch depends on.

    Args:
        installation: The installation to check. It does not have to be set up.

    Returns:
        The results, in display order.
    """
    checks = diagnose_machine(installation.sandbox_backend)
    checks.append(
        _run_check(
            "policy", lambda: pluralize(len(installation.policy.get_effective().models), "approved model")
        )
    )
    if (membership := installation.membership) is not None:
        # A member has no billing evidence, keys or ledger to check: the coordinator stores them.
        checks += [_run_check("team", membership.describe_connection), *_diagnose_local_state(installation)]
    elif installation.policy.exists():
        checks += [*_diagnose_budget(installation), *_diagnose_local_state(installation)]
    return checks


def _diagnose_budget(installation: Installation) -> Iterator[Check]:
    """Yield the results for billing, keys and the ledger, then prices and holds if the ledger is usable."""

    def check_billing() -> str:
        valid_until = installation.billing.check_sending_allowed(installation.policy.approved())
        return (
            f"free-only, verified until {valid_until:%Y-%m-%d}"
            if valid_until
            else "metered: every token is charged"
        )

    def check_ledger() -> str:
        installation.check_ledger()
        installation.accounts.check_not_paused()
        return "intact"

    yield _run_check("billing", check_billing)
    yield from _diagnose_evidence(installation)
    yield from _diagnose_keys(installation)
    yield (ledger_result := _run_check("ledger", check_ledger))
    if ledger_result.status == "ok":
        yield from _diagnose_prices(installation)
        if uncertain_holds := installation.accounts.get_report(0).uncertain:
            yield Check(
                "holds", "note", f"{len(uncertain_holds)} uncertain. `codex-api reconcile` lists them."
            )


def _diagnose_local_state(installation: Installation) -> Iterator[Check]:
    """Yield the results for state file permissions, free disk space and running launches."""

    def check_disk_space() -> str:
        min_free_mb = installation.policy.approved().controls.min_free_disk_mb
        for directory in filter(os.path.isdir, (installation.path, *installation.projects.list_approved())):
            check_free_disk_space(directory, min_free_mb)
        return f"above the minimum of {min_free_mb:,} MB"

    state_directory = installation.path
    exposed_files = [
        path.name
        for path in (*state_directory.glob("*.key"), *state_directory.glob("ledger.*"))
        if path.stat().st_mode & 0o077
    ]
    if exposed_files:
        yield Check(
            "state",
            "problem",
            f"Others can read {', '.join(exposed_files)}. Run: chmod -R go= '{state_directory}'",
        )
    else:
        yield Check("state", "ok", str(state_directory))
    yield _run_check("disk", check_disk_space)
    if launch_ids := installation.runs.list_running():
        yield Check("launches", "note", f"{len(launch_ids)} running. `codex-api stop` ends them.")


def _diagnose_evidence(installation: Installation) -> Iterator[Check]:
    """Yield notes for evidence that expires soon, blocked models and a failed audit."""
    with suppress(BudgetError):
        policy = installation.policy.approved()
        valid_until = installation.billing.check_sending_allowed(policy)
        if (
            valid_until
            and valid_until.timestamp() - installation.clock.now()
            < _EVIDENCE_EXPIRY_WARNING_DAYS * DAY_SECONDS
        ):
            yield Check(
                "billing", "note", "The evidence expires soon. Renew it with `codex-api billing verify`."
            )
        for name, evidence_or_refusal in installation.billing.by_model(policy).items():
            if isinstance(evidence_or_refusal, Refused):
                yield Check(
                    "billing", "note", f"{name} is not sent. {evidence_or_refusal}", evidence_or_refusal.code
                )
    with suppress(BudgetError):
        if (audit := Audit(installation)).has_admin_key and (error_message := audit.get_last_error()):
            yield Check("billing", "note", f"The last check failed. {error_message}", Code.USAGE_API_FAILED)


def _diagnose_prices(installation: Installation) -> Iterator[Check]:
    """Yield a result for each model's prices, if the policy has a dollar limit.

    This applies the reservation manager's own readiness check, without billing and disk space, which are
    checked separately.
    """
    with suppress(BudgetError):
        policy = installation.policy.approved()
        if (policy.spending.daily_usd, policy.spending.monthly_usd, policy.controls.max_usd) == (None,) * 3:
            return
        run = Run(id="doctor", started_at=installation.clock.now())
        reservations = ReservationManager(
            installation.ledger,
            lambda model=None: policy,
            installation.clock,
            installation.price_catalog,
            run=run,
        )
        for name in policy.models:
            try:
                reservations.check_ready(name)
            except Refused as error:
                status: Literal["note", "problem"] = "problem" if name == policy.defaults.model else "note"
                yield Check("prices", status, f"{name}: {error}", error.code)
            else:
                has_policy_price = policy.models[name].input_usd_per_million is not None
                yield _diagnose_price_expiry(
                    name,
                    has_policy_price,
                    policy.spending.prices_valid_until,
                    installation.accounts.get_usage().date,
                )


def _diagnose_price_expiry(
    model: str, has_policy_price: bool, valid_until: date | None, today: date
) -> Check:
    """Return a result that names the source of the prices of `model`, or warns that they expire soon."""
    if not has_policy_price or valid_until is None:
        return Check("prices", "ok", f"{model}: from the {'policy' if has_policy_price else 'price library'}")
    if (valid_until - today).days >= _PRICE_EXPIRY_WARNING_DAYS:
        return Check("prices", "ok", f"{model}: from the policy, until {valid_until}")
    next_step = explain(Code.PRICES_EXPIRED).next_step
    return Check("prices", "note", f"{model}: its prices expire after {valid_until}. {next_step}")


def _diagnose_keys(installation: Installation) -> Iterator[Check]:
    """Yield a result for each provider's key. A missing key is a problem only for the default model."""

    def check_key(provider: str) -> str:
        installation.keys.get(provider)
        return f"{provider}: stored; not tried at the provider"

    with suppress(BudgetError):
        policy = installation.policy.approved()
        default_provider, stored_providers = (
            policy.get_model(policy.defaults.model).provider,
            installation.keys.list_providers(),
        )
        for provider in dict.fromkeys(
            [default_provider, *(model.provider for model in policy.models.values()), *stored_providers]
        ):
            check = _run_check("key", partial(check_key, provider))
            yield (
                check
                if provider in (default_provider, *stored_providers)
                else attrs.evolve(check, status="note")
            )


def _run_check(name: str, check: Callable[[], str]) -> Check:
    """Return an `ok` result with the text of `check()`, or a `problem` if it raises `BudgetError`."""
    try:
        return Check(name, "ok", check())
    except BudgetError as error:
        return Check(name, "problem", str(error), error.code)
