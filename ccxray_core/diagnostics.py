"""The result of one check of a `doctor` command."""

from typing import Literal

import attrs


@attrs.frozen
class Check:
    """The result of one diagnostic check.

    Attributes:
        name: The component that was checked, such as `ledger`.
        status: `ok`, `note` for a warning, or `problem` for a failure.
        detail: What was found and, for a failure, the next step.
        code: The stable error code of a failure, or None if it has none.
    """

    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    code: str | None = None
