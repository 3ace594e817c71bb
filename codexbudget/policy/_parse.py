"""Parsing of TOML into a `Policy`.

No value is coerced and no key is ignored, so every limit that is accepted is also enforced.
"""

import functools
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from typing import Any, Final, Literal, get_args, get_origin

import attrs
import cattrs

from ccxray_core.text import escape_for_display

from ..errors import Code, PolicyError
from ._errors import KeyPath, PolicyValidationError, format_key_path, suggest_closest_choice
from ._schema import Model, Policy
from ._validation import validate_policy

MAX_POLICY_BYTES: Final = 1024 * 1024


def parse_policy(source: bytes | str, name: str = "policy.toml") -> Policy:
    """Parse and validate a policy.

    Args:
        source: The TOML document, at most 1 MiB. Bytes must be UTF-8, with or without a BOM.
        name: The file name to use in error messages.

    Returns:
        The validated policy.

    Raises:
        PolicyError: The policy is invalid. The error names the file and the key, and suggests a
            correction.
    """
    # Text is encoded first, so that it has the same size limit and may also start with a BOM.
    content = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    with _translate_errors(name):
        return validate_policy(_structure_policy(_parse_toml(decode_policy(content, name))))


def decode_policy(content: bytes, name: str = "policy.toml") -> str:
    """Decode the content of a policy file.

    Args:
        content: At most 1 MiB of UTF-8, with or without a BOM.
        name: The file name to use in error messages.

    Returns:
        The text without a BOM. Line endings are unchanged.

    Raises:
        PolicyError: `content` is too large or is not UTF-8.
    """
    with _translate_errors(name):
        if len(content) > MAX_POLICY_BYTES:
            raise PolicyValidationError(
                f"is over {MAX_POLICY_BYTES:,} bytes", "Check that this is the policy file."
            )
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise PolicyValidationError("is not valid UTF-8", "Save it as UTF-8.") from None


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Convert a `PolicyValidationError` in the block to a `PolicyError` about the file `name`."""
    try:
        yield
    except PolicyValidationError as error:
        subject = f"{name}: {format_key_path(error.key)}" if error.key else name
        raise PolicyError(Code.POLICY_INVALID, f"{subject} {error.message}.", error.suggestion) from None


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except (ValueError, RecursionError) as error:
        raise PolicyValidationError(
            f"is not valid TOML: {escape_for_display(error)}",
            'Write strings in "straight quotes", numbers like 100_000, and each key once.',
        ) from None


def _structure_policy(tables: dict[str, Any]) -> Policy:
    """Convert the decoded TOML `tables` to a `Policy`, raising the most relevant type or key error."""
    try:
        return _get_converter().structure(tables, Policy)
    except cattrs.BaseValidationError as error_group:
        # A misspelled key is reported as both unknown and missing. Prefer the unknown key, which is the
        # cause.
        raise min(_flatten_errors(error_group, ()), key=lambda error: error.message == "is missing") from None


def _flatten_errors(error: BaseException, key: KeyPath) -> Iterator[PolicyValidationError]:
    """Yield each leaf of the cattrs exception tree `error`, with its key path under `key`."""
    if isinstance(error, cattrs.ClassValidationError | cattrs.IterableValidationError):
        errors_with_notes, errors_without_notes = error.group_exceptions()
        for inner_error in errors_without_notes:
            yield from _flatten_errors(inner_error, key)
        for inner_error, note in errors_with_notes:
            key_part = note.name if isinstance(note, cattrs.AttributeValidationNote) else note.index
            yield from _flatten_errors(inner_error, (*key, key_part) if isinstance(key_part, str) else key)
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        unknown_key = min(error.extra_fields)
        suggestion = suggest_closest_choice(unknown_key, attrs.fields_dict(error.cl))
        if error.cl is Model and unknown_key[:1].isdigit():
            suggestion = (
                f'Quote a name that has a dot: [models."{escape_for_display(f"{key[-1]}.{unknown_key}")}"].'
            )
        yield PolicyValidationError("is not a known key", suggestion, (*key, unknown_key))
    elif isinstance(error, PolicyValidationError):
        yield PolicyValidationError(error.message, error.suggestion, key)
    else:
        yield PolicyValidationError(
            "is missing", "Add it. `codex-api policy template` prints a complete policy.", key
        )


def _require_type(value: Any, allowed_types: tuple[type, ...], expected: str, example: str) -> Any:
    """Return `value` if its exact type is in `allowed_types`, or raise an error naming `expected`."""
    if type(value) not in allowed_types:
        actual = {"dict": "a table", "list": "a list"}.get(type(value).__name__) or escape_for_display(
            f'"{value}"' if isinstance(value, str) else str(value).lower(), 60
        )
        raise PolicyValidationError(f"must be {expected}, not {actual}", f"Write it like {example}.")
    return value


def _structure_string(value: object, _target_type: object = str) -> str:
    return str(_require_type(value, (str,), "a string", '"this", in quotes')).strip()


def _structure_literal(value: object, target_type: object) -> str:
    """Return `value` in lower case if it is one of the values of the `Literal` `target_type`."""
    if (choice := _structure_string(value).lower()) not in get_args(target_type):
        raise PolicyValidationError(
            f'cannot be "{escape_for_display(value, 60)}"',
            suggest_closest_choice(choice, get_args(target_type)),
        )
    return choice


def _make_origin_predicate(origin: object) -> Callable[[object], bool]:
    """Return a predicate that tests whether a generic type has this `origin`, such as `dict`."""
    return lambda target_type: get_origin(target_type) is origin


@functools.cache
def _get_converter() -> cattrs.Converter:
    """Return the cached cattrs converter, which rejects unknown keys and coerces no types."""
    converter = cattrs.Converter(forbid_extra_keys=True)
    converter.register_structure_hook(str, _structure_string)
    converter.register_structure_hook(
        int,
        lambda value, _: _require_type(
            value, (int,), "an integer", "100_000, with no quotes or decimal point"
        ),
    )
    converter.register_structure_hook(
        Decimal,
        lambda value, _: Decimal(_require_type(value, (int, Decimal), "a number", "2.5, with no quotes")),
    )
    converter.register_structure_hook(
        bool, lambda value, _: _require_type(value, (bool,), "true or false", "true, with no quotes")
    )
    converter.register_structure_hook(
        date, lambda value, _: _require_type(value, (date,), "a date", "2027-03-31, with no quotes")
    )
    converter.register_structure_hook_func(_make_origin_predicate(Literal), _structure_literal)

    def make_table_hook(target_type: Any) -> Any:
        make_default_hook = (
            converter.gen_structure_mapping
            if get_origin(target_type)
            else converter.gen_structure_attrs_fromdict
        )
        hook: Any = make_default_hook(target_type)
        return lambda value, _: hook(
            _require_type(value, (dict,), "a table", "[this], above its keys"), target_type
        )

    def structure_list(value: object, target_type: object) -> tuple[str, ...]:
        items = _require_type(
            value, (list,), "a list", '["a", "b"]' if target_type == tuple[str, ...] else '["low", "medium"]'
        )
        return tuple(converter.structure(item, get_args(target_type)[0]) for item in items)

    converter.register_structure_hook_factory(
        lambda candidate_type: attrs.has(candidate_type) or _make_origin_predicate(dict)(candidate_type),
        make_table_hook,
    )
    converter.register_structure_hook_func(_make_origin_predicate(tuple), structure_list)
    return converter
