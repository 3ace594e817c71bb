"""Configuration of each agent CLI to comply with the policy.

The gate enforces the policy in any case. This configuration only avoids requests that the gate would refuse.
"""

lazy from ._configurator import find_configurator as find_configurator
lazy from ._context import (
    AgentConfig as AgentConfig,
    AgentContext as AgentContext,
    HostAgentContext as HostAgentContext,
    SandboxAgentContext as SandboxAgentContext,
    list_agent_models as list_agent_models,
)
lazy from ._environment import (
    build_gateway_variables as build_gateway_variables,
    remove_provider_variables as remove_provider_variables,
)
