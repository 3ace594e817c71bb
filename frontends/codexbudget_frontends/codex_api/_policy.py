"""The `policy` commands, which show, check, apply and restore the policy."""

from pathlib import Path

import click

from codexbudget import Installation, Policy
from codexbudget.budget import format_usd, parse_micro_usd
from codexbudget.installation import TYPICAL_REQUEST_TOKENS, PolicyReview, estimate_requests_per_day
from codexbudget.policy import PRESETS, digest as compute_digest, template

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_table, print_warning
from ._prompts import require_confirmation

_file_argument = click.argument("file", required=False, type=click.Path(path_type=Path))


@click.group()
def policy() -> None:
    """Show, check and change models and limits."""


@policy.command()
@json_option
def show(as_json: bool) -> None:
    """Show the approved policy."""
    policy_store = (installation := Installation()).policy
    approved_policy, unapproved_edit = policy_store.approved(), policy_store.find_unapproved_edit()
    if as_json:
        metadata = {
            "path": policy_store.path,
            "digest": compute_digest(approved_policy),
            "edited": unapproved_edit is not None,
        }
        print_json(metadata | {"policy": approved_policy.to_json()})
    else:
        print_policy_summary(approved_policy, is_member=installation.membership is not None)
        print(f"\nFile:   {policy_store.path}\nDigest: {compute_digest(approved_policy)}")
    if unapproved_edit:
        print_warning(str(unapproved_edit))


@policy.command("template")
@click.option("--preset", type=click.Choice(PRESETS, case_sensitive=False), default=PRESETS[0])
def print_template(preset: str) -> None:
    """Print a policy to start from."""
    print(template(preset), end="")


@policy.command()
@_file_argument
@json_option
def check(file: Path | None, as_json: bool) -> None:
    """Show what FILE, or the active file, would change, and its digest."""
    review = Installation().policy.review(file)
    changes = [
        {"key": change.key, "before": change.before, "after": change.after} for change in review.changes
    ]
    json_value = {"digest": review.digest, "changes": changes, "cautions": review.get_price_warnings()}
    print_result(json_value, lambda: _print_policy_review(review), as_json=as_json)


@policy.command()
@_file_argument
@click.option("--digest", help="The digest that `policy check` printed.")
@click.option("--yes", "-y", is_flag=True, help="Apply without prompting.")
def apply(file: Path | None, digest: str | None, yes: bool) -> None:
    """Apply FILE, or the edited active file, from the next request on."""
    policy_store = Installation().policy
    review = policy_store.review(file)
    _print_policy_review(review)
    if review.changes and digest is None and not yes:
        require_confirmation("Apply this policy?", "--digest DIGEST or --yes")
    policy_store.apply(review, digest=digest)
    print("Applied.")


@policy.command()
@_file_argument
@json_option
def prices(file: Path | None, as_json: bool) -> None:
    """Suggest upper prices for the models of FILE, or of the active file."""
    installation = Installation()
    reviewed_policy = installation.policy.review(file).policy
    prices_by_model = {
        model: installation.get_suggested_prices(reviewed_policy, model) for model in reviewed_policy.models
    }
    if as_json:
        print_json({"models": prices_by_model})
        return
    print("# From the genai-prices library. Check them against the provider's page before you copy them.")
    for model, model_prices in prices_by_model.items():
        lines = [f"{key} = {usd:f}" for key, usd in (model_prices or {}).items()] or [
            "# The library has no price."
        ]
        print(f'\n[models."{model}"]', *lines, sep="\n")


@policy.command()
def restore() -> None:
    """Undo edits to the active file."""
    backup_path = Installation().policy.restore()
    print("The approved policy is active." + (f" Your edited copy is {backup_path}" if backup_path else ""))


def print_policy_summary(budget_policy: Policy, *, is_member: bool = False) -> None:
    """Print the billing mode, pools, models, dollar limits and hosts of `budget_policy`.

    `is_member` selects the hint on approving download hosts, because a team member cannot run `setup`.
    """
    defaults = budget_policy.defaults
    print(
        f"Billing: {budget_policy.billing}. Tier: {defaults.service_tier}. "
        f"Warning at {budget_policy.warning_percent}%."
    )
    for pool_name, pool in budget_policy.pools.items():
        print(
            f"\n{pool_name}: {budget_policy.get_pool_ceiling(pool_name):,} tokens a day "
            f"({pool.daily_tokens:,} less {budget_policy.safety_margin_percent}%), "
            f"about {estimate_requests_per_day(budget_policy, pool_name):,} Codex requests "
            f"of {TYPICAL_REQUEST_TOKENS:,} tokens"
        )
        rows = [
            (
                model_name + (" (default)" if model_name == defaults.model else ""),
                f"output up to {budget_policy.get_max_output_tokens(model_name):,}",
                "any effort" if model.reasoning_efforts is None else ", ".join(model.reasoning_efforts),
            )
            for model_name, model in budget_policy.models.items()
            if model.pool == pool_name
        ]
        print_table(rows, indent="  ")
    usd_by_period = {"a day": budget_policy.spending.daily_usd, "a month": budget_policy.spending.monthly_usd}
    if dollar_limits := [
        f"{format_usd(parse_micro_usd(usd))} {period}"
        for period, usd in usd_by_period.items()
        if usd is not None
    ]:
        print(f"\nDollars: {', '.join(dollar_limits)}")
    hosts_hint = (
        "Add them to downloads.hosts in the file below, and run `codex-api policy apply`."
        if is_member
        else "`codex-api setup --downloads` approves the hosts that pip and npm use."
    )
    hosts = ", ".join(budget_policy.downloads.hosts) or f"none. {hosts_hint}"
    print(f"\nDownload hosts: {hosts}")
    for provider in budget_policy.providers:
        print(f"\nThe {provider} key and every request go to {budget_policy.get_base_url(provider)}")


def _print_policy_review(review: PolicyReview) -> None:
    """Print the changed keys and digest of `review`, and its price warnings on stderr."""
    for change in review.changes:
        if change.before is None or change.after is None:
            print(f"{'+' if change.after else '-'} {change.key} = {change.after or change.before}")
        else:
            print(f"~ {change.key} = {change.after} (was {change.before})")
    if not review.changes:
        print("No setting differs from the approved policy.")
    print(f"Digest: {review.digest}")
    for warning in review.get_price_warnings():
        print_warning(warning)
