"""An end-to-end self-test of the sandbox on this machine, with the real Codex and a fake provider."""

import json
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import tomlkit

from ccxray_core.testing import FakeProvider, Step, run_shell
from ccxray_core.text import escape_for_display

from ..errors import Code, SandboxError
from ..policy import SandboxSettings, template
from ._budget import Budget
from ._sandbox import Sandbox

_CODEX_TIMEOUT_SECONDS = 120


@attrs.frozen
class ScratchEnvironment:
    """A temporary budget, provider and project, for a demonstration or a self-test.

    Attributes:
        budget: A metered budget whose provider is `provider`.
        provider: The running fake provider.
        project_directory: The project directory.
    """

    budget: Budget
    provider: FakeProvider
    project_directory: Path


@contextmanager
def create_scratch_environment(
    settings: SandboxSettings, files: dict[str, str], on_warning: Callable[[str], None] | None = None
) -> Iterator[ScratchEnvironment]:
    """Create a temporary budget, fake provider and project, which are removed when the context exits.

    Args:
        settings: The `[sandbox]` table to add to the metered template policy.
        files: The content of each file to create in the project, by file name.
        on_warning: Called with each of the budget's warnings. By default, they are logged.

    Yields:
        The budget, the running fake provider and the project directory.
    """
    # On macOS, some Docker engines can mount only paths under the home directory.
    parent_directory = None if sys.platform == "linux" else Path.home()
    with (
        tempfile.TemporaryDirectory(prefix="codex-api-", dir=parent_directory) as scratch_directory,
        FakeProvider(api_key=f"sk-{secrets.token_hex(8)}") as provider,
    ):
        project_directory = Path(scratch_directory, "project")
        project_directory.mkdir()
        for name, text in files.items():
            (project_directory / name).write_text(text)
        tables = {
            "providers": {"openai": {"base_url": provider.base_url}},
            "sandbox": attrs.asdict(settings, filter=lambda _field, value: value is not None),
        }
        policy_source = f"{template(billing='metered')}\n{tomlkit.dumps(tables)}"
        with Budget.create(
            Path(scratch_directory, "state"), policy_source, api_key=provider.api_key, on_notice=on_warning
        ) as budget:
            yield ScratchEnvironment(budget, provider, project_directory)


def run_sandbox_self_test(
    backend_name: str, settings: SandboxSettings, progress: Callable[[str], None]
) -> str:
    """Have Codex run a command in a sandboxed scratch project, and verify the result.

    Args:
        backend_name: The back end to test, or `"auto"`.
        settings: The policy's `[sandbox]` table.
        progress: Called with each progress message of an image build.

    Returns:
        The name of the back end that was used.

    Raises:
        SandboxError: The sandbox or Codex failed, the edit did not reach the project, the masked file or the
            key was readable, or the ledger differs from the fake provider's bill.
    """
    canary = secrets.token_hex(8)
    with create_scratch_environment(settings, {".env": f"SECRET={canary}\n"}) as scratch:
        budget, provider, project_directory = scratch.budget, scratch.provider, scratch.project_directory
        provider.play([Step([run_shell("cat .env; env; echo proven > proof.txt")])])
        with Sandbox(project_directory, budget=budget, backend=backend_name, progress=progress) as sandbox:
            completed_process = sandbox.run(
                ["codex", "exec", "Prove it."], capture_output=True, text=True, timeout=_CODEX_TIMEOUT_SECONDS
            )
        request_bodies = json.dumps([request.body for request in provider.received])
        last_stderr_line = completed_process.stderr.strip().rpartition("\n")[2]
        failure_conditions = {
            f"Codex failed ({escape_for_display(last_stderr_line)})": completed_process.returncode != 0,
            "the agent's edit did not reach the project": not (project_directory / "proof.txt").exists(),
            "a secret was readable": canary in request_bodies or str(provider.api_key) in request_bodies,
            "the ledger and the bill differ": budget.usage().pools[0].settled != provider.billed_tokens(),
        }
    for description, has_failed in failure_conditions.items():
        if has_failed:
            raise SandboxError(Code.SANDBOX_FAILED, f"The sandbox failed its self-test: {description}.")
    return sandbox.backend
