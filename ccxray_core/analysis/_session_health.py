"""Session health: the severity of the worst signal plus 0.3 times that of the second worst."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import Final, Literal

from ..frozen_value import FrozenValue
from ..stop_reasons import OUTPUT_CAP_STOP_REASONS
from ._context_window import ContextUse
from ._turn_summary import MAIN_ROLES, Brief

HealthLevel = Literal["sunny", "fair", "cloudy", "rainy", "stormy"]
"""A session's health, from best to worst."""

_LEVEL_UPPER_BOUNDS: Final[tuple[tuple[float, HealthLevel], ...]] = (
    (0.35, "sunny"),
    (0.55, "fair"),
    (0.75, "cloudy"),
    (0.95, "rainy"),
)
_RECENT_TURN_COUNT: Final = 10
_BASELINE_LATENCY_SECONDS: Final = 20
_LONG_REPLY_TOKENS: Final = 16_000
_COMPACTION_DROP_FRACTION: Final = 0.15
_SECOND_SIGNAL_WEIGHT: Final = 0.3
_MIN_LATENCY_SAMPLES: Final = 5
_CACHE_WARMUP_TURNS: Final = 3
_MIN_CACHEABLE_TOKENS: Final = 1_000
_MIN_HIT_RATE_SAMPLES: Final = 3
_MIN_STUCK_STREAK: Final = 10
_CLUSTER_SIZE: Final = 5
_MIN_CLUSTER_OUTCOMES: Final = 3
_MIN_ERROR_RATE_OUTCOMES: Final = 10


class HealthSignal(FrozenValue):
    """One input to a session's health score.

    Attributes:
        name: `context`, `compaction`, `truncation`, `latency`, `cache`, `stuck`, `error_cluster` or `errors`.
        severity: The severity, from 0 to 1.
        evidence: A phrase that describes the measurement.
    """

    name: str
    severity: float
    evidence: str


class SessionHealth(FrozenValue):
    """The health of a session.

    Attributes:
        signals: The signals, most severe first. Those with too little data or zero severity are omitted.
    """

    signals: tuple[HealthSignal, ...]

    @property
    def score(self) -> float:
        """The highest severity plus 0.3 times the second highest."""
        return sum(
            signal.severity * weight
            for signal, weight in zip(self.signals, (1, _SECOND_SIGNAL_WEIGHT), strict=False)
        )

    @property
    def level(self) -> HealthLevel:
        """The score's category, from best to worst: `sunny`, `fair`, `cloudy`, `rainy` or `stormy`."""
        return next(
            (level for upper_bound, level in _LEVEL_UPPER_BOUNDS if self.score < upper_bound), "stormy"
        )


def compute_session_health(latest_turns: Sequence[Brief], context: ContextUse) -> SessionHealth:
    """Compute the health of a session.

    Args:
        latest_turns: The session's latest turns, in chronological order. Subagent turns and side calls other
            than compaction are ignored.
        context: The current context utilization of the main conversation.

    Returns:
        The health, with each signal whose severity is above zero.
    """
    main_turns = [turn for turn in latest_turns if turn.role in MAIN_ROLES]
    # One compaction may take several requests, so consecutive ones count once.
    purposes = [turn.purpose for turn in latest_turns if turn.thread_id is None]
    runs = groupby(purpose for purpose in purposes if purpose in (None, "compaction"))
    compaction_count = sum(purpose == "compaction" for purpose, _ in runs)
    signals = [
        *_check_context_utilization(context),
        *_check_compactions(max(compaction_count, _count_context_drops(main_turns, context))),
        *_check_truncation(main_turns),
        *_check_latency(main_turns),
        *_check_cache_hit_rate(main_turns),
        *_check_command_failures(main_turns),
    ]
    return SessionHealth(
        tuple(
            sorted((signal for signal in signals if signal.severity > 0), key=lambda signal: -signal.severity)
        )
    )


def _normalize_to_range(value: float, lower_bound: float, upper_bound: float) -> float:
    """Map `value` linearly from `lower_bound`..`upper_bound` to 0..1, clamping the result."""
    return min(1, max(0, (value - lower_bound) / (upper_bound - lower_bound)))


def _compute_quantile(values: Sequence[float], fraction: float) -> float:
    """Return the linearly interpolated quantile `fraction`, below 1, of two or more `values`.

    The result equals that of `statistics`, whose import would take a tenth of a badge's running time.
    """
    sorted_values, (index, weight) = sorted(values), divmod((len(values) - 1) * fraction, 1)
    return sorted_values[int(index)] * (1 - weight) + sorted_values[int(index) + 1] * weight


def _take_recent_samples(samples: Iterator[float | None]) -> list[float]:
    """Return the first `_RECENT_TURN_COUNT` known values of `samples`, which are newest first."""
    return list(islice((sample for sample in samples if sample is not None), _RECENT_TURN_COUNT))


