"""The `billing` commands, which set the billing mode and record evidence for free-only billing."""

from datetime import date
from typing import Any

import attrs
import click

from codexbudget import Installation, Refused
from codexbudget.installation import (
    PROBE_OUTPUT_TOKENS,
    Audit,
    Draft,
    Evidence,
    Reading,
    await_evidence,
    select_probe_model,
    send_probe,
)

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_table, print_warning
from ._prompts import confirm_optional, prompt_user, require_confirmation

_PROBE_TIMEOUT_SECONDS = 300
_FREE_USE_TERMS = """\
Confirm, from the provider's own pages, that:
  - your organisation is enrolled for free daily tokens, with data sharing on for this key's project;
  - the policy's OpenAI models are covered, with tools and token counting;
  - no pool is above its allowance;
  - nothing else uses that allowance, or you record it with `codex-api baseline`.
This records your attestation. It cannot guarantee a zero bill."""
_ALLOWANCE_SIZE_WARNING = (
    "That does not show how large the allowance is: keep each pool's daily_tokens within it."
)
_ACKNOWLEDGED_MESSAGE = "The paid use so far is acknowledged. Further paid use stops requests again."
_MODE_DESCRIPTIONS = {
    "metered": "The provider will charge for every token, up to the policy's limits.",
    "free-only": "Nothing will be sent without current evidence that it is free.",
}

_yes_option = click.option("--yes", "-y", is_flag=True, help="Confirm without prompting.")


@click.group()
def billing() -> None:
    """Show or switch the billing mode, or record that use is free."""


@billing.command()
@click.option("--refresh", is_flag=True, help="Read OpenAI's Usage API first, with the admin key.")
@json_option
def show(refresh: bool, as_json: bool) -> None:
    """Show whether billing allows requests, and what the provider last reported."""
    installation = Installation()
    policy, audit = installation.policy.approved(), Audit(installation)
    snapshot = audit.read() if refresh else audit.last()
    evidence_by_model = installation.billing.by_model(policy)
    verified_until, refusal_message = None, None
    try:
        verified_until = installation.billing.check_sending_allowed(policy)
    except Refused as error:
        refusal_message = str(error)
    if as_json:
        print_json(
            {
                "billing": policy.billing,
                "verified_until": verified_until and verified_until.isoformat(),
                "refusal": refusal_message,
                "models": {
                    model: _serialize_billing_value(evidence) for model, evidence in evidence_by_model.items()
                },
                "usage_api": snapshot and _serialize_billing_value(snapshot),
                "usage_api_failure": audit.get_last_error(),
            }
        )
        return
    print(
        refusal_message
        or policy.billing
        + (f", verified until {verified_until:%Y-%m-%d %H:%M} UTC" if verified_until else "")
    )
    for model, evidence in () if refusal_message else evidence_by_model.items():
        print(f"  {model}: {_describe_evidence(evidence)}")
    if snapshot:
        _print_usage_snapshot(snapshot)
    if failure_message := audit.get_last_error():
        print_warning(f"The last check failed. {failure_message}")


@billing.command()
@click.option(
    "--evidence", help="Where you saw that use is free. Without it, an admin key is used if stored."
)
@click.option("--days", type=int, default=30, show_default=True, help="Days until your attestation expires.")
@click.option("--acknowledge", is_flag=True, help="Accept the paid use that has been reported so far.")
@_yes_option
def verify(evidence: str | None, days: int, acknowledge: bool, yes: bool) -> None:
    """Record that this policy's use is free, so that free-only billing can send."""
    installation = Installation()
    usage_api_evidence = Audit(installation).verify_free_use(
        has_attestation=evidence is not None,
        acknowledge_paid_use=acknowledge,
        on_reading=_print_usage_snapshot,
        on_acknowledged=lambda: print(_ACKNOWLEDGED_MESSAGE),
        on_warning=print_warning,
    )
    if usage_api_evidence is None:
        record_attestation(installation, evidence, skip_confirmation=yes, days=days)
    else:
        print(f"Verified {_describe_evidence(usage_api_evidence)}\n{_ALLOWANCE_SIZE_WARNING}")


@billing.command()
@click.option("--model", help="Default: the policy's default model.")
@click.option(
    "--wait",
    type=click.IntRange(0),
    default=_PROBE_TIMEOUT_SECONDS,
    show_default=True,
    help="Seconds to wait for the Usage API to report the request.",
)
@_yes_option
def probe(model: str | None, wait: int, yes: bool) -> int:
    """Send one small request, which may be charged, to see whether it is free."""
    return 0 if run_probe(Installation(), model, skip_confirmation=yes, timeout_seconds=wait) else 1


@billing.command("free-only")
@_yes_option
def switch_to_free_only(yes: bool) -> None:
    """Send nothing without current evidence that it is free."""
    switch_billing_mode(Installation(), "free-only", skip_confirmation=yes)


@billing.command("metered")
@_yes_option
def switch_to_metered(yes: bool) -> None:
    """Accept that the provider charges for every token."""
    switch_billing_mode(Installation(), "metered", skip_confirmation=yes)


