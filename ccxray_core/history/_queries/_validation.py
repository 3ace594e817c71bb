"""Validation of the query arguments that have a fixed set of values."""

from collections.abc import Collection

from ...errors import InvalidArgumentError
from ...text import escape_for_display


def require_choice(parameter_name: str, value: str, choices: Collection[str]) -> None:
    """Raise `InvalidArgumentError`, naming `parameter_name`, unless `value` is one of `choices`."""
    if value not in choices:
        raise InvalidArgumentError(
            f'`{parameter_name}` must be one of {", ".join(choices)}, got "{escape_for_display(value, 40)}".'
        )
