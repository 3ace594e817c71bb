"""The policy validation error, and the formatting of its key and suggestion."""

import difflib
import re
from collections.abc import Iterable

from ccxray_core.text import escape_for_display

KeyPath = tuple[str, ...]


class PolicyValidationError(Exception):
    """An invalid policy. `parse_policy` converts it to a `PolicyError`.

    Attributes:
        message: The rest of a sentence whose subject is the key, such as `is missing`.
        suggestion: How to correct the policy.
        key: The path of the invalid key, or empty if the error is about the whole file.
    """

    def __init__(self, message: str, suggestion: str, key: KeyPath = ()) -> None:
        super().__init__(message, suggestion, key)
        self.message, self.suggestion, self.key = message, suggestion, key


def format_key_path(key: KeyPath) -> str:
    """Format `key` as a dotted TOML key, quoting the parts that need it."""
    return ".".join(
        part if re.fullmatch(r"[\w-]{1,80}", part) else f'"{escape_for_display(part, 80)}"' for part in key
    )


def suggest_closest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `value`, or else lists all `choices`."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := difflib.get_close_matches(value.lower()[:80], choices_by_lowercase, n=1):
        return f"Did you mean {choices_by_lowercase[matches[0]]}?"
    return f"Use one of: {', '.join(choices_by_lowercase.values())}."
