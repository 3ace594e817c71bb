"""Expiry of the provider's prompt cache, and detection of cache misses."""

from collections.abc import Sequence
from typing import Final, Literal, Protocol

from ..frozen_value import FrozenValue
from ._turn_summary import Brief

CacheMissCause = Literal["idle", "prompt_changed", "model_changed", "other"]
"""Why a turn did not read the prompt cache."""

# For each provider, the default cache lifetime and that of a long write. xAI publishes none.
_TTL_SECONDS: Final[dict[str | None, tuple[int, int]]] = {
    "anthropic": (300, 3_600),
    "openai": (1_800, 43_200),
}
_DEFAULT_TTL_SECONDS: Final = (300, 3_600)
_MIN_MISS_TOKENS: Final = 2_048
_MAX_BROKEN_HIT_RATE: Final = 0.05
_MIN_HIT_RATE_DROP: Final = 0.2


class CacheableTurn(Protocol):
    """The fields of a turn that cache miss detection requires."""

    @property
    def provider(self) -> str | None: ...
    @property
    def model(self) -> str | None: ...
    @property
    def started_at(self) -> float | None: ...
    @property
    def prompt_hash(self) -> object: ...
    @property
    def context_tokens(self) -> int | None: ...
    @property
    def cache_read_tokens(self) -> int | None: ...
    @property
    def long_cache_write_tokens(self) -> int | None: ...


class CacheMiss(FrozenValue):
    """Input that was expected in the prompt cache but was not read from it.

    Attributes:
        tokens: The tokens that the previous request included but that were billed as uncached.
        cause: The likely cause: `idle`, `prompt_changed`, `model_changed` or `other`.
    """

    tokens: int
    cause: CacheMissCause


def detect_cache_miss(previous: CacheableTurn, current: CacheableTurn) -> CacheMiss | None:
    """Detect a cache miss between consecutive turns of one conversation.

    Args:
        previous: The earlier turn.
        current: The next turn.

    Returns:
        The miss, or `None` if a count is unknown, fewer than 2,048 tokens were missed, or the context shrank,
            which indicates compaction.
    """
    previous_tokens, current_tokens, cache_read_tokens = (
        previous.context_tokens,
        current.context_tokens,
        current.cache_read_tokens,
    )
    if previous_tokens is None or current_tokens is None or cache_read_tokens is None:
        return None
    if current_tokens < previous_tokens or previous_tokens - cache_read_tokens < _MIN_MISS_TOKENS:
        return None
    ttl_seconds = _TTL_SECONDS.get(previous.provider, _DEFAULT_TTL_SECONDS)[
        bool(previous.long_cache_write_tokens)
    ]
    cause: CacheMissCause = "other"
    if current.model != previous.model:
        cause = "model_changed"
    elif (
        current.started_at and previous.started_at and current.started_at - previous.started_at > ttl_seconds
    ):
        cause = "idle"
    elif current.prompt_hash and previous.prompt_hash and current.prompt_hash != previous.prompt_hash:
        cause = "prompt_changed"
    return CacheMiss(previous_tokens - cache_read_tokens, cause)


def has_prompt_broken_cache(previous: Brief, current: Brief) -> bool:
    """Check whether a change to the system prompt or tools invalidated a cache that was in use.

    Args:
        previous: The earlier turn.
        current: The next turn of the same conversation.

    Returns:
        True if the prompt changed and the hit rate fell by at least 20 percentage points to 5% or less.
    """
    miss, previous_hit_rate, hit_rate = (
        detect_cache_miss(previous, current),
        previous.cache_hit_rate or 0,
        current.cache_hit_rate or 0,
    )
    return (
        miss is not None
        and miss.cause == "prompt_changed"
        and hit_rate <= _MAX_BROKEN_HIT_RATE
        and previous_hit_rate - hit_rate >= _MIN_HIT_RATE_DROP
    )


def estimate_cache_expiry(main_turns: Sequence[Brief]) -> float | None:
    """Estimate when a conversation's prompt cache expires if no further request renews it.

    Args:
        main_turns: The conversation's turns, in chronological order.

    Returns:
        The time in Unix seconds, or `None` if nothing is cached or the lifetime is unknown.
    """
    last_turn = next((turn for turn in reversed(main_turns) if turn.output_tokens is not None), None)
    if last_turn is None or last_turn.started_at is None or last_turn.provider not in _TTL_SECONDS:
        return None
    if last_turn.provider == "anthropic" and not (
        last_turn.cache_read_tokens or last_turn.cache_write_tokens
    ):
        return None
    last_write_turn = next((turn for turn in reversed(main_turns) if turn.cache_write_tokens), last_turn)
    return (
        last_turn.started_at + _TTL_SECONDS[last_turn.provider][bool(last_write_turn.long_cache_write_tokens)]
    )
