"""A policy with a model from each provider, all served by one fake provider."""

from policies import KEY, MODEL

CLAUDE, GROK, EMBEDDER = "claude-sonnet-5-6", "grok-4.6", "text-embedding-3-small"
PROVIDER_BY_MODEL = {MODEL: "openai", CLAUDE: "anthropic", GROK: "xai", EMBEDDER: "openai"}


def build_provider_tables(provider, **model):
    """Return tables for `build_policy_text`. Each provider has a path that identifies its requests."""
    return {
        "models": {
            model_name: {"pool": "Daily", "provider": provider_name, **model}
            for model_name, provider_name in PROVIDER_BY_MODEL.items()
        },
        "providers": {
            "openai": {"base_url": f"{provider.url}/openai/v1"},
            "anthropic": {"base_url": f"{provider.url}/anthropic"},
            "xai": {"base_url": f"{provider.url}/xai/v1"},
        },
    }


def set_provider_keys(budget, provider):
    """Store a distinct key for each provider, make the fake accept any key, and return `budget`."""
    provider.api_key = provider.input_tokens = None
    for name in ("openai", "anthropic", "xai"):
        budget.installation.keys.set(name, f"{KEY}-{name}")
    return budget
