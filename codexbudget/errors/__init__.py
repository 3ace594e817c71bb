"""The exception classes, with the stable error codes and their explanations.

Every command imports this package, so the explanations, which need attrs, load only when they are used.
"""

from collections.abc import Iterable
from typing import Self

from ._codes import Code as Code
lazy from ._explanations import Explanation as Explanation, explain as explain


class BudgetError(Exception):
    """The base class of codexbudget's errors. `str(error)` is `MESSAGE NEXT_STEP [CODE]`.

    Args:
        code: The stable error code.
        message: The cause of the error, as one or more sentences.
        next_step: How to resolve the error. The default is `explain(code).next_step`.

    Attributes:
        code: The stable error code.
        message: The cause of the error.
        next_step: How to resolve the error.
    """

    code: Code
    message: str
    next_step: str

    def __init__(self, code: Code, message: str, next_step: str | None = None) -> None:
        super().__init__(code, message, next_step)
        self.code, self.message = code, message
        self.next_step = next_step or explain(code).next_step

    def __str__(self) -> str:
        return f"{self.message} {self.next_step} [{self.code}]"

    def to_json(self) -> list[str]:
        """Convert the error to the form in which it is sent to another process.

        Returns:
            `[code, message, next_step]`.
        """
        return [self.code.value, self.message, self.next_step]

    @classmethod
    def from_json(cls, fields: Iterable[str]) -> Self:
        """Rebuild an error as an instance of this class.

        Args:
            fields: The output of `to_json`.

        Returns:
            The error.

        Raises:
            ValueError: `fields` does not have three items, or its code is unknown.
        """
        code, message, next_step = fields
        return cls(Code(code), message, next_step)


class Refused(BudgetError):
    """Raised when a request must not be sent to the provider."""


class PolicyError(BudgetError):
    """Raised when a policy is unreadable or invalid."""


class SandboxError(BudgetError):
    """Raised when the sandbox cannot start or has exited."""
