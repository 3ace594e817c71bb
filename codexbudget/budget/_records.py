"""The request record, its state machine, and its charges in each state.

The provider may have billed a request whose response was lost, so a hold never expires: it leaves `UNCERTAIN`
only through the provider's usage, the owner's reconciliation, or a release by its sender.
"""

from datetime import date, timedelta
from enum import StrEnum
from typing import Final

import attrs

from ccxray_core.turn import Usage

from ._limits import GLOBAL_HOLDER, Bucket, Charge, Period, format_holder
from ._max_rates import MaxRates
from ._periods import get_utc_day, list_billable_days


class RequestState(StrEnum):
    """The state of a request in the ledger.

    Attributes:
        REFUSED: The request exceeded a limit and was not sent.
        RESERVED: The hold is recorded, and the request may be in flight.
        SETTLED: The provider reported the usage.
        RELEASED: The request was never sent, or was rejected without being billed.
        UNCERTAIN: The request may have been billed, but no usage was received.
        RECONCILED: The owner supplied the usage of an uncertain request.
    """

    REFUSED = "refused"
    RESERVED = "reserved"
    SETTLED = "settled"
    RELEASED = "released"
    UNCERTAIN = "uncertain"
    RECONCILED = "reconciled"


_ALLOWED_TRANSITIONS: Final[dict[RequestState, set[RequestState]]] = {
    RequestState.REFUSED: set(),
    RequestState.RESERVED: {RequestState.SETTLED, RequestState.RELEASED, RequestState.UNCERTAIN},
    RequestState.UNCERTAIN: {RequestState.SETTLED, RequestState.RELEASED, RequestState.RECONCILED},
    RequestState.RECONCILED: {RequestState.SETTLED, RequestState.RECONCILED},
    RequestState.RELEASED: {RequestState.SETTLED},
    RequestState.SETTLED: {RequestState.SETTLED},
}


@attrs.frozen(kw_only=True)
class Record:
    """A request record: the state of one request in the ledger.

    It contains no prompt text. Timestamps are Unix seconds by the provider's clock.

    Attributes:
        id: The request id.
        phase: The state of the request.
        pool: The name of the pool that is charged.
        model: The name of the model.
        started_at: When the request was admitted or refused.
        deadline_at: When the request times out.
        input_tokens: The number of input tokens held.
        max_output_tokens: The number of output tokens held.
        ended_at: When the request ended, or None if no end was recorded.
        usage: The usage that the provider reported, or None unless the request is settled.
        reconciled_tokens: The token count that the owner supplied, or None unless the request is reconciled.
        response_id: The provider's response id, or None if none was received.
        note: The reason for the current state, or None.
        run_id: The id of the run, or None if the request belongs to no run.
        project: The team project, or None unless a team member sent the request.
        member: The team member, or None unless a team member sent the request.
        rates: The maximum rates at which the hold was priced, or None if the model has no price.
        holds_usd: Whether a dollar limit applied to the request.
        micro_usd: The settled or reconciled cost in millionths of a dollar, or None if unknown.
    """

    id: str
    phase: RequestState
    pool: str
    model: str
    started_at: float
    deadline_at: float
    input_tokens: int
    max_output_tokens: int
    ended_at: float | None = None
    usage: Usage | None = None
    reconciled_tokens: int | None = None
    response_id: str | None = None
    note: str | None = None
    run_id: str | None = None
    project: str | None = None
    member: str | None = None
    rates: MaxRates | None = None
    holds_usd: bool = False
    micro_usd: int | None = None

    @property
    def holders(self) -> list[str]:
        """The accounts whose limits the request counts against, in the format of `Limit.holder`."""
        return [
            GLOBAL_HOLDER,
            *([format_holder("project", self.project)] if self.project else ()),
            *([format_holder("member", self.member)] if self.member else ()),
            *([format_holder("run", self.run_id)] if self.run_id else ()),
        ]

    @property
    def held_tokens(self) -> int:
        """The size of the hold: `input_tokens` plus `max_output_tokens`."""
        return self.input_tokens + self.max_output_tokens

    @property
    def charged_tokens(self) -> int:
        """The reported or reconciled tokens; else `held_tokens` if reserved or uncertain; else 0."""
        if self.usage is not None:
            return self.usage.total_tokens
        if self.reconciled_tokens is not None:
            return self.reconciled_tokens
        return self.held_tokens if self.phase in (RequestState.RESERVED, RequestState.UNCERTAIN) else 0

    @property
    def held_micro_usd(self) -> int | None:
        """The maximum cost of the hold in millionths of a dollar, or None if the model has no price."""
        return self.rates.compute_cost(self.input_tokens, self.max_output_tokens) if self.rates else None

    @property
    def charged_micro_usd(self) -> int | None:
        """The cost in millionths of a dollar, or its upper bound if unknown, or None if unpriced."""
        if self.micro_usd is not None:
            return self.micro_usd
        if not (tokens := self.charged_tokens) or self.rates is None:
            return None if tokens else 0
        if self.usage is not None:
            return self.rates.compute_cost(self.usage.context_tokens, self.usage.output_tokens)
        output_token_bounds = (min(tokens, self.max_output_tokens), max(0, tokens - self.input_tokens))
        return max(
            self.rates.compute_cost(tokens - output_tokens, output_tokens)
            for output_tokens in output_token_bounds
        )

    @property
    def overran(self) -> bool:
        """Whether the usage exceeded the hold, in tokens or, if a dollar limit applied, in cost."""
        if self.usage is None:
            return False
        exceeds_held_cost = self.holds_usd and (self.charged_micro_usd or 0) > (self.held_micro_usd or 0)
        return exceeds_held_cost or self.usage.total_tokens > self.held_tokens


