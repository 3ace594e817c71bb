"""Semantic validation of a well-typed policy: ranges, names, URLs and references."""

import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Final
from urllib.parse import urlsplit

import attrs

from ccxray_core.redact import redact_text
from ccxray_core.text import escape_for_display

from ._errors import KeyPath, PolicyValidationError, suggest_closest_choice
from ._schema import BASE_URLS, Model, Policy, Provider, SandboxSettings

_POOL_NAME_PATTERN: Final = re.compile(r"[^\W\d_][\w-]{0,31}")
_MODEL_NAME_PATTERN: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,127}")
_IMAGE_NAME_PATTERN: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,254}")
_LOOPBACK_PATTERN: Final = re.compile(r"localhost|::1|127(\.\d{1,3}){3}")
# The last label must start with a letter, so that no notation of an IP address matches.
_HOST_PATTERN: Final = re.compile(r"([a-z0-9][a-z0-9-]{0,62}\.){0,8}[a-z][a-z0-9-]{0,62}(:[1-9]\d{0,4})?")
_APT_PACKAGE_PATTERN: Final = re.compile(r"[a-z0-9][a-z0-9.+-]{0,99}[a-z0-9+]")
_VARIABLE_NAME_PATTERN: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_RESERVED_VARIABLE_PATTERN: Final = re.compile(r"(?i)PATH|HOME|(CODEX|OPENAI|ANTHROPIC|XAI|LD)_.*|.*_PROXY")
_SECRET_VARIABLE_PATTERN: Final = re.compile(r"(?i)(.*_)?(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)")
# The provider rejects an output cap below 16.
_OUTPUT_TOKENS_RANGE: Final = (16, 1_000_000)
_MAX_VARIABLE_VALUE_LENGTH: Final = 4096
_MAX_LABEL_LENGTH: Final = 96


def validate_policy(policy: Policy) -> Policy:
    """Validate `policy`, and return a copy with normalized names.

    References take the letter case of their definitions. Provider and host names become lower case.

    Raises:
        PolicyValidationError: A setting is invalid. Only the first one is reported.
    """
    _require_in_range(policy.safety_margin_percent, (0, 50), "safety_margin_percent")
    _require_in_range(policy.warning_percent, (1, 99), "warning_percent")
    _check_names(
        policy.pools,
        _POOL_NAME_PATTERN,
        "pools",
        "Start with a letter; use at most 32 letters, digits, - or _.",
    )
    _check_names(
        policy.models, _MODEL_NAME_PATTERN, "models", "Use the provider's model id, such as gpt-6.1-sol."
    )
    default_model = _resolve_reference(policy.defaults.model, policy.models, "defaults", "model")
    policy = attrs.evolve(
        policy,
        defaults=attrs.evolve(policy.defaults, model=default_model),
        models={name: _validate_model(name, model, policy) for name, model in policy.models.items()},
    )
    _check_defaults(policy)
    for name in policy.pools:
        _check_pool(name, policy)
    _check_spending_and_controls(policy)
    _check_sandbox(policy.sandbox)
    return _validate_network_settings(attrs.evolve(policy, providers=_validate_providers(policy.providers)))


def _validate_providers(providers: Mapping[str, Provider]) -> dict[str, Provider]:
    """Validate the provider names and base URLs, and return `providers` with lower-case names."""
    if providers:
        _check_names(providers, _POOL_NAME_PATTERN, "providers", suggest_closest_choice("", BASE_URLS))
    for name, provider in providers.items():
        if name.lower() not in BASE_URLS:
            raise PolicyValidationError(
                "is not a known provider", suggest_closest_choice(name, BASE_URLS), ("providers", name)
            )
        if provider.base_url is None:
            continue
        _check_url(provider.base_url, key := ("providers", name, "base_url"))
        url, needs_version_suffix = provider.base_url.rstrip("/"), BASE_URLS[name.lower()].endswith("/v1")
        if needs_version_suffix and not url.endswith("/v1"):
            raise PolicyValidationError("must end in /v1", f'Did you mean "{url}/v1"?', key)
        if url.endswith("/v1") and not needs_version_suffix:
            raise PolicyValidationError(
                "must not end in /v1", f'Did you mean "{url.removesuffix("/v1")}"?', key
            )
    return {name.lower(): provider for name, provider in providers.items()}


