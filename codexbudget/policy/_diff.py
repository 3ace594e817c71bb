"""Comparison of policies for review: flattened settings, their differences and their digest."""

import hashlib
import json
from collections.abc import Iterator
from datetime import date
from decimal import Decimal

import attrs

from ._errors import KeyPath, format_key_path
from ._schema import Policy


@attrs.frozen
class Change:
    """One setting that differs between two policies.

    Attributes:
        key: The dotted TOML key.
        before: The old value in TOML syntax, or None if the key was not set.
        after: The new value in TOML syntax, or None if the key is no longer set.
    """

    key: str
    before: str | None
    after: str | None


def flatten_settings(policy: Policy) -> dict[str, str]:
    """Return every setting of `policy`, defaults included, as dotted key to value in TOML syntax."""
    return dict(_flatten_value(policy.to_json(), ()))


def digest(policy: Policy) -> str:
    """Compute a digest of a policy's settings.

    Comments, key order, whitespace and line endings do not affect the digest.

    Args:
        policy: The policy to hash.

    Returns:
        The SHA-256 digest in hexadecimal.
    """
    return hashlib.sha256(json.dumps(flatten_settings(policy), sort_keys=True).encode()).hexdigest()


def changes(before: Policy | None, after: Policy) -> list[Change]:
    """List the settings that differ between two policies, defaults included.

    Args:
        before: The old policy. If None, every setting of `after` is listed as new.
        after: The new policy.

    Returns:
        One change for each key that was added, modified or removed.
    """
    old_settings, new_settings = flatten_settings(before) if before else {}, flatten_settings(after)
    return [
        Change(key, old_settings.get(key), new_settings.get(key))
        for key in new_settings | old_settings
        if old_settings.get(key) != new_settings.get(key)
    ]


def _flatten_value(value: object, key: KeyPath) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and formatted value of each leaf of `value` that is not None."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten_value(child, (*key, name))
    elif isinstance(value, Decimal):
        yield format_key_path(key), f"{value.normalize():f}"
    elif isinstance(value, date):
        yield format_key_path(key), value.isoformat()
    elif value is not None:
        yield format_key_path(key), json.dumps(value, ensure_ascii=False)
