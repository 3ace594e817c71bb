"""The inputs and the result of configuring an agent."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import attrs

from ccxray_core.agents import LaunchRequest
from ccxray_core.filesystem import write_atomically

from ..errors import Code, Refused
from ..policy import Policy
from ..sandbox import layout
from ..skills import Skill
from ._context_sizing import compute_compaction_threshold

_CLIENT_TIMEOUT_MARGIN_SECONDS = 90


@attrs.frozen(kw_only=True)
class AgentContext:
    """The policy and the gateway for which an agent is configured.

    Attributes:
        policy: The approved policy.
        url: The gateway's origin, as the agent reaches it.
        token: The gateway's token, which the agent sends as its API key.
    """

    policy: Policy
    url: str
    token: str = attrs.field(repr=False)

    @property
    def base_url(self) -> str:
        """The base URL for OpenAI-compatible clients: `url` followed by `/v1`."""
        return f"{self.url}/v1"

    @property
    def client_timeout_seconds(self) -> int:
        """The agent's request timeout: longer than the gateway's, whose error names the cause."""
        return (
            self.policy.deadline_seconds
            + self.policy.defaults.max_wait_seconds
            + _CLIENT_TIMEOUT_MARGIN_SECONDS
        )

    def get_compaction_threshold(self, model: str, default_context_window: int) -> int:
        """Compute the context size at which the agent should compact its conversation.

        Args:
            model: The model's name.
            default_context_window: The window in tokens to assume if the policy sets none for `model`.

        Returns:
            The threshold in tokens.
        """
        return compute_compaction_threshold(
            self.policy, model, self.policy.get_model(model).context_window or default_context_window
        )


@attrs.frozen(kw_only=True)
class HostAgentContext(AgentContext):
    """The context of an agent that runs on the host, with the user's own settings and no sandbox.

    Attributes:
        launch_request: The user's arguments, environment and working directory.
        config_directory: The private directory to which `AgentConfig.files` are written.
        query_agent: Runs the agent with the given arguments and additional environment variables, and returns
            its stdout, which is empty if it cannot run.
    """

    launch_request: LaunchRequest = attrs.field(repr=False)
    config_directory: str
    query_agent: Callable[[Sequence[str], Mapping[str, str]], bytes] = attrs.field(repr=False)


class GuestShell(Protocol):
    """Runs an agent's setup scripts inside the sandbox.

    The agent can create symlinks in its home directory, so only the guest may read and write files there.
    """

    async def run_script(self, script: str) -> bytes:
        """Run `script` with `/bin/sh` and return its stdout, ignoring its exit status."""

    async def run_script_once(self, script: str) -> bytes:
        """Return the result of `run_script`, which is cached for the lifetime of the `Sandbox`."""


@attrs.frozen(kw_only=True)
class SandboxAgentContext(AgentContext):
    """The context of an agent in a sandbox, where settings are system-wide and approval prompts are off.

    Attributes:
        project_directory: The project's real path.
        skills: The approved skills, which are mounted at `layout.SKILLS`.
    """

    project_directory: Path
    skills: Sequence[Skill]

    @property
    def instructions(self) -> str:
        """The prompt text that describes the output filter and lists the approved skills."""
        lines = ["Run a command with long output as `codex-api output run -- COMMAND`."]
        if self.skills:
            lines.append("Approved skills. Read a skill's file when the user names it or the task fits:")
            lines += (
                f"- {layout.SKILLS}/{skill.name}/SKILL.md: {skill.description}" for skill in self.skills
            )
        return "\n".join(lines)

    @property
    def mcp_server(self) -> Mapping[str, object]:
        """The agent's configuration entry for the reviewed MCP server."""
        return {"command": layout.MCP_SERVER, "env": {layout.PROJECT_VARIABLE: str(self.project_directory)}}


@attrs.frozen(kw_only=True)
class AgentConfig:
    """The arguments, environment variables and files that configure one agent.

    Attributes:
        arguments: The complete arguments, without the program name.
        environment: The variables to add or override.
        files: The content of each file in the agent's configuration directory, by file name.
    """

    arguments: Sequence[str]
    environment: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    files: Mapping[str, str] = attrs.field(factory=dict, repr=False)

    def write_files(self, config_directory: Path) -> None:
        """Write each of `files` atomically, so that a running agent never reads a partial file.

        Args:
            config_directory: The existing directory to write to.
        """
        for name, text in self.files.items():
            # A container's user may differ from the host's. The parent directory is owner-only.
            write_atomically(config_directory / name, text.encode(), mode=0o644)


def list_agent_models(policy: Policy, provider: str) -> list[str]:
    """Return the policy's non-embedding models from `provider`, with the default model first.

    Raises:
        Refused: The policy has no such model.
    """
    names = [
        name
        for name, model in policy.models.items()
        if model.provider == provider and "embedding" not in name
    ]
    if not names:
        raise Refused(
            Code.MODEL_NOT_ALLOWED,
            f"The policy has no model from {provider}.",
            f'Add one with provider = "{provider}", and run `codex-api policy apply FILE`.',
        )
    return sorted(names, key=lambda name: name != policy.defaults.model)
