"""The back end, project protection, host services and environment variables of one sandbox launch."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Final
lazy import subprocess

lazy import httpx

from ccxray_core.text import escape_for_display

from .. import downloads
from ..installation import LaunchHandle
from ..protection import Hazard, block_new_imports, create_placeholders, find_new_hazards, is_secret_file
from ..sandbox import (
    TIMEOUT_EXIT_STATUS,
    ChannelHandler,
    SandboxConnection,
    TunnelService,
    choose_backend,
    create_sandbox_spec,
    get_python_prefixes,
    layout,
    open_sandbox,
)
from ._budget import Budget
lazy from ..tools import Resolver

# These modules need the `sandbox` extra. They are lazy so that `choose_backend` can report its absence.
lazy from ._host_services import HostServices
lazy from ._host_tools import HostTools

_MAX_LISTED_PATHS: Final = 5
# Chromium's own sandbox is disabled, because it cannot start inside this one.
_PLAYWRIGHT_VARIABLES: Final = {
    "PLAYWRIGHT_MCP_BROWSER": "chromium",
    "PLAYWRIGHT_MCP_EXECUTABLE_PATH": "/usr/bin/chromium",
    "PLAYWRIGHT_MCP_SANDBOX": "false",
}
# Without this variable, node-gyp tries to download the Node headers that the image already contains.
_IMAGE_VARIABLES: Final = {"npm_package_config_node_gyp_nodedir": layout.RUNTIMES}

type Runner = Callable[..., subprocess.CompletedProcess[Any]]
"""The signature of `Sandbox.run`."""


class SandboxEnvironment:
    """Prepares and runs the sandbox of one launch.

    The constructor runs the slow steps (back end setup and the project scan) synchronously, so that Ctrl+C
    can interrupt them. Afterwards, call `open` once, or call `close`.
    """

    def __init__(
        self,
        project_directory: Path,
        budget: Budget,
        *,
        backend: str,
        agents: Iterable[str],
        progress: Callable[[str], None],
        download_client: httpx.AsyncClient | None,
        resolver: Resolver | None,
    ) -> None:
        self._project_directory, self._budget = project_directory, budget
        self._download_client, self._resolver = download_client, resolver
        installation, settings = budget.installation, budget.policy.sandbox
        self.backend = choose_backend(backend, settings, agents)
        self.backend.prepare(progress)
        installation.projects.get_checkpoint_store(project_directory).require_no_interrupted_restore()
        self.secrets = installation.projects.create_secret_registry(project_directory)
        try:
            self.protection = installation.projects.scan_project(
                project_directory, git_commits=settings.git_commits, on_directory=self.secrets.watch_directory
            )
            self.secrets.start(self.protection)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop watching the project for secret files. Afterwards, redaction raises `Refused`."""
        self.secrets.close()

    @asynccontextmanager
    async def open(
        self,
        launch: LaunchHandle,
        services: Mapping[TunnelService, ChannelHandler],
        on_warning: Callable[[str], None],
    ) -> AsyncIterator[SandboxConnection]:
        """Start the sandbox and its host services, and yield the connection to it.

        Args:
            launch: The launch. Agent configuration and skills are mounted from its scratch directory.
            services: The caller's tunnel services, in addition to downloads and tools.
            on_warning: Called with each warning.
        """
        projects = self._budget.installation.projects
        shadow_store = projects.get_shadow_store(self._project_directory)
        async with AsyncExitStack() as stack:
            stack.callback(self.close)
            stack.enter_context(block_new_imports(self._project_directory, get_python_prefixes()))
            stack.enter_context(shadow_store.adopt_installs_on_exit(self.protection, on_warning))
            stack.enter_context(create_placeholders(self._project_directory, self.protection))
            host_services = HostServices(self._budget, self.secrets, on_warning, self._download_client)
            stack.push_async_callback(host_services.aclose)
            spec = create_sandbox_spec(
                launch.id,
                self._project_directory,
                self.protection,
                agent_home=projects.get_agent_home(self._project_directory),
                get_shadow_directory=shadow_store.get_shadow_directory,
                scratch_directory=launch.scratch_directory,
                private_directories=projects.list_private_directories(),
                extra_files={layout.CA_FILE: host_services.certificate_authority.certificate},
            )
            services = {
                TunnelService.TOOLS: HostTools(self._budget, self.secrets, self._resolver).serve_call,
                TunnelService.DOWNLOADS: host_services.serve_downloads,
                **services,
            }
            connection = await stack.enter_async_context(
                open_sandbox(self.backend, spec, self.protection, services)
            )
            await stack.enter_async_context(host_services.run_in_background(connection))
            yield connection

    def build_variables(self) -> dict[str, str]:
        """Return the environment variables of every command, except those for the gateway."""
        return {
            "PATH": layout.PATH,
            "HOME": layout.HOME,
            "USER": "agent",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "npm_config_prefix": layout.USER_INSTALL_PREFIX,
            **({} if self.backend.name == "bubblewrap" else _IMAGE_VARIABLES),
            **_PLAYWRIGHT_VARIABLES,
            **downloads.build_proxy_environment(self._budget.policy.downloads),
            **self._budget.policy.sandbox.env,
            layout.INSIDE_VARIABLE: "1",
            layout.PROJECT_VARIABLE: str(self._project_directory),
        }

    def find_suspicious_changes(self) -> list[Hazard]:
        """Return the suspicious changes to the project since it was scanned."""
        return find_new_hazards(self._project_directory, self.protection)

    def iter_warnings(self, run_command: Runner) -> Iterator[str]:
        """Yield the warnings to show at startup, using `run_command` for checks inside the sandbox."""
        masked_paths = self.protection.masked_files + self.protection.masked_folders
        if masked_paths:
            yield f"These read as empty to the agent: {self._format_paths(masked_paths)}"
        if path_entries := self.protection.path_directories:
            yield f"These are read-only, as they are on your PATH: {self._format_paths(path_entries)}"
        if exposed_paths := self._format_writable_case_variants(run_command):
            yield (
                "The file system is case-insensitive, so the agent can open protected paths as "
                f"{escape_for_display(exposed_paths, 400)}. "
                "Keys and passwords are still redacted, and changed settings are listed at the end."
            )
        repository_root = next(
            (parent for parent in self._project_directory.parents if os.path.lexists(parent / ".git")), None
        )
        if repository_root and self._project_directory / ".git" in self.protection.placeholders:
            yield (
                f"The agent has no git, as the repository in {escape_for_display(repository_root, 400)} "
                "is outside the project. To enable git, start in that directory."
            )
        if (secret_paths := self.find_secrets_in_git_history(run_command)) is None:
            yield "Git's history is too long to check for secret files. The agent can read all of it."
        elif secret_paths:
            formatted_paths = escape_for_display(", ".join(secret_paths), 400)
            yield (
                f"Git's history holds {formatted_paths}, which the agent can read there. "
                "Rotate any key in it."
            )

    def _format_paths(self, paths: Sequence[Path]) -> str:
        """Format the first `_MAX_LISTED_PATHS` of `paths` relative to the project, and count the rest."""
        formatted_paths = ", ".join(
            str(path.relative_to(self._project_directory)) for path in paths[:_MAX_LISTED_PATHS]
        )
        overflow_suffix = (
            f" and {len(paths) - _MAX_LISTED_PATHS:,} more" if len(paths) > _MAX_LISTED_PATHS else ""
        )
        return escape_for_display(formatted_paths, 400) + overflow_suffix

    def _format_writable_case_variants(self, run_command: Runner) -> str:
        """Join the first `_MAX_LISTED_PATHS` writable case variants of protected paths; `""` if none."""
        if not (case_variants := [str(path) for path in self.protection.case_variants]):
            return ""
        script = 'for path; do test ! -w "$path" || echo "${path#"$PWD"/}"; done'
        completed_process = run_command(
            ["sh", "-c", script, "sh", *case_variants], capture_output=True, text=True
        )
        return ", ".join(completed_process.stdout.splitlines()[:_MAX_LISTED_PATHS])

    def find_secrets_in_git_history(self, run_command: Runner) -> list[str] | None:
        """Return the masked or secret-named files that any commit added, running git in the sandbox.

        Returns:
            The sorted relative paths, or `None` if `git log` timed out before it found any.
        """
        if self._project_directory / ".git" in self.protection.placeholders:
            return []
        masked_paths = {
            str(path.relative_to(self._project_directory)) for path in self.protection.masked_files
        }
        pathspecs = [":(icase)*.env*", ":(icase)*.pem", ":(icase)*.key", "*id_*"]
        pathspecs += (f":(literal){name}" for name in masked_paths)
        log_command = "timeout 1 git log --all --format= --name-only --no-renames --diff-filter=A -z --"
        completed_process = run_command([*log_command.split(), *pathspecs], capture_output=True, text=True)
        committed_paths = set(completed_process.stdout.split("\0"))
        unmasked_paths = self._budget.installation.projects.list_unmasked_paths(self._project_directory)
        secret_named_paths = {
            name
            for name in committed_paths
            if is_secret_file(name) and self._project_directory / name not in unmasked_paths
        }
        secret_paths = sorted(secret_named_paths | (committed_paths & masked_paths))
        return secret_paths if secret_paths or completed_process.returncode != TIMEOUT_EXIT_STATUS else None
