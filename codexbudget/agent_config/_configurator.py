"""The lookup of the module that configures an agent. Each agent in `AGENTS` has one, named `_NAME`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from ccxray_core.agents import AGENTS

from ._context import AgentConfig, GuestShell, HostAgentContext, SandboxAgentContext


class AgentConfigurator(Protocol):
    """The functions that each agent's module defines."""

    async def configure_in_sandbox(
        self, context: SandboxAgentContext, arguments: Sequence[str], shell: GuestShell
    ) -> AgentConfig:
        """Build the configuration for the user's `arguments`, running any setup script in `shell`."""

    def configure_on_host(self, context: HostAgentContext) -> AgentConfig:
        """Build the configuration for a launch with no sandbox."""


def find_configurator(program_name: str) -> AgentConfigurator | None:
    """Return the module that configures `program_name`, or `None` if it is not a supported agent."""
    if program_name not in AGENTS:
        return None
    return cast("AgentConfigurator", import_module(f"._{program_name}", __package__))