def _check_context_utilization(context: ContextUse) -> Iterator[HealthSignal]:
    """Yield the `context` signal, whose severity rises from 0 at 40% utilization to 1 at 100%."""
    # A window that is only a hint from local settings is displayed, but never raises a signal.
    if context.percent is not None and context.window and context.window.source != "imported":
        yield HealthSignal(
            "context", _normalize_to_range(context.percent, 40, 100), f"the context is {context} full"
        )


def _count_context_drops(turns: Sequence[Brief], context: ContextUse) -> int:
    """Count the large drops in context size, or return 0 if the context window is unknown.

    Some transcripts have no other record of compaction.
    """
    if context.window is None:
        return 0
    sizes = [size for turn in turns if (size := turn.context_tokens) is not None]
    min_drop_tokens = context.window.size_tokens * _COMPACTION_DROP_FRACTION
    return sum(
        previous_size - current_size > min_drop_tokens for previous_size, current_size in pairwise(sizes)
    )


def _check_compactions(compaction_count: int) -> Iterator[HealthSignal]:
    """Yield the `compaction` signal if `compaction_count` is not zero."""
    if compaction_count:
        yield HealthSignal(
            "compaction",
            0.4 if compaction_count == 1 else 0.6,
            "compacted " + ("once" if compaction_count == 1 else f"{compaction_count} times"),
        )


def _check_truncation(turns: Sequence[Brief]) -> Iterator[HealthSignal]:
    """Yield the `truncation` signal if a long reply reached its output limit."""
    truncated_turns = [turn for turn in turns if turn.stop_reason in OUTPUT_CAP_STOP_REASONS]
    if any((turn.output_tokens or 0) >= _LONG_REPLY_TOKENS for turn in truncated_turns):
        yield HealthSignal("truncation", 0.5, "a long reply was cut off by its output cap")


def _check_latency(turns: Sequence[Brief]) -> Iterator[HealthSignal]:
    """Yield the `latency` signal from the upper quartile of recent durations, given at least five."""
    durations = _take_recent_samples(turn.duration_seconds for turn in reversed(turns) if turn.responses == 1)
    if len(durations) >= _MIN_LATENCY_SAMPLES:
        upper_quartile = _compute_quantile(durations, 0.75)
        yield HealthSignal(
            "latency",
            _normalize_to_range(upper_quartile / _BASELINE_LATENCY_SECONDS, 1, 3),
            f"a quarter of recent turns took {upper_quartile:.0f} s or more",
        )


def _check_cache_hit_rate(turns: Sequence[Brief]) -> Iterator[HealthSignal]:
    """Yield the `cache` signal from the median of recent Anthropic hit rates, given at least three."""
    # Skip the first turns, which populate the cache, and contexts that are too short to be cached.
    hit_rates = _take_recent_samples(
        turn.cache_hit_rate
        for turn in reversed(turns[_CACHE_WARMUP_TURNS:])
        if turn.provider == "anthropic" and (turn.context_tokens or 0) >= _MIN_CACHEABLE_TOKENS
    )
    if len(hit_rates) >= _MIN_HIT_RATE_SAMPLES:
        rate = _compute_quantile(hit_rates, 0.5)
        yield HealthSignal("cache", 0.5 - rate, f"only {rate:.0%} of recent input came from the cache")


def _check_command_failures(turns: Sequence[Brief]) -> Iterator[HealthSignal]:
    """Yield the `stuck`, `error_cluster` and `errors` signals from the outcomes of shell commands."""
    failure_counts = [call.failures for turn in turns for call in turn.calls if "Bash" in call.names]
    outcomes = [None if count is None else count > 0 for count in failure_counts]
    if not any(outcomes):
        return
    known_outcomes = [failed for failed in outcomes if failed is not None]
    streak = max((len(list(group)) for failed, group in groupby(known_outcomes) if failed), default=0)
    if streak >= _MIN_STUCK_STREAK:
        yield HealthSignal("stuck", 0.9, f"{streak} commands failed in a row")
    windows = (
        [outcome for outcome in outcomes[start : start + _CLUSTER_SIZE] if outcome is not None]
        for start in range(max(1, len(outcomes) - _CLUSTER_SIZE + 1))
        if True in outcomes[start : start + _CLUSTER_SIZE]
    )
    worst_failure_rate = max(
        (sum(window) / len(window) for window in windows if len(window) >= _MIN_CLUSTER_OUTCOMES), default=0
    )
    yield HealthSignal(
        "error_cluster",
        worst_failure_rate / 2,
        f"{worst_failure_rate:.0%} of a series of consecutive commands failed",
    )
    if len(known_outcomes) >= _MIN_ERROR_RATE_OUTCOMES:
        yield HealthSignal(
            "errors",
            _normalize_to_range(sum(known_outcomes) / len(known_outcomes), 0, 0.4),
            f"{sum(known_outcomes)} of {len(known_outcomes)} commands failed",
        )
