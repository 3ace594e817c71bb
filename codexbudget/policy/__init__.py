"""The policy file: its schema, parsing, validation, comparison and templates. No I/O."""

from ._cache import deserialize_policy as deserialize_policy, serialize_policy as serialize_policy
from ._schema import (
    Controls,
    Defaults,
    Downloads,
    Model,
    Policy,
    Pool,
    Provider,
    SandboxSettings,
    Spending,
    Tools,
)
lazy from ._diff import Change, changes, digest
lazy from ._parse import MAX_POLICY_BYTES as MAX_POLICY_BYTES, decode_policy as decode_policy, parse_policy
lazy from ._schema import Effort, Tier
lazy from ._templates import PRESETS, TEMPLATE_MODEL, TEMPLATE_TOKENS, template
lazy from ._validation import is_host_name as is_host_name

__all__ = [
    "PRESETS",
    "TEMPLATE_MODEL",
    "TEMPLATE_TOKENS",
    "Change",
    "Controls",
    "Defaults",
    "Downloads",
    "Effort",
    "Model",
    "Policy",
    "Pool",
    "Provider",
    "SandboxSettings",
    "Spending",
    "Tier",
    "Tools",
    "changes",
    "digest",
    "parse_policy",
    "template",
]
