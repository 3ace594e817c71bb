"""Registry of the supported agents, and their detection from request headers."""

from collections.abc import Mapping
from typing import Final

from ._agent import Agent, LaunchableAgent
from ._claude import Claude
from ._codex import Codex
from ._grok import Grok

LAUNCHABLE_AGENTS: Final[Mapping[str, LaunchableAgent]] = {
    agent.name: agent for agent in (Claude(), Codex(), Grok())
}
_GENERIC_AGENT: Final = Agent()


def detect_agent(headers: Mapping[str, str]) -> Agent:
    """Identify the agent that sent a request.

    Args:
        headers: The request headers, with names in lower case.

    Returns:
        The matching agent, or the generic `Agent` for any other client.
    """
    return next(
        (agent for agent in LAUNCHABLE_AGENTS.values() if agent.matches_headers(headers)), _GENERIC_AGENT
    )