def switch_billing_mode(installation: Installation, mode: str, *, skip_confirmation: bool) -> None:
    """Set the policy's billing mode to `mode`, and warn if requests would still be refused.

    A change needs the user's confirmation unless `skip_confirmation` is true.
    """
    draft = Draft(installation)
    draft.set_billing(mode)
    for change in draft.review.changes:
        print(f"~ {change.key} = {change.after} (was {change.before})\n{_MODE_DESCRIPTIONS[mode]}")
    if draft.review.changes:
        if not skip_confirmation:
            require_confirmation("Apply this policy?", "--yes")
        installation.policy.apply(draft.review)
    print(f"Billing is {mode}. No setting at the provider was changed.")
    try:
        installation.billing.check_sending_allowed(draft.review.policy)
    except Refused as refusal:
        print_warning(f"Nothing can be sent yet. {refusal}")


def record_attestation(
    installation: Installation, evidence: str | None, *, skip_confirmation: bool, days: int = 30
) -> None:
    """Record the user's attestation that the policy's usage is free, valid for `days` days.

    `evidence` says where the user saw that. If it is None or empty, the user is prompted for it.
    """
    policy = installation.policy.get_effective()
    print(_FREE_USE_TERMS)
    if not skip_confirmation:
        require_confirmation("Do you confirm all of these statements?", "--yes")
    evidence = evidence or prompt_user("Where did you see that use is free?", "--evidence")
    verified_until = installation.billing.record_attestation(policy, evidence=evidence, days=days)
    print(
        f"Recorded until {verified_until:%Y-%m-%d %H:%M} UTC, or until the policy's pools or models change."
    )


def run_probe(
    installation: Installation,
    model: str | None,
    *,
    skip_confirmation: bool,
    timeout_seconds: int = _PROBE_TIMEOUT_SECONDS,
) -> bool:
    """Send one probe request to `model` and return whether free-use evidence was recorded.

    With an admin key, this waits up to `timeout_seconds` for the Usage API to report the request. Without
    one, it asks the user to check OpenAI's usage page, unless `skip_confirmation` is true.
    """
    model = select_probe_model(installation.policy.get_effective(), model)
    print(
        f"This sends {model} one short request, with at most {PROBE_OUTPUT_TOKENS} output tokens. "
        "It may be charged."
    )
    if not skip_confirmation:
        require_confirmation("Send the request?", "--yes")
    probe_record = send_probe(installation, model)
    print(f"Sent: {probe_record.charged_tokens:,} tokens, in the ledger as {probe_record.id}.", flush=True)
    if Audit(installation).has_admin_key:
        print(f"Waiting up to {timeout_seconds} s for OpenAI's Usage API to show it...", flush=True)
        if evidence := await_evidence(installation, probe_record, timeout_seconds):
            print(f"{model} is verified {_describe_evidence(evidence)}\n{_ALLOWANCE_SIZE_WARNING}")
            return True
        print_warning(
            "The Usage API has not reported the request yet, so nothing is recorded. "
            "Run `codex-api billing verify` later."
        )
        return False
    print('On OpenAI\'s usage page, group by service tier: free use is under "data sharing incentive tier".')
    if not skip_confirmation and confirm_optional("Is the request there?"):
        record_attestation(
            installation, f"OpenAI's usage page shows {probe_record.id} as free", skip_confirmation=False
        )
        return True
    print_warning("Nothing is recorded yet. Once you see it there, run `codex-api billing verify`.")
    return False


def _describe_evidence(evidence: Evidence | Refused) -> str:
    """Describe the expiry and source of a model's `evidence`, or why its requests are refused."""
    if isinstance(evidence, Refused):
        return f"not sent. {evidence.message}"
    source = "your attestation" if evidence.source == "owner" else "the Usage API"
    return (
        f"until {evidence.valid_until:%Y-%m-%d %H:%M} UTC, by {source} "
        f"of {evidence.verified_at:%Y-%m-%d} ({evidence.reference})"
    )


def _serialize_billing_value(value: Evidence | Reading | Refused) -> dict[str, Any]:
    """Convert `value` to a JSON object, with dates and times in ISO 8601 format."""
    if isinstance(value, Refused):
        return {"refusal": str(value)}
    return attrs.asdict(
        value, value_serializer=lambda _, __, item: item.isoformat() if isinstance(item, date) else item
    )


def _print_usage_snapshot(snapshot: Reading) -> None:
    """Print a Usage API `snapshot` and each pool's usage outside the ledger."""
    print(f"\nOpenAI's usage for {snapshot.date}, read at {snapshot.read_at:%Y-%m-%d %H:%M} UTC:")
    rows = [(row.model or "-", row.tier or "-", row.key_id or "-", row.tokens) for row in snapshot.rows]
    print_table([("Model", "Tier", "Key", "Tokens"), *rows] if rows else [("none",)], indent="  ")
    for pool, tokens in snapshot.outside_tokens.items():
        if tokens:
            print(f"{pool}: at least {tokens:,} tokens did not go through codex-api, and count against it.")
