"""The `setup` command, which saves a project, policy and key, tests the sandbox and sets billing."""

from pathlib import Path
from typing import Any

import attrs
import click

from ccxray_core import escape_for_display
from ccxray_core.agents import AGENTS
from codexbudget import Budget, Code, Installation, Policy, Refused, SandboxError
from codexbudget.gate import validate_baselines
from codexbudget.installation import TYPICAL_REQUEST_TOKENS, Audit, Draft, PolicyReview, diagnose_machine
from codexbudget.policy import TEMPLATE_MODEL, TEMPLATE_TOKENS, template
from codexbudget.runtime import run_sandbox_self_test
from codexbudget.sandbox import BACKEND_CHOICES, find_unsafe_sbx_settings

from .._cli._diagnostics import print_diagnostics
from .._cli._output import print_warning
from ._billing import record_attestation, run_probe, switch_billing_mode
from ._options import (
    create_usd_option,
    parse_pool_tokens,
    parse_token_count,
    usd_month_option,
    usd_today_option,
    validate_usd,
)
from ._policy import print_policy_summary
from ._prompts import confirm_optional, prompt_optional, prompt_user, require_confirmation
from ._usage import format_usage_lines

_BILLING_CHOICE = click.Choice(["free-only", "metered"], case_sensitive=False)
_PATH_TYPE = click.Path(path_type=Path)
SANDBOX_CHOICE = click.Choice(BACKEND_CHOICES, case_sensitive=False)
_ADMIN_KEY_PROVIDER = "openai-admin"
_BILLING_MENU = """\
Billing is free-only, so nothing is sent yet. You can:
  verify   record that you have seen that your use is free
  probe    send one small request, which may be charged, to find out
  metered  accept charges
  later    decide later, with `codex-api billing`"""


@attrs.frozen(kw_only=True)
class _SetupOptions:
    """The options of `setup`. Each field has the name of the click parameter that supplies it."""

    yes: bool
    project: Path | None
    policy_file: Path | None
    model: str | None
    daily_tokens: int | None
    billing: str | None
    daily_usd: str | None
    monthly_usd: str | None
    key_file: Path | None
    admin_key_file: Path | None
    baseline: dict[str, int]
    usd_today: str | None
    usd_month: str | None
    evidence: str | None
    probe: bool
    sandbox: str | None
    downloads: bool | None


@click.command()
@click.option(
    "--yes", "-y", is_flag=True, help="Do not prompt: use the given options, and defaults for the rest."
)
@click.option("--project", type=_PATH_TYPE, help="The first directory that the agent may change.")
@click.option(
    "--policy", "policy_file", type=_PATH_TYPE, help="A policy file, instead of the next three options."
)
@click.option("--model", help=f"Default: {TEMPLATE_MODEL}.")
@click.option("--daily-tokens", type=parse_token_count, metavar="TOKENS", help=f"Default: {TEMPLATE_TOKENS}.")
@click.option("--billing", type=_BILLING_CHOICE, help="Default: free-only.")
@create_usd_option("--daily-usd", "Limit each day's dollars too. Missing prices are suggested.")
@create_usd_option("--monthly-usd", "Limit each month's dollars too.")
@click.option("--key-file", type=_PATH_TYPE, help="A file with the API key for the default model.")
@click.option(
    "--admin-key-file", type=_PATH_TYPE, help="A file with an OpenAI admin key, to read usage with."
)
@click.option(
    "--baseline",
    multiple=True,
    callback=parse_pool_tokens,
    metavar="POOL=TOKENS",
    help="Tokens already used today.",
)
@usd_today_option
@usd_month_option
@click.option("--evidence", help="For free-only: where you saw that use is free, as in `billing verify`.")
@click.option("--probe", is_flag=True, help="For free-only: send one small request, which may be charged.")
@click.option("--sandbox", type=SANDBOX_CHOICE, help="Default: auto.")
@click.option(
    "--downloads/--no-downloads",
    default=None,
    help="Approve the package hosts that pip and npm use here. Default: unless the policy has [downloads].",
)
def setup(**option_values: Any) -> None:
    """Choose a project, a budget and a key, and test the sandbox."""
    setup_options, installation = _SetupOptions(**option_values), Installation()
    is_first_setup = not installation.policy.exists()
    _validate_options(setup_options, installation, is_first_setup)
    requested_backend = setup_options.sandbox or installation.sandbox_backend
    if requested_backend == "sbx" and not setup_options.yes:
        _prompt_to_fix_sbx_settings()
    print_diagnostics(diagnose_machine(requested_backend))

    project_directory = _choose_project(installation, setup_options.project, setup_options.yes)
    review = _choose_policy(installation, setup_options, is_first_setup)
    policy, baseline = review.policy, validate_baselines(review.policy, setup_options.baseline)
    print()
    print_policy_summary(policy)
    _print_prices(policy)
    for warning in review.get_price_warnings():
        print_warning(warning)
    print(
        f"\nProject: {escape_for_display(project_directory, 4096)}. "
        "The agent can change and delete everything in it.\n"
    )
    if is_first_setup and not (setup_options.yes or baseline or setup_options.admin_key_file):
        for pool in policy.pools:
            prompt = f"Tokens that {pool} has already used today (UTC) elsewhere"
            baseline[pool] = prompt_user(prompt, "--yes", default="0", value_proc=parse_token_count)
    keys = _choose_keys(installation, setup_options, _get_default_provider(policy))
    if not setup_options.yes:
        require_confirmation("Save this setup?", "--yes")

    installation.policy.apply(review)
    installation.accounts.set_baselines(
        baseline, usd_today=setup_options.usd_today, usd_month=setup_options.usd_month
    )
    installation.projects.approve(project_directory)
    installation.sandbox_backend = requested_backend
    for provider, key in keys.items():
        installation.keys.set(provider, key)
    print(
        f"Saved in {installation.path}, for your user only.\nTesting the sandbox with a fake provider...",
        flush=True,
    )
    backend = run_sandbox_self_test(requested_backend, policy.sandbox, print_warning)
    print(f"Codex ran in {backend}: its edit reached the host, and the secrets were not readable.\n")
    _configure_billing(installation, setup_options)
    budget = Budget(installation)
    print(*format_usage_lines(budget.usage()), sep="\n")
    # A launch that triggered setup continues immediately and reports any refusal itself.
    if _get_pending_program() is None:
        _print_next_step(budget)


