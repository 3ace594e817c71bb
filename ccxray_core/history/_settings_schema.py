"""The schema of `ccxray.toml`, and its validation.

This module imports cattrs, so it is loaded only to parse a settings file that is new or has changed.
"""

import tomllib
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, Final, NewType

import attrs
import cattrs

from ..prices import Rates, standard_tier
from ._settings import Settings

# Each kind of value has its own type, which selects its check.
_Flag = NewType("_Flag", bool)
_Rate = NewType("_Rate", Decimal)
_Directory = NewType("_Directory", str)
_RetentionDays = NewType("_RetentionDays", int)

_MAX_RETENTION_DAYS: Final = 36_500
_MAX_USD_PER_MILLION: Final = 10_000


@attrs.frozen
class _PriceTable:
    """The rates of one model and tier, in dollars per million tokens."""

    input: _Rate | None = None
    output: _Rate | None = None
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None
    long_cache_write: _Rate | None = None


@attrs.frozen
class _ModelTable(_PriceTable):
    """The standard rates of one model, if it has any, and a nested table for each other tier."""

    standard: _PriceTable | None = None
    fast: _PriceTable | None = None
    flex: _PriceTable | None = None
    ultrafast: _PriceTable | None = None
    batch: _PriceTable | None = None
    priority: _PriceTable | None = None
    scale: _PriceTable | None = None


@attrs.frozen
class _SettingsDocument:
    """The top-level table. `Settings` describes its keys."""

    bodies: _Flag = _Flag(True)
    exclude: list[_Directory] = attrs.Factory(list)
    retention_days: _RetentionDays | None = None
    prices: dict[str, _ModelTable] = attrs.Factory(dict)


def parse_settings(text: str) -> Settings:
    """Parse and validate the TOML `text`. The result's `exclude` has the paths as they are written.

    Raises:
        ValueError: `text` is invalid. The message names the key.
    """
    try:
        tables = tomllib.loads(text, parse_float=Decimal)
        document = _create_converter().structure(tables, _SettingsDocument)
    except cattrs.BaseValidationError as error:
        raise ValueError(_describe_error(error)) from error
    except RecursionError as error:
        raise ValueError("values are nested too deeply") from error
    prices = frozendict(
        entry
        for model, table in document.prices.items()
        for entry in _iter_model_rates(model, table, tables["prices"][model])
    )
    return Settings(document.bodies, tuple(document.exclude), document.retention_days, prices)


def _iter_model_rates(
    model: str, table: _ModelTable, keys: Iterable[str]
) -> Iterator[tuple[tuple[str, str], Rates]]:
    """Yield the `Settings.prices` items of `model`, keyed by lowercase name and normalized tier."""
    provider = "anthropic" if "claude" in model.lower() else None
    # `keys` is in file order, so the later of two names for one tier, such as `fast` and `priority`, wins.
    fields = {key: getattr(table, key) for key in keys}
    for tier, tier_table in fields.items():
        if isinstance(tier_table, _PriceTable):
            rates = _convert_rates(tier_table, f'prices."{model}".{tier}')
            yield (model.lower(), standard_tier(tier, provider)), rates
    if any(isinstance(value, Decimal) for value in fields.values()):
        yield (model.lower(), "standard"), _convert_rates(table, f'prices."{model}"')


def _convert_rates(table: _PriceTable, key_path: str) -> Rates:
    """Convert `table` to `Rates`. Cache reads and writes default to the input rate."""
    if table.input is None or table.output is None:
        raise ValueError(f"{key_path}.input and {key_path}.output are both required")
    return Rates(
        input=Rates.to_micro_usd(table.input),
        output=Rates.to_micro_usd(table.output),
        cache_read=Rates.to_micro_usd(table.input if table.cache_read is None else table.cache_read),
        cache_write=Rates.to_micro_usd(table.input if table.cache_write is None else table.cache_write),
        long_cache_write=None
        if table.long_cache_write is None
        else Rates.to_micro_usd(table.long_cache_write),
    )


def _create_converter() -> cattrs.Converter:
    """Return a converter that rejects unknown keys and coerces no value to another type."""
    converter = cattrs.Converter(forbid_extra_keys=True)
    converter.register_structure_hook(Decimal, lambda value, _: Decimal(value))

    def register_check(value_type: Any, is_valid: Callable[[Any], bool], expected: str) -> None:
        """Make the hook of `value_type` reject a value that fails `is_valid`, stating what is `expected`."""
        default_hook = converter.get_structure_hook(value_type)

        def structure_checked(value: object, _value_type: object) -> object:
            if not is_valid(value):
                raise ValueError(
                    f"must be {expected}, got {value if type(value) is Decimal else repr(value)}"
                )
            return default_hook(value, value_type)

        converter.register_structure_hook_func(lambda candidate: candidate == value_type, structure_checked)

    # A container's hook captures those of its items, so the innermost types are registered first.
    register_check(_Rate, _is_rate, f"dollars per million tokens, from 0 to {_MAX_USD_PER_MILLION:,}")
    register_check(_PriceTable, _is_table, "a table of rates")
    register_check(_ModelTable, _is_table, "a table of rates")
    register_check(dict[str, _ModelTable], _is_table, "a table that contains one table for each model")
    register_check(_Directory, _is_directory, "an array of paths that start with / or ~")
    register_check(list[_Directory], lambda value: type(value) is list, "an array of directory paths")
    register_check(_RetentionDays, _is_retention, f"an integer from 1 to {_MAX_RETENTION_DAYS:,}")
    register_check(_Flag, lambda value: type(value) is bool, "true or false")
    return converter


def _is_table(value: object) -> bool:
    return type(value) is dict


def _is_directory(value: object) -> bool:
    return type(value) is str and value.startswith(("/", "~")) and "\0" not in value


def _is_retention(value: object) -> bool:
    return type(value) is int and 0 < value <= _MAX_RETENTION_DAYS


def _is_rate(value: Any) -> bool:
    is_number = type(value) is int or (type(value) is Decimal and value.is_finite())
    return is_number and 0 <= value <= _MAX_USD_PER_MILLION


def _describe_error(error: Exception) -> str:
    """Return a message for the first mistake in the cattrs exception group `error`, with its key path."""
    keys: list[str] = []
    while isinstance(error, cattrs.BaseValidationError):
        error = error.exceptions[0]
        for note in getattr(error, "__notes__", ()):
            if isinstance(note, cattrs.AttributeValidationNote):
                keys.append(note.name)
            elif isinstance(note, cattrs.IterableValidationNote) and isinstance(note.index, str):
                keys.append(f'"{note.index}"')
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        hint = " (quote a model name that has a dot)" if error.cl is _ModelTable else ""
        key_path, known_keys = ".".join([*keys, min(error.extra_fields)]), attrs.fields_dict(error.cl)
        return f"{key_path} is not a known key{hint}; use {', '.join(known_keys)}"
    return f"{'.'.join(keys)} {error}"
