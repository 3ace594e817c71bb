"""The allowlist of request headers, and the providers' authentication headers."""

from collections.abc import Mapping
from typing import Final

from ._validation import split_names

# Other headers could select the paying organisation or the model, enable betas, or remove usage from the
# stream.
_FORWARDED_HEADERS: Final = split_names(
    "user-agent originator session-id thread-id x-client-request-id x-codex-beta-features "
    "x-codex-parent-thread-id x-codex-turn-metadata x-codex-turn-state x-codex-window-id "
    "x-openai-internal-codex-responses-lite x-openai-subagent "
    "x-app x-claude-code-session-id x-claude-code-agent-id "
    "x-grok-agent-id x-grok-client-identifier x-grok-client-mode x-grok-client-version "
    "x-grok-conv-group-id x-grok-conv-id x-grok-req-id x-grok-session-id x-grok-turn-idx"
)
# Beta names without their date suffixes. None raises the cost, except long context, which the hold covers.
_ALLOWED_BETAS: Final = split_names(
    "advanced-tool-use claude-code computer-use context-1m context-management effort extended-cache-ttl "
    "fine-grained-tool-streaming inline-tools interleaved-thinking mid-conversation-output-config "
    "mid-conversation-system mid-conversation-system-clear-at mid-conversation-tool-changes "
    "model-context-window-exceeded output-128k pdfs per-turn-control prompt-caching prompt-caching-scope "
    "redact-thinking structured-outputs task-budgets thinking-binding-controls thinking-display-titles "
    "thinking-display-updates thinking-token-count token-counting token-efficient-tools"
)
_ANTHROPIC_VERSION: Final = "2023-06-01"


def filter_client_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the `headers` that may be forwarded, with `anthropic-beta` reduced to the allowed betas."""
    forwarded_headers = {name: value for name, value in headers.items() if name in _FORWARDED_HEADERS}
    requested_betas = (beta.strip() for beta in headers.get("anthropic-beta", "").split(","))
    if betas := [beta for beta in requested_betas if beta.rstrip("-0123456789") in _ALLOWED_BETAS]:
        forwarded_headers["anthropic-beta"] = ",".join(betas)
    return forwarded_headers


def build_auth_headers(provider: str, api_key: str) -> dict[str, str]:
    """Return the headers that authenticate a request to `provider` with `api_key`."""
    if provider == "anthropic":
        return {"x-api-key": api_key, "anthropic-version": _ANTHROPIC_VERSION}
    return {"authorization": f"Bearer {api_key}"}