def _check_spending_and_controls(policy: Policy) -> None:
    spending, controls = policy.spending, policy.controls
    for usd, key in (
        (spending.daily_usd, ("spending", "daily_usd")),
        (spending.monthly_usd, ("spending", "monthly_usd")),
        (controls.max_usd, ("controls", "max_usd")),
    ):
        _require_in_range(usd, (0, 10**9), *key)
    _require_in_range(controls.max_tokens, (1, 10**15), "controls", "max_tokens")
    _require_in_range(controls.max_requests, (1, 10**12), "controls", "max_requests")
    _require_in_range(controls.repeated_errors, (0, 1000), "controls", "repeated_errors")
    _require_in_range(controls.repeated_calls, (0, 1000), "controls", "repeated_calls")
    if controls.repeated_calls == 1:
        message = "cannot be 1, which would stop an agent at its first call"
        raise PolicyValidationError(
            message, "Use 2 or more, or 0 to disable the check.", ("controls", "repeated_calls")
        )
    _require_in_range(controls.min_free_disk_mb, (0, 10**12), "controls", "min_free_disk_mb")


def _check_sandbox(sandbox: SandboxSettings) -> None:
    if not _IMAGE_NAME_PATTERN.fullmatch(sandbox.base_image):
        raise PolicyValidationError(
            "is not an image name", 'Write it like "debian:trixie-slim".', ("sandbox", "base_image")
        )
    _require_in_range(sandbox.dev_port, (1024, 65535), "sandbox", "dev_port")
    _require_in_range(sandbox.memory_mb, (256, 4_194_304), "sandbox", "memory_mb")
    _require_in_range(sandbox.max_processes, (64, 1_000_000), "sandbox", "max_processes")
    for package in sandbox.apt_packages:
        if not _APT_PACKAGE_PATTERN.fullmatch(package):
            message = f'has "{escape_for_display(package, 80)}", which is not a package name'
            raise PolicyValidationError(
                message, 'Write it like ["make", "g++"].', ("sandbox", "apt_packages")
            )
    for name, value in sandbox.env.items():
        key = ("sandbox", "env", name)
        if not _VARIABLE_NAME_PATTERN.fullmatch(name):
            raise PolicyValidationError(
                "is not a valid variable name", 'Write it like NODE_ENV = "test".', key
            )
        if not value.isprintable():
            raise PolicyValidationError("has a non-printable character", "Write the value on one line.", key)
        if len(value) > _MAX_VARIABLE_VALUE_LENGTH:
            raise PolicyValidationError(
                f"is over {_MAX_VARIABLE_VALUE_LENGTH:,} characters", "Shorten the value.", key
            )
        if _RESERVED_VARIABLE_PATTERN.fullmatch(name):
            raise PolicyValidationError("is set by the sandbox", "Remove it.", key)
        if _SECRET_VARIABLE_PATTERN.fullmatch(name) or redact_text(value) != value:
            raise PolicyValidationError(
                "looks like a secret", "Remove it: the agent can read and send environment variables.", key
            )


def _validate_network_settings(policy: Policy) -> Policy:
    """Validate the URLs and hosts in `[downloads]` and `[tools]`, and normalize the hosts."""
    downloads, tools = policy.downloads, policy.tools
    for url, key in (
        (downloads.pip_index_url, ("downloads", "pip_index_url")),
        (downloads.npm_registry, ("downloads", "npm_registry")),
        (tools.search_base_url, ("tools", "search_base_url")),
    ):
        if url is not None:
            _check_url(url, key)
    return attrs.evolve(
        policy,
        downloads=attrs.evolve(downloads, hosts=_validate_hosts(downloads.hosts, "downloads", "hosts")),
        tools=attrs.evolve(tools, fetch_hosts=_validate_hosts(tools.fetch_hosts, "tools", "fetch_hosts")),
    )


def is_host_name(text: str) -> bool:
    """Return whether `text` is a lower-case host name with an optional port, and not an IP address."""
    return bool(_HOST_PATTERN.fullmatch(text))


def _validate_hosts(hosts: Collection[str], *key: str) -> tuple[str, ...]:
    """Validate `hosts`, and return them in lower case and without the default port 443."""
    for host in hosts:
        if not is_host_name(host.lower()):
            suggestion = 'Write each like "docs.example.org": no https://, path, wildcard or IP address.'
            raise PolicyValidationError(
                f'has "{escape_for_display(host, 80)}", which is not a host name', suggestion, key
            )
    return tuple(host.lower().removesuffix(":443") for host in hosts)


def _require_in_range(value: int | Decimal | None, bounds: tuple[int, int], *key: str) -> None:
    """Raise an error for `key` unless `value` is None or within the inclusive `bounds`."""
    minimum, maximum = bounds
    if value is not None and not (Decimal(value).is_finite() and minimum <= value <= maximum):
        raise PolicyValidationError(
            f"cannot be {escape_for_display(value, 30)}", f"Use a value from {minimum:,} to {maximum:,}.", key
        )


