"""Runs and their limits. A run is one launch together with the launches that resume it."""

from decimal import Decimal
from typing import Final

import attrs

from ..errors import BudgetError, Code
from ..policy import Controls
from ._limits import Limit, Unit, format_holder
from ._money import parse_micro_usd

MAX_RUN_CEILING: Final = 10**15
"""The largest limit that a run can have, in any unit."""

NO_SANDBOX_SUFFIX: Final = " (no sandbox)"
"""The suffix of `Run.agent` for a run on the host, whose sessions are stored apart from the sandbox's."""


def _validate_count(_limits: object, field: attrs.Attribute[int | None], value: object) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= MAX_RUN_CEILING):
        raise BudgetError(
            Code.BAD_ARGUMENT,
            f"Invalid run limit `{field.name}={value!r}`.",
            "Use an integer from 1 to 10^15.",
        )


@attrs.frozen(kw_only=True)
class RunLimits:
    """Limits for one run. If the policy's `[controls]` sets the same limit, the lower one applies.

    Attributes:
        tokens: The maximum number of tokens, or None for no limit.
        usd: The maximum cost in dollars, as a number or text such as `"2.50"`, or None for no limit.
        requests: The maximum number of requests, or None for no limit.

    Raises:
        BudgetError: `tokens` or `requests` is not a positive integer, or `usd` is not a dollar amount.
    """

    tokens: int | None = attrs.field(default=None, validator=_validate_count)
    usd: Decimal | float | str | None = attrs.field(default=None)
    requests: int | None = attrs.field(default=None, validator=_validate_count)

    def __attrs_post_init__(self) -> None:
        # The conversion raises `BudgetError` for an invalid `usd`.
        self.get_ceilings()

    def get_ceilings(self) -> dict[Unit, int]:
        """Return the limits that are set, by unit, with dollars converted to `micro_usd`."""
        ceiling_micro_usd = None if self.usd is None else parse_micro_usd(self.usd)
        ceiling_by_unit: dict[Unit, int | None] = {
            "tokens": self.tokens,
            "micro_usd": ceiling_micro_usd,
            "requests": self.requests,
        }
        return {unit: ceiling for unit, ceiling in ceiling_by_unit.items() if ceiling is not None}


@attrs.frozen(kw_only=True)
class Run:
    """One launch together with the launches that resume it.

    Attributes:
        id: The run id, which is the id of its first launch.
        started_at: The Unix time at which the latest launch of the run started.
        folder: The project directory, or None. A team's ledger stores a digest of a member's directory.
        agent: The name of the agent, or None.
        member: The team member who owns the run, or None.
        ceilings: The limits that were passed at launch, by unit.
        pause_code: The code with which requests are refused while the run is paused, or None if it is not
            paused.
        pause_message: The message of that refusal, or None if the run is not paused.
    """

    id: str
    started_at: float
    folder: str | None = None
    agent: str | None = None
    member: str | None = None
    ceilings: dict[Unit, int] = attrs.field(factory=dict)
    pause_code: Code | None = None
    pause_message: str | None = None

    def build_limits(self, controls: Controls) -> list[Limit]:
        """Build the run's limits, using for each unit the lower of `ceilings` and `controls`."""
        policy_run_limits = RunLimits(
            tokens=controls.max_tokens, usd=controls.max_usd, requests=controls.max_requests
        )
        ceilings = policy_run_limits.get_ceilings()
        for unit, ceiling in self.ceilings.items():
            ceilings[unit] = min(ceiling, ceilings.get(unit, ceiling))
        return [
            Limit(unit=unit, period="run", holder=format_holder("run", self.id), ceiling=ceiling)
            for unit, ceiling in ceilings.items()
        ]
