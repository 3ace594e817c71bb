"""The policy schema. Each class is a TOML table, and each field is a key of that table."""

from datetime import date
from decimal import Decimal
from typing import Any, Final, Literal

import attrs

from ccxray_core.text import escape_for_display

from ..errors import Code, Refused

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]
"""A reasoning effort."""
Tier = Literal["standard", "fast", "flex", "ultrafast"]
"""A service tier."""

_DEFAULT_MIN_OUTPUT_TOKENS: Final = 4096
_DEFAULT_DEADLINE_SECONDS: Final = 600
_DEFAULT_FLEX_DEADLINE_SECONDS: Final = 900
BASE_URLS: Final = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "xai": "https://api.x.ai/v1",
}


# A slotted attrs class is created twice, which `codex-api usage` would pay for at every start.
@attrs.frozen(kw_only=True, slots=False)
class Defaults:
    """The `[defaults]` table.

    Attributes:
        model: The name of the default model.
        reasoning_effort: The default reasoning effort.
        service_tier: The tier on which requests to OpenAI, except embeddings, are sent.
        max_output_tokens: The output cap, reasoning included, of a model that sets none.
        min_output_tokens: The lowest value to which the cap may be reduced to fit the remaining budget. None
            means 4,096, or the cap if that is lower.
        request_deadline_seconds: The request timeout. None means 600, or 900 on the flex tier.
        max_wait_seconds: How long a request may wait for holds in flight to end.
    """

    model: str
    reasoning_effort: Effort = "medium"
    service_tier: Tier = "standard"
    max_output_tokens: int = 16_384
    min_output_tokens: int | None = None
    request_deadline_seconds: int | None = None
    max_wait_seconds: int = 60


@attrs.frozen(kw_only=True, slots=False)
class Pool:
    """A `[pools.NAME]` table: a daily token budget that one or more models share.

    Attributes:
        daily_tokens: The input plus output tokens per UTC day, before the safety margin.
        label: The display name, or None.
    """

    daily_tokens: int
    label: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class Model:
    """A `[models.ID]` table. Prices are in dollars per million tokens.

    Attributes:
        pool: The name of the pool that is charged.
        provider: The provider that serves the model.
        context_window: The maximum number of input tokens, or None if the policy sets no maximum.
        max_output_tokens: The output cap, or None for `defaults.max_output_tokens`.
        reasoning_efforts: The allowed reasoning efforts, or None to allow every effort.
        input_usd_per_million: The input price, or None to use the price catalog.
        output_usd_per_million: The output price, or None to use the price catalog.
        cached_input_usd_per_million: The cache read price, or None for the input price.
        cache_write_usd_per_million: The cache write price, or None for the input price.
        long_cache_write_usd_per_million: The write price for a cache lifetime of an hour or more, or None for
            the cache write price.
    """

    pool: str
    provider: Literal["openai", "anthropic", "xai"] = "openai"
    context_window: int | None = None
    max_output_tokens: int | None = None
    reasoning_efforts: tuple[Effort, ...] | None = None
    input_usd_per_million: Decimal | None = None
    output_usd_per_million: Decimal | None = None
    cached_input_usd_per_million: Decimal | None = None
    cache_write_usd_per_million: Decimal | None = None
    long_cache_write_usd_per_million: Decimal | None = None


@attrs.frozen(kw_only=True, slots=False)
class Provider:
    """A `[providers.NAME]` table.

    Attributes:
        base_url: The base URL of the API, or None for the provider's public endpoint.
    """

    base_url: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class Spending:
    """The `[spending]` table: dollar limits for all providers together.

    Attributes:
        daily_usd: The limit per UTC day, or None for no limit.
        monthly_usd: The limit per UTC month, or None for no limit.
        prices_valid_until: The last day on which the policy's prices may be used, or None if they do not
            expire.
    """

    daily_usd: Decimal | None = None
    monthly_usd: Decimal | None = None
    prices_valid_until: date | None = None


@attrs.frozen(kw_only=True, slots=False)
class Controls:
    """The `[controls]` table: limits and circuit breakers for each run.

    Attributes:
        max_tokens: The maximum number of tokens, or None for no limit.
        max_usd: The maximum cost in dollars, or None for no limit.
        max_requests: The maximum number of requests, or None for no limit.
        repeated_errors: The number of consecutive identical errors that pauses a run. 0 disables the check.
        repeated_calls: The number of identical tool calls with identical results that stops a session. 0
            disables the check.
        min_free_disk_mb: The free disk space below which requests are refused. 0 disables the check.
    """

    max_tokens: int | None = None
    max_usd: Decimal | None = None
    max_requests: int | None = None
    repeated_errors: int = 10
    repeated_calls: int = 8
    min_free_disk_mb: int = 128


@attrs.frozen(kw_only=True, slots=False)
class SandboxSettings:
    """The `[sandbox]` table.

    Attributes:
        base_image: The base of the Docker image.
        build_network: The network of the image build, or None for Docker's default.
        ca_bundle: The path of a PEM file that the image build trusts, or None.
        apt_packages: Additional Debian packages to install in the image.
        env: Additional environment variables inside the sandbox.
        dev_port: A port in the sandbox to forward to the host's loopback interface, or None.
        memory_mb: The memory limit in Docker.
        max_processes: The process limit in Docker.
        git_commits: Whether the agent may commit to the project's repository.
    """

    base_image: str = "debian:trixie-slim"
    build_network: str | None = None
    ca_bundle: str | None = None
    apt_packages: tuple[str, ...] = ()
    env: dict[str, str] = attrs.field(factory=dict)
    dev_port: int | None = None
    memory_mb: int = 8192
    max_processes: int = 4096
    git_commits: bool = False