def _check_names(names: Collection[str], pattern: re.Pattern[str], table: str, suggestion: str) -> None:
    """Require at least one name in `table`, each matching `pattern` and unique ignoring case."""
    if not names:
        raise PolicyValidationError(
            "is empty", "Add one. `codex-api policy template` prints a complete policy.", (table,)
        )
    lowercase_names = set()
    for name in names:
        if not pattern.fullmatch(name):
            raise PolicyValidationError("is not a valid name", suggestion, (table, name))
        if name.lower() in lowercase_names:
            raise PolicyValidationError(
                "differs from another name only in letter case", "Keep one of them.", (table, name)
            )
        lowercase_names.add(name.lower())


def _resolve_reference(reference: str, names: Collection[str], *key: str) -> str:
    """Return the element of `names` that equals `reference`, ignoring case if none matches exactly."""
    if reference in names:
        return reference
    for name in names:
        if name.lower() == reference.lower():
            return name
    raise PolicyValidationError(
        f'names "{escape_for_display(reference, 80)}", which the policy does not define',
        suggest_closest_choice(reference, names),
        key,
    )


def _validate_model(name: str, model: Model, policy: Policy) -> Model:
    """Validate the limits and prices of `model`, and return it with its pool name resolved."""
    _require_in_range(model.context_window, (1_000, 100_000_000), "models", name, "context_window")
    _require_in_range(model.max_output_tokens, _OUTPUT_TOKENS_RANGE, "models", name, "max_output_tokens")
    prices = {key: usd for key, usd in attrs.asdict(model).items() if isinstance(usd, Decimal)}
    for key, usd in prices.items():
        _require_in_range(usd, (0, 100_000), "models", name, key)
    for key in ("input_usd_per_million", "output_usd_per_million"):
        if prices and key not in prices:
            raise PolicyValidationError(
                "is missing", "Set both the input and the output price, or no price.", ("models", name, key)
            )
    return attrs.evolve(model, pool=_resolve_reference(model.pool, policy.pools, "models", name, "pool"))


def _check_defaults(policy: Policy) -> None:
    defaults = policy.defaults
    _require_in_range(defaults.max_output_tokens, _OUTPUT_TOKENS_RANGE, "defaults", "max_output_tokens")
    min_output_range = (_OUTPUT_TOKENS_RANGE[0], defaults.max_output_tokens)
    _require_in_range(defaults.min_output_tokens, min_output_range, "defaults", "min_output_tokens")
    _require_in_range(defaults.request_deadline_seconds, (1, 900), "defaults", "request_deadline_seconds")
    _require_in_range(defaults.max_wait_seconds, (0, 240), "defaults", "max_wait_seconds")
    if policy.billing == "free-only" and defaults.service_tier != "standard":
        raise PolicyValidationError(
            f'cannot be "{defaults.service_tier}" while billing is free-only, as only standard is ever free',
            'Use "standard", or set billing = "metered".',
            ("defaults", "service_tier"),
        )


def _check_pool(name: str, policy: Policy) -> None:
    pool = policy.pools[name]
    _require_in_range(pool.daily_tokens, (1, 10**12), "pools", name, "daily_tokens")
    if len(pool.label or "") > _MAX_LABEL_LENGTH:
        raise PolicyValidationError(
            f"is over {_MAX_LABEL_LENGTH} characters", "Shorten it.", ("pools", name, "label")
        )
    for character in pool.label or "":
        if not character.isprintable():
            message = f"has the invisible character U+{ord(character):04X}"
            raise PolicyValidationError(
                message, "Write it on one line, with plain spaces.", ("pools", name, "label")
            )
    if all(model.pool != name for model in policy.models.values()):
        raise PolicyValidationError(
            "has no model", f'Set pool = "{name}" on a model, or remove the pool.', ("pools", name)
        )


def _check_url(url: str, key: KeyPath) -> None:
    """Require an HTTPS URL, or HTTP on loopback, with no credentials, query or fragment."""
    try:
        parts = urlsplit(url)
        is_valid = (
            parts.hostname and parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc)
        )
    except ValueError:
        is_valid = False
    if not is_valid or parts.scheme not in ("http", "https") or not re.fullmatch(r"[!-~]+", url):
        raise PolicyValidationError(
            "is not a valid base URL",
            'Write it like "https://api.openai.com/v1", with no credentials, query or fragment.',
            key,
        )
    if parts.scheme == "http" and not _LOOPBACK_PATTERN.fullmatch(parts.hostname or ""):
        raise PolicyValidationError(
            "would send the key unencrypted", "Use https; http is allowed only on loopback.", key
        )
