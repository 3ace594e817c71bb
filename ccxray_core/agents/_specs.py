"""The table of supported agents.

The Herdr badge, the status line and both commands read it at start-up, so this module must not import attrs,
msgspec or the wire parser. To add an agent, add a row here and register a `LaunchableAgent` subclass.
"""

from typing import Final, Literal

from ..frozen_value import FrozenValue


class AgentSpec(FrozenValue):
    """The static properties of a supported agent CLI.

    Attributes:
        name: The agent's name in turns and options, which is also its command.
        display_name: The product's name, for use in prose.
        provider: The provider whose models the agent uses.
        default_model: The model that a new policy offers for the agent.
        npm_package: The npm package that installs the agent.
        home_variable: The environment variable that overrides the agent's configuration directory.
        home_directory_name: The name of the default configuration directory in the user's home directory.
        system_directory_name: The name of the agent's system-wide configuration directory in `/etc`.
        resume_argument: The subcommand or option that resumes the session whose id follows it.
        non_interactive_arguments: The subcommands and options that run the agent without its terminal
            interface.
    """

    name: str
    display_name: str
    provider: Literal["anthropic", "openai", "xai"]
    default_model: str
    npm_package: str
    home_variable: str
    home_directory_name: str
    system_directory_name: str
    resume_argument: str
    non_interactive_arguments: tuple[str, ...]


AGENTS: Final = {
    spec.name: spec
    for spec in (
        AgentSpec(
            name="claude",
            display_name="Claude Code",
            provider="anthropic",
            default_model="claude-sonnet-5-6",
            npm_package="@anthropic-ai/claude-code",
            home_variable="CLAUDE_CONFIG_DIR",
            home_directory_name=".claude",
            system_directory_name="claude-code",
            resume_argument="--resume",
            non_interactive_arguments=("-p", "--print"),
        ),
        AgentSpec(
            name="codex",
            display_name="Codex",
            provider="openai",
            default_model="gpt-6.1-sol",
            npm_package="@openai/codex",
            home_variable="CODEX_HOME",
            home_directory_name=".codex",
            system_directory_name="codex",
            resume_argument="resume",
            non_interactive_arguments=("exec", "e", "review"),
        ),
        AgentSpec(
            name="grok",
            display_name="Grok",
            provider="xai",
            default_model="grok-4.7",
            npm_package="@xai-official/grok",
            home_variable="GROK_HOME",
            home_directory_name=".grok",
            system_directory_name="grok",
            resume_argument="--resume",
            non_interactive_arguments=("-p", "--single"),
        ),
    )
}
"""The specification of each supported agent, by name, in display order."""
