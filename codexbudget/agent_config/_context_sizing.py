"""An agent's compaction threshold, which is derived from its pool's ceiling."""

from typing import Final

from ..policy import Policy

# Below this threshold, Codex's own prompt fills so much of the context that it compacts on almost every turn.
_MIN_COMPACTION_TOKENS: Final = 32_000
_FULL_CONTEXTS_PER_DAY: Final = 8
_MAX_CONTEXT_PERCENT: Final = 80


def compute_compaction_threshold(policy: Policy, model: str, context_window: int) -> int:
    """Return the context size, in tokens, at which an agent should compact its conversation.

    Every request is charged for the whole context, so a smaller pool gets a lower threshold. The result is at
    most 80% of `context_window`.
    """
    pool_threshold = max(
        _MIN_COMPACTION_TOKENS,
        policy.get_pool_ceiling(policy.get_model(model).pool) // _FULL_CONTEXTS_PER_DAY,
    )
    return min(pool_threshold, context_window * _MAX_CONTEXT_PERCENT // 100)