def _get_pending_program() -> str | None:
    """Return the program whose first launch triggered `setup`, or None if it was run directly."""
    program: str | None = click.get_current_context().obj
    return program


def _validate_options(options: _SetupOptions, installation: Installation, is_first_setup: bool) -> None:
    """Raise `click.UsageError` if `options` conflict with each other or with an existing policy."""
    has_template_options = (options.model, options.daily_tokens, options.billing) != (None, None, None)
    if options.policy_file and has_template_options:
        raise click.UsageError("--policy cannot be combined with --model, --daily-tokens or --billing.")
    if has_template_options and not is_first_setup:
        raise click.UsageError(
            "A policy already exists, so --model, --daily-tokens and --billing do not apply. "
            f"Edit {installation.policy.path}, or pass --policy. "
            "`codex-api billing` switches the mode."
        )
    if options.evidence is not None and options.probe:
        raise click.UsageError("Pass --evidence or --probe, not both.")
    if options.evidence is not None and not options.evidence.strip():
        raise click.UsageError("--evidence is empty. State where you saw that use is free.")


def _prompt_to_fix_sbx_settings() -> None:
    """Offer to fix each Docker Sandboxes setting that blocks a launch.

    These settings are machine-wide, so only an interactive confirmation changes one; `--yes` never does.
    """
    try:
        unsafe_settings = find_unsafe_sbx_settings()
    except SandboxError:
        return  # The diagnostics that `setup` prints next report the cause.
    for setting in unsafe_settings:
        if setting.fix_commands:
            print(f"{setting.description} {setting.next_step}")
            if confirm_optional("Make that change to this machine's Docker Sandboxes?"):
                setting.apply_fix()


def _choose_project(installation: Installation, requested_directory: Path | None, skip_prompts: bool) -> Path:
    """Return the validated `requested_directory`.

    If it is None, prompt for a directory, or use the current one if `skip_prompts` is true.
    """
    if requested_directory or skip_prompts:
        return installation.projects.validate_path(requested_directory or ".")

    def validate(text: str) -> Path:
        try:
            return installation.projects.validate_path(text.strip())
        except SandboxError as error:
            raise click.BadParameter(error.message) from error

    try:
        default_directory = str(validate("."))
    except click.BadParameter:
        default_directory = None
    return Path(prompt_user("Project directory", "--project", default=default_directory, value_proc=validate))


def _choose_policy(installation: Installation, options: _SetupOptions, is_first_setup: bool) -> PolicyReview:
    """Return a review of the policy to apply, with any dollar limits and download hosts added.

    The policy comes from `--policy`, or else the active file, or else the template.
    """
    daily_usd = options.daily_usd
    if options.policy_file or not is_first_setup:
        draft = Draft(installation, installation.policy.review(options.policy_file))
    else:
        draft = _create_draft_from_template(installation, options)
        policy = draft.review.policy
        should_prompt = policy.billing == "metered" and not (options.yes or daily_usd or options.monthly_usd)
        if should_prompt and installation.get_suggested_prices(policy, policy.defaults.model):
            prompt = "Dollars a day, as a second limit (leave empty for none)"
            daily_usd = prompt_optional(prompt, validate_usd)
    if daily_usd or options.monthly_usd:
        draft.set_spending(daily_usd=daily_usd, monthly_usd=options.monthly_usd)
    draft.choose_downloads(options.downloads, print_warning)
    return draft.review


