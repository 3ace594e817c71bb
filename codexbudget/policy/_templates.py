"""Templates for a new policy file."""

import json
from typing import Final

from ccxray_core.agents import AGENTS

PRESETS: Final = ("single", "legacy-five")
"""The values that `template` accepts for `preset`."""
TEMPLATE_MODEL: Final = AGENTS["codex"].default_model
"""The default model of `template`."""
TEMPLATE_TOKENS: Final = 100_000
"""The default daily token limit of `template`."""

_HEADER_TEMPLATE: Final = """\
# Review with `codex-api policy check FILE`; activate with `codex-api policy apply FILE`.

# "free-only" sends nothing until `codex-api billing verify` records that your use is free.
# "metered" accepts that the provider charges for every token.
billing = {billing}
safety_margin_percent = 5  # of each pool is never spent
warning_percent = 90

[defaults]
model = {model}
reasoning_effort = "medium"
service_tier = "standard"  # standard, fast, flex or ultrafast
max_output_tokens = 16_384  # held for each request, reasoning included
min_output_tokens = 4_096  # how far that cap may shrink to fit what is left
"""
_POOL_TEMPLATE: Final = """
[pools.{name}]
label = "{label}"
daily_tokens = {tokens:_}  # input, cached or not, plus output; resets at 00:00 UTC
"""
_MODEL_TEMPLATE: Final = """
[models.{name}]
pool = "{pool}"
context_window = 272_000
"""
_LEGACY_FIVE_POOLS: Final = {
    ("A", "Larger models", 250_000): ("gpt-6-astra", "gpt-6.1-sol", "gpt-6-luna"),
    ("B", "Smaller models", 2_500_000): ("gpt-5.6-terra", "gpt-5.6-luna"),
}


def template(
    preset: str = "single",
    *,
    model: str = TEMPLATE_MODEL,
    daily_tokens: int = TEMPLATE_TOKENS,
    billing: str = "free-only",
) -> str:
    """Generate the text of a commented policy file.

    Args:
        preset: `single` for one model in one pool, or `legacy-five` for five models in two pools.
        model: The model of the `single` preset.
        daily_tokens: The pool size of the `single` preset.
        billing: `metered` accepts charges. With `free-only`, every request is refused until free use is
            verified.

    Returns:
        The policy as TOML text, which has not been validated.

    Raises:
        ValueError: `preset` is unknown.
    """
    if preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    models_by_pool: dict[tuple[str, str, int], tuple[str, ...]] = {
        ("Daily", "Selected models", daily_tokens): (model,)
    }
    if preset == "legacy-five":
        models_by_pool, model = dict(_LEGACY_FIVE_POOLS), "gpt-5.6-terra"
    sections = [_HEADER_TEMPLATE.format(billing=json.dumps(billing), model=json.dumps(model))]
    for (pool, label, tokens), models in models_by_pool.items():
        sections.append(_POOL_TEMPLATE.format(name=pool, label=label, tokens=tokens))
        sections.extend(_MODEL_TEMPLATE.format(name=json.dumps(name), pool=pool) for name in models)
    return "".join(sections)
