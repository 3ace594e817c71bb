"""The `run` command, which runs an agent or program under the budget. Codex launches use it too."""

import difflib
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ccxray_core import escape_for_display, pluralize
from ccxray_core.agents import AGENTS
from codexbudget import Budget, BudgetError, Code, Installation, RunLimits, Sandbox, SandboxError
from codexbudget.runtime import HostCommand

from .._cli._app import run_click_command
from .._cli._output import print_warning
from ._options import add_run_limit_options, record_option
from ._prompts import can_prompt, require_confirmation
from ._protect import warn_of_suspicious_changes
from ._usage import format_usage_lines, get_reconcile_hint
lazy from ._setup import setup

_APPROVE_PROJECT_FLAG = "--approve-project"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--no-sandbox", is_flag=True, help="Run on the host, with access to all your files.")
@add_run_limit_options
@record_option
@click.option(_APPROVE_PROJECT_FLAG, is_flag=True, help="Approve a new directory without prompting.")
@click.argument("command", nargs=-1, required=True)
def run(
    command: Sequence[str], no_sandbox: bool, record: bool, approve_project: bool, limits: RunLimits
) -> int:
    """Run claude, grok, codex or any program under the budget.

    \b
      codex-api run -- claude
      codex-api run --max-usd 2 -- grok -p "Fix the tests"
      codex-api run --no-sandbox -- python agent.py
    """
    program = Path(command[0]).name
    installation = _ensure_setup(program)
    # A warning would corrupt a full-screen interface, so warnings are deferred until the agent exits.
    is_full_screen = (
        program in AGENTS
        and sys.stdout.isatty()
        and set(command).isdisjoint(AGENTS[program].non_interactive_arguments)
    )
    deferred_warnings: list[str] = []
    budget = Budget(installation, on_notice=deferred_warnings.append if is_full_screen else print_warning)
    if not no_sandbox:
        working_directory = installation.projects.validate_path(".")
        project_directory = _resolve_project(installation, working_directory, approve_project)
    _print_launch_warnings(budget, command, no_sandbox)
    gateway: Sandbox | HostCommand
    try:
        if no_sandbox:
            with HostCommand(command, budget=budget, record=record, limits=limits) as gateway:
                exit_status = gateway.attach()
        else:
            agents = [program] if command[0] in AGENTS else []
            with Sandbox(
                project_directory,
                budget=budget,
                agents=agents,
                progress=print_warning,
                record=record,
                limits=limits,
            ) as gateway:
                for warning in gateway.warnings():
                    print_warning(warning)
                exit_status = gateway.attach(command, cwd=working_directory)
            warn_of_suspicious_changes(gateway)
    finally:
        for deferred_warning in deferred_warnings:
            print_warning(deferred_warning)
    if is_full_screen and exit_status == 0 and not no_sandbox:
        print_warning(f"Sessions are kept in the sandbox: continue with {_format_resume_hint(program)}.")
    try:
        for line in format_usage_lines(gateway.usage()):
            print_warning(line)
    except BudgetError as error:
        print_warning(str(error))
    return exit_status


def _format_resume_hint(agent: str) -> str:
    """Return the command that continues the last sandboxed session of `agent`."""
    if agent == "codex":
        return "`codex-api resume`, not `codex resume`"
    return f"`codex-api run -- {agent} --continue`"


def _ensure_setup(program: str) -> Installation:
    """Return the installation, first running `setup` if it has no policy and stdin is a terminal."""
    installation = Installation()
    if not installation.policy.exists() and can_prompt():
        print("codex-api is not set up yet. A few questions first.\n")
        setup.main([], "codex-api setup", standalone_mode=False, obj=program)
    return installation


def _print_launch_warnings(budget: Budget, argv: Sequence[str], no_sandbox: bool) -> None:
    """Warn about who is billed for `argv`, a missing sandbox and any uncertain holds.

    Raises:
        Refused: The command could not send any request.
    """
    model = budget.select_initial_model(argv)
    provider = budget.policy.get_model(model).provider
    billing_source = f"your {provider} API key" if Path(argv[0]).name in AGENTS else "your API keys"
    billing_source = "the team's budget" if budget.installation.membership else billing_source
    print_warning(f"Requests are billed to {billing_source}, not to a subscription.")
    if no_sandbox:
        print_warning(
            "There is no sandbox: the command can read your files and stored keys, and access the network."
        )
    if holds := budget.report(0).uncertain:
        held_tokens = sum(hold.held_tokens for hold in holds)
        next_step = get_reconcile_hint(budget.installation)
        print_warning(
            f"The budget still counts {pluralize(len(holds), 'open hold')} "
            f"of {held_tokens:,} tokens: {next_step}."
        )


def _resolve_project(
    installation: Installation, working_directory: Path, approve_without_prompt: bool
) -> Path:
    """Return the approved project that contains `working_directory`, or else approve that directory.

    Approval needs `approve_without_prompt` or the user's confirmation on a terminal.
    """
    try:
        return installation.projects.find_enclosing_project(working_directory)
    except SandboxError as error:
        if error.code is not Code.PROJECT_NOT_APPROVED or not (approve_without_prompt or can_prompt()):
            raise
    if not approve_without_prompt:
        directory_text = escape_for_display(working_directory, 4096)
        require_confirmation(
            f"Let the agent read, change and delete everything in {directory_text}?", _APPROVE_PROJECT_FLAG
        )
    return installation.projects.approve(working_directory)


_RUN_OPTIONS = {
    name: option for option in run.params if isinstance(option, click.Option) for name in option.opts
}
_MIN_TYPO_SIMILARITY = 0.75
_CODEX_COMMANDS = ("exec", "e", "review", "resume", "fork", "apply", "delete", "debug", "update", "queue")


def launch_codex(argv: list[str], command_names: Sequence[str]) -> int:
    """Invoke the `run` command for Codex with `argv` and return its exit status.

    `command_names` is used to detect a mistyped command.
    """
    return run_click_command(run, _build_run_arguments(argv, command_names), "codex-api run")


def _build_run_arguments(argv: list[str], command_names: Sequence[str]) -> list[str]:
    """Convert the arguments of a bare `codex-api` to those of `codex-api run`.

    Leading options of `run` apply to the launch, and the remaining arguments go to Codex, unless the first of
    them is `run` itself.
    """
    index = 0
    while index < len(argv) and (option := _RUN_OPTIONS.get(argv[index].partition("=")[0])):
        index += 1 if option.is_flag or "=" in argv[index] else 2
    if index > len(argv):
        raise click.UsageError(f"{argv[-1]} needs a value.")
    run_options, agent_arguments = argv[:index], argv[index:]
    if agent_arguments[:1] == ["run"]:
        return [*run_options, *agent_arguments[1:]]
    _reject_mistyped_command(agent_arguments, command_names)
    return [*run_options, "--", "codex", *agent_arguments]


def _reject_mistyped_command(argv: list[str], command_names: Sequence[str]) -> None:
    """Raise `click.UsageError` if `argv[0]` resembles one of `command_names` or a Codex command.

    Codex would treat a mistyped command as a prompt and spend tokens on it.
    """
    if argv and argv[0].isalpha() and argv[0] not in _CODEX_COMMANDS:
        candidate = "usage" if argv[0] == "status" else argv[0].lower()
        if close_matches := difflib.get_close_matches(
            candidate, [*command_names, *_CODEX_COMMANDS], n=1, cutoff=_MIN_TYPO_SIMILARITY
        ):
            raise click.UsageError(
                f"There is no command {argv[0]!r}. Did you mean {close_matches[0]}? "
                "To use it as a prompt, put -- first."
            )
