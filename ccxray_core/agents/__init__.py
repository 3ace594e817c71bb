"""Agent-specific behaviour: launching each CLI, detecting it, parsing its traffic and rejecting requests."""

lazy from ._agent import Agent as Agent, LaunchableAgent as LaunchableAgent, RequestOrigin as RequestOrigin
lazy from ._claude import Claude as Claude
lazy from ._codex import CODEX_PURPOSE_BY_THREAD_SOURCE as CODEX_PURPOSE_BY_THREAD_SOURCE, Codex as Codex
lazy from ._grok import Grok as Grok
lazy from ._launch_plan import LaunchPlan as LaunchPlan, LaunchRequest as LaunchRequest, Route as Route
lazy from ._models import is_short_context_model as is_short_context_model
lazy from ._observer import Observer
lazy from ._registry import LAUNCHABLE_AGENTS as LAUNCHABLE_AGENTS, detect_agent as detect_agent
lazy from ._specs import AGENTS, AgentSpec

__all__ = ["AGENTS", "AgentSpec", "Observer"]