def advance(
    record: Record,
    phase: RequestState,
    *,
    ended_at: float | None = None,
    usage: Usage | None = None,
    reconciled_tokens: int | None = None,
    micro_usd: int | None = None,
    response_id: str | None = None,
    note: str | None = None,
) -> Record | None:
    """Apply a state transition to a request record. Repeating a transition has no effect.

    Usage that arrives late overrides every outcome except a settlement with equal or higher usage.

    Args:
        record: The current record.
        phase: The state to enter.
        ended_at: The Unix time at which the request ended. None keeps the current value.
        usage: The provider's usage, which is required for `settled` and not allowed for any other state.
        reconciled_tokens: The owner's token count, for `reconciled`.
        micro_usd: The actual cost in millionths of a dollar, or None if unknown.
        response_id: The provider's response id. None keeps the current value.
        note: The reason for the transition. None clears the current note.

    Returns:
        The updated record, or None if the transition is not allowed or would change nothing.

    Raises:
        ValueError: `usage` is missing for `settled`, or is passed for another state.
    """
    if (phase is RequestState.SETTLED) != (usage is not None):
        raise ValueError(
            f"`usage` must be passed if and only if `phase` is 'settled', got phase='{phase}', {usage=}"
        )
    if phase not in _ALLOWED_TRANSITIONS[record.phase]:
        return None
    if record.usage and usage and usage.total_tokens <= record.usage.total_tokens:
        return None
    if phase is RequestState.RECONCILED and (reconciled_tokens, micro_usd) == (
        record.reconciled_tokens,
        record.micro_usd,
    ):
        return None
    return attrs.evolve(
        record,
        phase=phase,
        ended_at=record.ended_at if ended_at is None else ended_at,
        usage=usage,
        reconciled_tokens=reconciled_tokens,
        micro_usd=micro_usd,
        response_id=response_id or record.response_id,
        note=note,
    )


def charges(record: Record) -> list[Charge]:
    """Compute what a request costs each of its accounts, per day, per month and for its run.

    Args:
        record: The request record.

    Returns:
        One charge for each account and period in which the request could be billed. Periods after the first
            use the bucket `carried`. A hold in flight has one undated charge for each account, and a refused
            request has none.
    """
    if record.phase is RequestState.REFUSED:
        return []
    tokens, cost_micro_usd = record.charged_tokens, record.charged_micro_usd
    amounts = (tokens, cost_micro_usd or 0, 1, tokens if cost_micro_usd is None else 0)
    if record.phase is RequestState.RESERVED:
        # A hold in flight has no day, so it counts against the current day however long the machine is
        # suspended.
        return [
            Charge(None, record.pool, record.model, "reserved", *amounts, "day", holder_id)
            for holder_id in record.holders
        ]
    ended_at = record.deadline_at if record.ended_at is None else record.ended_at
    if record.phase is not RequestState.SETTLED:
        # Without final usage, assume that the provider kept processing until `deadline_at`.
        ended_at = max(ended_at, record.deadline_at)
    first_day = get_utc_day(record.started_at)
    days = list_billable_days(record.started_at, ended_at)
    bucket: Bucket = "settled"
    if record.phase is RequestState.UNCERTAIN:
        bucket, days = "uncertain", sorted({*days, first_day + timedelta(days=1)})
    months = sorted({day.replace(day=1) for day in days})
    period_starts: dict[Period, list[date] | list[None]] = {"day": days, "month": months, "run": [None]}
    return [
        Charge(
            start,
            record.pool,
            record.model,
            "carried" if period_index > 0 else bucket,
            *amounts,
            period,
            holder_id,
        )
        for holder_id in record.holders
        for period in _get_holder_periods(holder_id)
        for period_index, start in enumerate(period_starts[period])
    ]


def _get_holder_periods(holder_id: str) -> tuple[Period, ...]:
    """Return the periods for which the account `holder_id` has totals."""
    return ("day", "run") if holder_id.startswith("run:") else ("day", "month")
