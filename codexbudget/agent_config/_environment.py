"""Environment variables that direct any program to the gateway, and removal of provider credentials."""

import re
from collections.abc import Collection, Mapping
from typing import Final

from ._context import AgentContext

_PROVIDER_VARIABLE_PATTERN: Final = re.compile(
    r"(?:OPENAI|ANTHROPIC|XAI|CODEX|CLAUDE|GROK)(?:_\w+)?"
    r"_(?:KEY|TOKEN|SECRET|URL|HEADERS|SOCKET|PROFILE|AUTH)(?:_\w+)?"
)
_API_KEY_PATTERN: Final = re.compile(r"(?:sk-(?:ant|proj|admin|svcacct)|xai)-[\w-]{20,}")


def build_gateway_variables(context: AgentContext) -> dict[str, str]:
    """Build the base URL and API key variables that the providers' SDKs, LiteLLM and LangChain read.

    Args:
        context: The gateway's URL and token.

    Returns:
        The variables, by name.
    """
    base_url_variables = (
        "OPENAI_BASE_URL",
        "OPENAI_API_BASE",
        "XAI_BASE_URL",
        "XAI_API_BASE",
        "GROK_XAI_API_BASE_URL",
    )
    return {
        **dict.fromkeys(base_url_variables, context.base_url),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), context.url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "XAI_API_KEY"), context.token),
    }


def remove_provider_variables(environment: Mapping[str, str], api_keys: Collection[str]) -> dict[str, str]:
    """Filter out the providers' credentials and endpoints, and any variable that contains a key.

    Args:
        environment: The variables to filter. The mapping is not modified.
        api_keys: Key values to detect in any variable, in addition to the recognized key formats.

    Returns:
        The remaining variables.
    """
    return {
        name: value
        for name, value in environment.items()
        if not (
            _PROVIDER_VARIABLE_PATTERN.fullmatch(name)
            or _API_KEY_PATTERN.search(value)
            or any(key in value for key in api_keys)
        )
    }
