"""Pure analysis of recorded turns: totals, context windows, session health and token attribution."""

lazy from ._attention import Attention, AttentionLevel, Confidence, Ranked, attention
lazy from ._attribution import (
    Attribution,
    ContextSample,
    LargeResult,
    Makeup,
    ShareKind,
    TokenShare,
    attribute,
    compute_context_composition as compute_context_composition,
)
lazy from ._context_window import (
    ContextUse,
    ContextWindow,
    WindowSource,
    compute_context_percent as compute_context_percent,
    context_use,
    context_window,
)
lazy from ._mcp_overhead import Footprint, Recommendation, footprint
lazy from ._prompt_cache import (
    CacheMissCause,
    detect_cache_miss as detect_cache_miss,
    estimate_cache_expiry as estimate_cache_expiry,
    has_prompt_broken_cache as has_prompt_broken_cache,
)
lazy from ._request_diff import (
    DiffLine,
    RequestDiff,
    RequestSnapshot as RequestSnapshot,
    diff_lines as diff_lines,
    diff_requests as diff_requests,
)
lazy from ._resolved_turn import PromptMetadata, Step, TurnTokenCounts
lazy from ._serialization import plain
lazy from ._session_health import (
    HealthLevel,
    HealthSignal,
    SessionHealth,
    compute_session_health as compute_session_health,
)
lazy from ._session_summary import ALERT_TURN_COUNT as ALERT_TURN_COUNT, Band, Summary
lazy from ._thread_timeline import Lane, TurnInterval, build_thread_timelines as build_thread_timelines
lazy from ._totals import Cost, Totals
lazy from ._turn_summary import MAIN_ROLES as MAIN_ROLES, Brief, ToolCallSummary

__all__ = [
    "Attention",
    "AttentionLevel",
    "Attribution",
    "Band",
    "Brief",
    "CacheMissCause",
    "Confidence",
    "ContextSample",
    "ContextUse",
    "ContextWindow",
    "Cost",
    "DiffLine",
    "Footprint",
    "HealthLevel",
    "HealthSignal",
    "Lane",
    "LargeResult",
    "Makeup",
    "PromptMetadata",
    "Ranked",
    "Recommendation",
    "RequestDiff",
    "SessionHealth",
    "ShareKind",
    "Step",
    "Summary",
    "TokenShare",
    "ToolCallSummary",
    "Totals",
    "TurnInterval",
    "TurnTokenCounts",
    "WindowSource",
    "attention",
    "attribute",
    "context_use",
    "context_window",
    "footprint",
    "plain",
]
