"""Model capabilities that cannot be read from a request. The Herdr badge imports this module."""

import re
from typing import Final

# The pattern is compiled on first use, because most start-ups do not need it.
_SHORT_CONTEXT_MODEL_PATTERN: Final = r"claude-(?:3|haiku-4|opus-4(?:-[015])?(?:-\d{8})?$)"


def is_short_context_model(model: str) -> bool:
    """Check whether a model is a Claude model that has no long context window.

    Claude Code also sends the long-context beta header with these models, so the header alone is unreliable.

    Args:
        model: The model's name, in lower case.

    Returns:
        Whether the model ignores the long-context beta header.
    """
    return "claude" in model and re.search(_SHORT_CONTEXT_MODEL_PATTERN, model) is not None
