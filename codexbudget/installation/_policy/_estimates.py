"""An estimate of the requests that a pool allows, to show when a policy is reviewed."""

from typing import Final

from ...policy import Policy

TYPICAL_REQUEST_TOKENS: Final = 25_000
"""The assumed request size, for estimates only: Codex's prompt of about 12,000 tokens, and as much input."""


def estimate_requests_per_day(policy: Policy, pool: str) -> int:
    """Estimate the number of requests that a pool allows each day.

    Args:
        policy: The policy that defines the pool.
        pool: The pool's name.

    Returns:
        The pool's ceiling divided by `TYPICAL_REQUEST_TOKENS`, rounded down.
    """
    return policy.get_pool_ceiling(pool) // TYPICAL_REQUEST_TOKENS
