"""The values of `Turn.stop_reason` that mean that a response was truncated.

They are separate from `turn`, because the Herdr badge reads them and must not import attrs.
"""

from typing import Final, Literal

OUTPUT_CAP_STOP_REASONS: Final = frozenset({"max_output_tokens", "max_tokens", "length"})
"""The response reached its output cap, as the Responses, Messages and Chat Completions APIs report it."""

INCOMPLETE_STOP_REASONS: Final = OUTPUT_CAP_STOP_REASONS | {"model_context_window_exceeded", "content_filter"}
"""The provider truncated the response: at its output cap, at the context window, or by a content filter."""


def classify_stop_reason(stop_reason: str | None) -> Literal["completed", "incomplete"] | None:
    """Derive `Turn.status` from the stop reason of a response that reported no error.

    Args:
        stop_reason: The provider's reason for ending the response, or None if it reported none.

    Returns:
        `incomplete` for a truncated response, `completed` for any other reason, or None if there is none.
    """
    if not stop_reason:
        return None
    return "incomplete" if stop_reason in INCOMPLETE_STOP_REASONS else "completed"