@attrs.frozen(kw_only=True, slots=False)
class Downloads:
    """The `[downloads]` table.

    Attributes:
        hosts: The host names from which the sandbox may download packages, each with `:port` unless the port
            is 443.
        pip_index_url: The package index of pip and uv, or None for their default.
        npm_registry: The registry of npm, or None for its default.
    """

    hosts: tuple[str, ...] = ()
    pip_index_url: str | None = None
    npm_registry: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class Tools:
    """The `[tools]` table.

    Attributes:
        fetch_hosts: The host names that the `fetch` tool may read.
        search_provider: The provider of the search tool, or None to disable search.
        search_base_url: The base URL of the search API, or None for the provider's default.
    """

    fetch_hosts: tuple[str, ...] = ()
    search_provider: Literal["tavily", "exa", "brave"] | None = None
    search_base_url: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class Policy:
    """The settings that determine which requests may be sent. Use `parse_policy` to create one.

    Attributes:
        billing: `free-only` requires evidence that usage is free; `metered` accepts charges.
        safety_margin_percent: The percentage of each pool that is excluded from its ceiling.
        warning_percent: The percentage of a limit at which a warning is issued.
        defaults: The default model and request settings.
        pools: The daily token pools, by name.
        models: The allowed models, by the provider's model id.
        providers: The provider overrides, by provider name.
        spending: The dollar limits.
        controls: The limits and circuit breakers of each run.
        sandbox: The sandbox settings.
        downloads: The package download settings.
        tools: The settings of the fetch and search tools.
    """

    billing: Literal["free-only", "metered"] = "free-only"
    safety_margin_percent: int = 5
    warning_percent: int = 90
    defaults: Defaults
    pools: dict[str, Pool]
    models: dict[str, Model]
    providers: dict[str, Provider] = attrs.field(factory=dict)
    spending: Spending = Spending()
    controls: Controls = Controls()
    sandbox: SandboxSettings = SandboxSettings()
    downloads: Downloads = Downloads()
    tools: Tools = Tools()

    def to_json(self) -> dict[str, Any]:
        """Convert the policy to nested dictionaries.

        Returns:
            The tables of the file, with defaults filled in. Prices remain `Decimal`, and dates remain `date`.
        """
        return attrs.asdict(self)

    def get_model(self, name: object) -> Model:
        """Return the settings of the model `name`.

        Args:
            name: The model's name.

        Raises:
            Refused: `name` is not a model in the policy.
        """
        if not isinstance(name, str) or name not in self.models:
            approved_models = ", ".join(self.models)
            raise Refused(
                Code.MODEL_NOT_ALLOWED,
                f"Model {escape_for_display(name, 80)} is not one of: {approved_models}.",
            )
        return self.models[name]

    def resolve_model_name(self, reported_model: str | None, provider: str | None = None) -> str:
        """Find the policy's name for the model that an agent is using.

        Args:
            reported_model: The model that the provider reported, which may have a suffix such as a date. None
                if there has been no response yet.
            provider: The provider that the agent uses, or None if unknown.

        Returns:
            The longest name in `models` that equals `reported_model`, or precedes a hyphen at its start.
                Without a match, the default model, unless it is another provider's and the policy has a model
                of `provider`: then the first such model.
        """
        matching_names = [name for name in self.models if f"{reported_model}-".startswith(f"{name}-")]
        if reported_model and matching_names:
            return max(matching_names, key=len)
        provider_models = [name for name, model in self.models.items() if model.provider == provider]
        if provider_models and self.defaults.model not in provider_models:
            return provider_models[0]
        return self.defaults.model

    def get_pool_ceiling(self, pool: str) -> int:
        """Return the daily tokens of `pool` minus the safety margin.

        Args:
            pool: The name of a pool in the policy.
        """
        return self.pools[pool].daily_tokens * (100 - self.safety_margin_percent) // 100

    def get_max_output_tokens(self, model: str) -> int:
        """Return the output cap of `model`, or the default cap if the model sets none.

        Args:
            model: The name of a model in the policy.
        """
        return self.get_model(model).max_output_tokens or self.defaults.max_output_tokens

    def get_min_output_tokens(self, model: str) -> int:
        """Return the lowest value to which the output cap of `model` may be reduced to fit the budget."""
        return min(
            self.defaults.min_output_tokens or _DEFAULT_MIN_OUTPUT_TOKENS, self.get_max_output_tokens(model)
        )

    def get_default_effort(self, model: str) -> Effort | None:
        """Return the default effort if `model` allows it, else its first allowed effort, else None."""
        allowed_efforts = self.get_model(model).reasoning_efforts
        if allowed_efforts is None or self.defaults.reasoning_effort in allowed_efforts:
            return self.defaults.reasoning_effort
        return allowed_efforts[0] if allowed_efforts else None

    def get_base_url(self, provider: str) -> str:
        """Return the base URL of `provider`, without a trailing slash.

        Args:
            provider: The provider's name, such as `openai`.
        """
        return (self.providers.get(provider, Provider()).base_url or BASE_URLS[provider]).rstrip("/")

    def get_service_tier(self, model: str) -> Tier:
        """Return the service tier of `model`: `standard` for embeddings and providers other than OpenAI."""
        has_tiers = self.get_model(model).provider == "openai" and not model.startswith("text-embedding-")
        return self.defaults.service_tier if has_tiers else "standard"

    @property
    def deadline_seconds(self) -> int:
        """The request timeout in seconds."""
        # Flex requests queue at the provider, which recommends a timeout of 15 minutes.
        return self.defaults.request_deadline_seconds or (
            _DEFAULT_FLEX_DEADLINE_SECONDS
            if self.defaults.service_tier == "flex"
            else _DEFAULT_DEADLINE_SECONDS
        )
