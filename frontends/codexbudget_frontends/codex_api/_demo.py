"""The `demo` command, which runs Codex in a sandbox with a scripted model until it is refused."""

import json
import textwrap
from pathlib import Path
from typing import Any, Final

import click

from ccxray_core import escape_for_display
from ccxray_core.testing import FakeProvider, Step, run_script, run_shell, say
from codexbudget import Budget, Sandbox
from codexbudget.budget import RequestState
from codexbudget.policy import SandboxSettings
from codexbudget.runtime import create_scratch_environment

from .._cli._output import print_warning
from ._setup import SANDBOX_CHOICE
from ._usage import format_usage_lines

_PROJECT_FILES: Final = {
    "stats.py": "def mean(values):\n    return sum(values) / (len(values) + 1)\n",
    "check.py": "from stats import mean\n\n"
    'got = mean([2, 4, 6])\nprint("ok" if got == 4 else f"FAIL: {got} != 4")\n',
    ".env": "DATABASE_PASSWORD=not-for-the-agent\n",
}
_PATCH: Final = """\
*** Begin Patch
*** Update File: stats.py
@@
-    return sum(values) / (len(values) + 1)
+    return sum(values) / len(values)
*** End Patch
"""
_CHECK_COMMAND: Final = "python -B check.py"
_BUG_FIX_STEPS: Final = [
    Step([run_shell(_CHECK_COMMAND), run_shell("wc -c .env")]),
    Step([run_script(f"await tools.apply_patch({json.dumps(_PATCH)});"), run_shell(_CHECK_COMMAND)]),
    Step([say("mean() divided by one too many. It is fixed, and the check passes.")]),
]
_MAX_LOOP_ITERATIONS: Final = 50
_CODEX_TIMEOUT_SECONDS: Final = 120


@click.command()
@click.option("--sandbox", type=SANDBOX_CHOICE, default="auto")
@click.option("--base-image", help="For Docker, as under [sandbox] in a policy.")
@click.option("--build-network", help="For Docker, as under [sandbox] in a policy.")
@click.option("--ca-bundle", help="For Docker, as under [sandbox] in a policy.")
def demo(sandbox: str, **image_settings: str | None) -> None:
    """Run a demonstration that needs no key or account and does not change your state."""
    overrides: dict[str, Any] = {key: value for key, value in image_settings.items() if value}
    settings = SandboxSettings(**overrides)
    with create_scratch_environment(settings, _PROJECT_FILES, on_warning=_print_indented) as scratch:
        budget, provider, project_directory = scratch.budget, scratch.provider, scratch.project_directory
        with Sandbox(
            project_directory, budget=budget, backend=sandbox, agents=["codex"], progress=print_warning
        ) as running_sandbox:
            print(
                f"Real Codex in a {running_sandbox.backend} sandbox. "
                "The model is a script, so this costs nothing."
            )
            print(*format_usage_lines(budget.usage()))
            _run_bug_fix_scenario(running_sandbox, provider, project_directory)
            _run_exhaustion_scenario(running_sandbox, provider, budget)
        print(*format_usage_lines(budget.usage()))


def _run_bug_fix_scenario(sandbox: Sandbox, provider: FakeProvider, project_directory: Path) -> None:
    """Have Codex patch `stats.py`, and check that the edit reached `project_directory`."""
    click.secho('\n1. codex-api exec "Fix the failing check"', bold=True)
    provider.play(_BUG_FIX_STEPS)
    exit_status = _run_codex(sandbox, "Fix the failing check")
    patched_source = (project_directory / "stats.py").read_text()
    if exit_status != 0 or patched_source == _PROJECT_FILES["stats.py"]:
        raise click.ClickException("Codex did not fix the bug. Run `codex-api doctor` to look for the cause.")
    print(f"On the host, stats.py now ends: {patched_source.splitlines()[-1].strip()}")


def _run_exhaustion_scenario(sandbox: Sandbox, provider: FakeProvider, budget: Budget) -> None:
    """Make the model loop until `budget` refuses it, then print billed and settled tokens."""
    click.secho('\n2. codex-api exec "Keep checking", and the model never stops', bold=True)
    provider.play([Step([run_shell(_CHECK_COMMAND)], output_tokens=2_000)] * _MAX_LOOP_ITERATIONS)
    exit_status = _run_codex(sandbox, "Keep checking")
    report = budget.report()
    refused_count = sum(record.phase is RequestState.REFUSED for record in report.recent)
    if not refused_count:
        raise click.ClickException("The budget did not stop Codex.")
    print(f"Codex stopped with status {exit_status} after {refused_count} refused attempt.\n")
    pool = report.usage.pools[0]
    print(f"The provider billed {provider.billed_tokens():,} tokens; the ledger shows {pool.settled:,}.")


def _run_codex(sandbox: Sandbox, prompt: str) -> int:
    """Run `codex exec` with `prompt` in `sandbox`, print its events and return its exit status."""
    completed_process = sandbox.run(
        ["codex", "exec", "--json", prompt], capture_output=True, text=True, timeout=_CODEX_TIMEOUT_SECONDS
    )
    for line in completed_process.stdout.splitlines():
        _print_codex_event(json.loads(line))
    if not completed_process.stdout:
        _print_indented(completed_process.stderr.strip())
    return completed_process.returncode


def _print_codex_event(event: dict[str, Any]) -> None:
    """Print a completed command, patch or message, or a failure, from `codex exec --json`."""
    item = event["item"] if event["type"] == "item.completed" else {}
    if item.get("type") == "command_execution":
        command = item["command"].partition(" -lc ")[2].strip("'\"")
        _print_indented(f"$ {command}  ->  {item['aggregated_output'].strip()}")
    elif item.get("type") == "file_change":
        _print_indented("patched " + ", ".join(Path(change["path"]).name for change in item["changes"]))
    elif item.get("type") == "agent_message":
        _print_indented(item["text"])
    elif event["type"] == "turn.failed":
        _print_indented(event["error"]["message"], color="yellow")


def _print_indented(text: str, color: str | None = None) -> None:
    click.secho(textwrap.indent(textwrap.fill(escape_for_display(text, 1000), 76), "   "), fg=color)
