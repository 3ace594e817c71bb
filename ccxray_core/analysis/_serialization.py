"""Conversion of result values to JSON-serializable types."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any, Final

_JSON_SCALAR_TYPES: Final = frozenset({str, int, float, bool, type(None)})


def plain(value: Any) -> Any:
    """Convert a value recursively to JSON-serializable types.

    Args:
        value: A result value of this library, a mapping, an iterable, `Decimal` or JSON scalar.

    Returns:
        Dicts, lists and scalars. A result value becomes a dict of its fields and its
            properties, and a `Decimal` becomes a float.

    Raises:
        TypeError: `value` is or contains an object of any other type.
    """
    value_type = type(value)
    if value_type in _JSON_SCALAR_TYPES:
        return value
    if attribute_names := _get_attribute_names(value_type):  # type: ignore[arg-type]
        return {
            name: item if type(item := getattr(value, name)) in _JSON_SCALAR_TYPES else plain(item)
            for name in attribute_names
        }
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return float(value) if value_type is Decimal else [plain(item) for item in value]


@cache
def _get_attribute_names(value_type: type) -> tuple[str, ...]:
    """Return the field names of `value_type`, followed by the names of the properties that it defines."""
    attrs_fields = [field.name for field in getattr(value_type, "__attrs_attrs__", ())]
    fields: Sequence[str] = attrs_fields or getattr(value_type, "__match_args__", [])
    properties = [name for name, member in vars(value_type).items() if isinstance(member, property)]
    # The fields of a `FrozenValue` are properties too.
    return tuple(dict.fromkeys([*fields, *properties]))
