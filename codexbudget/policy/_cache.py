"""JSON serialization of a validated policy, which loads without importing tomllib or cattrs."""

import json
from datetime import date
from decimal import Decimal
from typing import Any, get_args, get_origin

import attrs

from ._schema import Policy


def serialize_policy(policy: Policy) -> str:
    """Serialize the validated `policy` as JSON text for `deserialize_policy`."""
    return json.dumps(policy.to_json(), default=str)


def deserialize_policy(text: str) -> Policy:
    """Rebuild a policy without validating it again.

    Args:
        text: The output of `serialize_policy`.

    Returns:
        The policy.

    Raises:
        LookupError: `text` has a key that this version does not define.
    """
    policy: Policy = _structure_value(json.loads(text), Policy)
    return policy


def _structure_value(json_value: Any, target_type: Any) -> Any:
    """Recursively convert `json_value` to `target_type`."""
    if get_origin(target_type) is dict:
        return {name: _structure_value(child, get_args(target_type)[1]) for name, child in json_value.items()}
    if isinstance(json_value, dict):
        fields = attrs.fields_dict(target_type)
        return target_type(
            **{name: _structure_value(child, fields[name].type) for name, child in json_value.items()}
        )
    if isinstance(json_value, str) and Decimal in get_args(target_type):
        return Decimal(json_value)
    if isinstance(json_value, str) and date in get_args(target_type):
        return date.fromisoformat(json_value)
    return tuple(json_value) if isinstance(json_value, list) else json_value
