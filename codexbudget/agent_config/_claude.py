"""Configuration of Claude Code to comply with the policy."""

import json
import posixpath
import shlex
from collections.abc import Sequence
from typing import Any, Final

from ccxray_core.agents import Claude

from ..errors import BudgetError, Code
from ._context import (
    AgentConfig,
    AgentContext,
    GuestShell,
    HostAgentContext,
    SandboxAgentContext,
    list_agent_models,
)

_MODEL_FAMILIES: Final = ("fable", "opus", "sonnet", "haiku")
_EFFORT_LEVELS: Final = ("low", "medium", "high", "xhigh", "max")
_DEFAULT_CONTEXT_WINDOW: Final = 1_000_000
_MIN_COMPACTION_WINDOW: Final = 100_000
_ENABLED_VARIABLES: Final = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"),
    # These disable resent requests, fallback to another model, the costlier fast mode and title requests.
    *("CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK", "CLAUDE_CODE_NO_MODEL_FALLBACK"),
    *("CLAUDE_CODE_DISABLE_FAST_MODE", "CLAUDE_CODE_DISABLE_TERMINAL_TITLE"),
    "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP",
)
# The user's settings could use these variables to select another endpoint or credential.
_CLEARED_VARIABLES: Final = (
    *(
        f"CLAUDE_CODE_USE_{provider}"
        for provider in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "GATEWAY")
    ),
    *("ANTHROPIC_API_KEY", "ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_OAUTH_TOKEN"),
)


async def configure_in_sandbox(
    context: SandboxAgentContext, arguments: Sequence[str], shell: GuestShell
) -> AgentConfig:
    """Build the managed settings that restrict Claude Code in a sandbox and disable its prompts.

    This also creates `~/.claude.json` in the guest if it is missing, to skip onboarding.
    """
    await shell.run_script(_build_onboarding_script(context))
    settings = _build_settings(context)
    settings["permissions"] |= {
        "defaultMode": "bypassPermissions",
        "deny": ["WebSearch", "WebFetch", "Skill"],
    }
    settings |= {"skipDangerousModePermissionPrompt": True, "disableAllHooks": True}
    files = {
        "managed-settings.json": json.dumps(settings),
        # When this file exists, Claude Code starts no other MCP server.
        "managed-mcp.json": json.dumps({"mcpServers": {"reviewed": context.mcp_server}}),
        "CLAUDE.md": context.instructions,
    }
    # Without `IS_SANDBOX`, Claude Code does not bypass its permission prompts when it runs as root.
    return AgentConfig(arguments=arguments, environment={**settings["env"], "IS_SANDBOX": "1"}, files=files)


def _build_onboarding_script(context: SandboxAgentContext) -> str:
    """Return a shell script that marks onboarding and project trust as complete. No setting does that."""
    projects = {str(context.project_directory): {"hasTrustDialogAccepted": True}}
    quoted_state = shlex.quote(json.dumps({"hasCompletedOnboarding": True, "projects": projects}))
    return f'[ -e "$HOME/.claude.json" ] || printf %s {quoted_state} > "$HOME/.claude.json"'


def configure_on_host(context: HostAgentContext) -> AgentConfig:
    """Build the configuration of Claude Code on the host, with an additional settings file.

    Raises:
        BudgetError: The user's own `--settings` option cannot be overridden.
    """
    settings = _build_settings(context)
    plan = Claude().plan_settings_override(
        context.launch_request, settings, posixpath.join(context.config_directory, "settings.json")
    )
    if plan.failure_reason:
        message = f"Claude Code cannot be configured for the budget, because {plan.failure_reason}."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Correct or remove the --settings option.")
    files = {posixpath.basename(path): text for path, text in plan.files.items()}
    return AgentConfig(arguments=plan.arguments, environment=settings["env"], files=files)


def _build_settings(context: AgentContext) -> dict[str, Any]:
    """Build the settings for both sandbox and host: gateway, models, limits and disabled features."""
    policy = context.policy
    initial_model, *_ = models = list_agent_models(policy, "anthropic")
    model_by_family = {
        family: next((name for name in models if family in name), initial_model) for family in _MODEL_FAMILIES
    }
    compaction_window = max(
        _MIN_COMPACTION_WINDOW, context.get_compaction_threshold(initial_model, _DEFAULT_CONTEXT_WINDOW)
    )
    variables = {
        **dict.fromkeys(_ENABLED_VARIABLES, "1"),
        **dict.fromkeys(_CLEARED_VARIABLES, ""),
        "ANTHROPIC_BASE_URL": context.url,
        # This token takes precedence over a saved login and, unlike an API key, needs no confirmation prompt.
        "ANTHROPIC_AUTH_TOKEN": context.token,
        **{f"ANTHROPIC_DEFAULT_{family.upper()}_MODEL": name for family, name in model_by_family.items()},
        "ANTHROPIC_MODEL": initial_model,
        "ANTHROPIC_SMALL_FAST_MODEL": model_by_family["haiku"],
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(max(map(policy.get_max_output_tokens, models))),
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(compaction_window),
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "API_TIMEOUT_MS": str(context.client_timeout_seconds * 1000),
    }
    settings: dict[str, Any] = {
        "env": variables,
        "availableModels": models,
        # Web search and auto mode's classifier both run on the provider's servers.
        "permissions": {"deny": ["WebSearch"], "disableAutoMode": "disable"},
        "promptSuggestionEnabled": False,
        "awaySummaryEnabled": False,
    }
    if (effort := policy.get_default_effort(initial_model)) in _EFFORT_LEVELS:
        settings["effortLevel"] = effort
    return settings
