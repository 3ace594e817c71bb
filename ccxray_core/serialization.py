"""The one converter between attrs values and JSON types.

Importing cattrs takes about 40 ms, so a module on a measured start-up path imports this one lazily.
"""

from decimal import Decimal
from functools import cache
from typing import Any

from cattrs import Converter
from cattrs.preconf.json import make_converter


def unstructure_value(value: object, *, array_types: tuple[type, ...] = ()) -> Any:
    """Convert `value` to dicts, lists, strings and numbers.

    Args:
        value: The value to convert. An attrs instance becomes a dict of its fields.
        array_types: The attrs classes whose instances become an array of their fields instead.
    """
    return _get_converter(array_types).unstructure(value)


def structure_value[Value](
    data: object, value_type: type[Value], *, array_types: tuple[type, ...] = ()
) -> Value:
    """Build a `value_type` from the output of `unstructure_value`. Unknown keys are ignored.

    Args:
        data: The decoded JSON.
        value_type: The type to build.
        array_types: The attrs classes whose instances are an array of their fields in `data`.

    Raises:
        KeyError: A required field is missing from `data`.
        TypeError: A field has the wrong type.
        ValueError: A field has an invalid value.
    """
    return _get_converter(array_types).structure(data, value_type)


@cache
def _get_converter(array_types: tuple[type, ...]) -> Converter:
    converter = make_converter(detailed_validation=False)
    converter.register_structure_hook(Decimal, lambda value, _: Decimal(str(value)))
    converter.register_unstructure_hook(Decimal, str)
    for array_type in array_types:
        converter.register_structure_hook(array_type, converter.structure_attrs_fromtuple)
        converter.register_unstructure_hook(array_type, converter.unstructure_attrs_astuple)
    return converter