def _create_draft_from_template(installation: Installation, options: _SetupOptions) -> Draft:
    """Create a policy draft from the template, prompting for the values that `options` omits."""
    model, daily_tokens, billing = options.model, options.daily_tokens, options.billing
    if not options.yes:
        agent = AGENTS.get(_get_pending_program() or "")
        default_model = agent.default_model if agent else TEMPLATE_MODEL
        model = model or prompt_user("Model", "--model", default=default_model).strip()
        if daily_tokens is None:
            print(f"Each step of a task is one request, of about {TYPICAL_REQUEST_TOKENS:,} tokens.")
            daily_tokens = prompt_user(
                "Tokens a day", "--daily-tokens", default=str(TEMPLATE_TOKENS), value_proc=parse_token_count
            )
        if billing is None:
            print("free-only sends nothing until you show that your use is free; metered accepts charges.")
            billing = prompt_user("Billing", "--billing", default="free-only", type=_BILLING_CHOICE)
    daily_tokens = TEMPLATE_TOKENS if daily_tokens is None else daily_tokens
    policy_text = template(
        model=model or TEMPLATE_MODEL, daily_tokens=daily_tokens, billing=billing or "free-only"
    )
    draft = Draft(installation, installation.policy.review(policy_text))
    draft.set_provider(draft.review.policy.defaults.model)
    return draft


def _print_prices(policy: Policy) -> None:
    priced_models = {
        name: model for name, model in policy.models.items() if model.input_usd_per_million is not None
    }
    if priced_models:
        expiry_text = f", until {valid_until}" if (valid_until := policy.spending.prices_valid_until) else ""
        print(f"\nPrices per million tokens{expiry_text}. Check them against the provider's page:")
    for name, model in priced_models.items():
        print(f"  {name}: ${model.input_usd_per_million} input, ${model.output_usd_per_million} output")


def _get_default_provider(policy: Policy) -> str:
    return policy.get_model(policy.defaults.model).provider


def _choose_keys(installation: Installation, options: _SetupOptions, provider: str) -> dict[str, str]:
    """Return new API keys by provider, from the key files or a prompt, without storing them."""
    key_files = {provider: options.key_file, _ADMIN_KEY_PROVIDER: options.admin_key_file}
    keys = {name: installation.keys.read_key_file(path, name) for name, path in key_files.items() if path}
    if not (options.key_file or options.yes or installation.keys.has(provider)):
        prompt = f"API key for {provider} (hidden; leave empty to add it later)"
        if key := _prompt_for_key(installation, provider, prompt):
            keys[provider] = key
    return keys


def _prompt_for_key(installation: Installation, provider: str, prompt: str) -> str | None:
    """Prompt for a valid key for `provider` with hidden input. Return None for empty input."""

    def validate(text: str) -> str:
        try:
            return installation.keys.parse_key(text, provider=provider)
        except Refused as error:
            raise click.BadParameter(error.message) from error

    return prompt_optional(prompt, validate, hide_input=True)


def _configure_billing(installation: Installation, options: _SetupOptions) -> None:
    """If free-only billing lacks evidence, attest, probe, switch to metered billing or defer.

    With an admin key, the Usage API is read first.

    The setup is already saved at this point, so after a failure only this step has to be repeated.
    """
    if Audit(installation).has_admin_key:
        try:
            Audit(installation).read()
        except Refused as error:
            print_warning(str(error))
    try:
        installation.billing.check_sending_allowed(installation.policy.approved())
        return
    except Refused as refusal:
        if refusal.code is not Code.FREE_USE_UNVERIFIED:
            return
    action = "probe" if options.probe else "verify" if options.evidence else "later" if options.yes else None
    if action is None:
        print(_BILLING_MENU)
        action_choice = click.Choice(["verify", "probe", "metered", "later"], case_sensitive=False)
        action = prompt_user("Which", "--yes", default="later", type=action_choice)
    if action == "verify":
        record_attestation(installation, options.evidence, skip_confirmation=options.yes)
    elif action == "metered":
        switch_billing_mode(installation, "metered", skip_confirmation=options.yes)
    elif action == "probe":
        prompt = "OpenAI admin key, to read the result with (hidden; leave empty to look yourself)"
        should_prompt = not (options.yes or installation.keys.has(_ADMIN_KEY_PROVIDER))
        if should_prompt and (key := _prompt_for_key(installation, _ADMIN_KEY_PROVIDER, prompt)):
            installation.keys.set(_ADMIN_KEY_PROVIDER, key)
        run_probe(installation, None, skip_confirmation=options.yes)


def _print_next_step(budget: Budget) -> None:
    """Print the command that starts the agent, or why `budget` would refuse its requests."""
    try:
        budget.check_ready()
    except Refused as refusal:
        print(f"Nothing can be sent yet. {refusal}")
    else:
        provider = _get_default_provider(budget.policy)
        agent_name = next(name for name, agent in AGENTS.items() if agent.provider == provider)
        command = "codex-api" if agent_name == "codex" else f"codex-api run -- {agent_name}"
        print(f"Ready: run `{command}` in the project.")
