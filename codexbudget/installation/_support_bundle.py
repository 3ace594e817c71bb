"""The support bundle: a diagnostic JSON file to attach to a bug report.

Its content is allowlisted: numbers, error codes, and the names of models and pools. Free text that a user or
an agent could have written, such as a label, path, URL or reason, is omitted.
"""

import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Final

import attrs

from ccxray_core.diagnostics import Check
from ccxray_core.redact import redact_text
from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code
from ._credentials import PROVIDERS
from ._installation import Installation

_DEFAULT_FILE_NAME: Final = "codex-api-report.json"
_OMITTED_PLACEHOLDER: Final = "[left out]"
_RECENT_REQUEST_COUNT: Final = 50
_REPORTED_PACKAGES: Final = (
    "codexbudget",
    "aiohttp",
    "anyio",
    "docker",
    "genai-prices",
    "httpx",
    "openai-codex-cli-bin",
)
_ALLOWED_TEXT_KEYS: Final = frozenset(
    {
        *("billing", "model", "pool", "provider", "search_provider", "service_tier"),
        *(
            "reasoning_effort",
            "reasoning_efforts",
            "phase",
            "id",
            "run_id",
            "date",
            "resets_at",
            "unit",
            "period",
        ),
    }
)
# A shorter key would match unrelated text.
_MIN_REDACTED_KEY_BYTES: Final = 8


def build_support_bundle(installation: Installation, checks: Sequence[Check]) -> str:
    """Build a support bundle that contains no key, prompt, path or address.

    Args:
        installation: The installation to describe.
        checks: The results of `diagnose_installation`. Their `detail` is omitted.

    Returns:
        The bundle as JSON text.
    """
    api_keys = [
        key.encode()
        for provider in PROVIDERS
        for key in _read_or_error_code(partial(installation.keys.list_secret_values, [provider]), fallback=[])
    ]
    bundle = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {name: _get_package_version(name) for name in _REPORTED_PACKAGES},
        "checks": [attrs.asdict(check, filter=attrs.filters.exclude("detail")) for check in checks],
        "stored_keys": _read_or_error_code(installation.keys.list_providers),
        "policy": _read_or_error_code(lambda: _omit_free_text(installation.policy.approved().to_json())),
        "ledger": _read_or_error_code(
            lambda: _omit_free_text(installation.accounts.get_report(_RECENT_REQUEST_COUNT).to_json())
        ),
    }
    return redact_text(
        json.dumps(bundle, indent=2, default=str),
        [key for key in api_keys if len(key) >= _MIN_REDACTED_KEY_BYTES],
    )


def write_support_bundle(installation: Installation, checks: Sequence[Check], path: Path) -> Path:
    """Write a support bundle to a new file.

    Args:
        installation: The installation to describe.
        checks: The results of `diagnose_installation`.
        path: The output file, or a directory in which to create `codex-api-report.json`. If the file exists,
            a number is appended to its stem.

    Returns:
        The absolute path of the new file.

    Raises:
        BudgetError: The file cannot be written.
    """
    text = build_support_bundle(installation, checks) + "\n"
    requested_path = path = (path / _DEFAULT_FILE_NAME if path.is_dir() else path).absolute()
    suffix_number = 1
    # Never overwrite a file or follow a symlink: inside a project, an agent may have created one at `path`.
    while os.path.lexists(path):
        path = requested_path.with_stem(f"{requested_path.stem}-{(suffix_number := suffix_number + 1)}")
    try:
        with path.open("x") as file:
            file.write(text)
    except OSError as error:
        message = f"{escape_for_display(path, 400)} cannot be written: {error.strerror}."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Choose another path.") from error
    return path


def _read_or_error_code(read: Callable[[], Any], fallback: Any = None) -> Any:
    """Return `read()`. On `BudgetError`, return `fallback`, or `{"error": code}` if that is `None`.

    The bundle must not fail on a broken installation, which is when it is needed most.
    """
    try:
        return read()
    except BudgetError as error:
        return {"error": error.code} if fallback is None else fallback


def _omit_free_text(value: object, key: str = "") -> object:
    """Recursively replace `env` tables, and strings not under `_ALLOWED_TEXT_KEYS`, with a placeholder."""
    if key == "env":
        return _OMITTED_PLACEHOLDER if value else value
    if isinstance(value, Mapping):
        return {name: _omit_free_text(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_omit_free_text(item, key) for item in value]
    return _OMITTED_PLACEHOLDER if isinstance(value, str) and key not in _ALLOWED_TEXT_KEYS else value


def _get_package_version(package: str) -> str | None:
    """Return the installed version of `package`, or `None` if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None
