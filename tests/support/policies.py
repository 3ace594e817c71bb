"""A test policy, and the model, key and time that it uses."""

import os

import tomlkit

MODEL = "gpt-6.1-sol"
KEY = "sk-test-0123456789abcdef"
NOON = "2027-03-10T12:00:00Z"
# Nothing listens here, so a test that forgets its fake provider reaches no real one.
UNREACHABLE_URL = "http://127.0.0.1:1/v1"


def build_policy_text(
    base_url=UNREACHABLE_URL, *, daily_tokens=10_000, defaults=None, model=None, **top_level_keys
):
    """Return a policy with one pool and no margin, and an output cap of 1,000 that may shrink to 200."""
    base_defaults = {"model": MODEL, "max_output_tokens": 1_000, "min_output_tokens": 200}
    tables = {
        "billing": "metered",
        "safety_margin_percent": 0,
        "defaults": base_defaults | (defaults or {}),
        "pools": {"Daily": {"label": "Selected models", "daily_tokens": daily_tokens}},
        "models": {MODEL: {"pool": "Daily", **(model or {})}},
        "providers": {"openai": {"base_url": base_url}},
    }
    return tomlkit.dumps(tables | top_level_keys)


def get_image_settings():
    """Return the Docker image's policy settings, from the variables that CONTRIBUTING.md lists."""
    names = ("base_image", "build_network", "ca_bundle")
    return {name: value for name in names if (value := os.environ.get(f"TEST_{name.upper()}"))}


def get_pool_usage(budget, day=None):
    """Return the balance of the first pool of `budget`."""
    return budget.usage(day).pools[0]
