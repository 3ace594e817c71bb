"""The highest rates that can apply to a request, and its worst-case cost."""

import attrs

from ._money import MILLION


@attrs.frozen
class MaxRates:
    """The highest rates that can apply to a request.

    Attributes:
        input: The input rate, in millionths of a dollar per million tokens.
        output: The output rate, in the same unit.
    """

    input: int
    output: int

    def compute_cost(self, input_tokens: int, output_tokens: int) -> int:
        """Return the cost of these token counts in millionths of a dollar, rounded up."""
        return -(-(input_tokens * self.input + output_tokens * self.output) // MILLION)
