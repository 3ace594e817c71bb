"""The admission decision: whether a request is admitted, must wait or is denied."""

from collections.abc import Iterable

import attrs

from ._limits import Balance, Unit
from ._max_rates import MaxRates
from ._money import MILLION


@attrs.frozen(kw_only=True)
class Ask:
    """A reservation request: the token counts that a request needs to hold.

    Attributes:
        input_tokens: The number of input tokens.
        max_output_tokens: The requested output cap.
        min_output_tokens: The smallest output cap that is acceptable if a limit lowers the cap.
    """

    input_tokens: int
    max_output_tokens: int
    min_output_tokens: int

    @property
    def required_output_tokens(self) -> int:
        """The smallest acceptable output cap, which is never above `max_output_tokens`."""
        return min(self.min_output_tokens, self.max_output_tokens)


@attrs.frozen
class Admit:
    """The decision to send the request now.

    Attributes:
        max_output_tokens: The output cap to send, which is lower than the requested cap if a limit requires
            it.
    """

    max_output_tokens: int


@attrs.frozen
class Wait:
    """The decision to retry shortly, because holds in flight block a larger output cap."""


@attrs.frozen
class Deny:
    """The decision to refuse the request.

    Attributes:
        balance: The balance of the most restrictive limit.
        needed: The minimum amount that the request requires, in that limit's unit.
    """

    balance: Balance
    needed: int


Decision = Admit | Wait | Deny
"""The result of `decide`."""


def decide(
    ask: Ask, balances: Iterable[Balance], *, may_wait: bool, rates: MaxRates | None = None
) -> Decision:
    """Check a request against all of its limits together.

    Args:
        ask: The token counts to reserve.
        balances: The balance of every applicable limit, on every day on which the request could be billed. It
            must not be empty.
        may_wait: Whether the caller can wait for holds in flight to end.
        rates: The model's maximum rates, which are required if any limit is in dollars.

    Returns:
        `Wait` if `may_wait` is true and ending the holds in flight would allow a larger, acceptable output
            cap. Otherwise `Admit` with the largest cap that fits, or `Deny` if the minimum does not fit.

    Raises:
        ValueError: `balances` is empty, or a limit is in dollars and `rates` is None.
    """
    balances = list(balances)

    def compute_current_cap(balance: Balance) -> int:
        return _compute_max_output_tokens(balance.remaining, balance.limit.unit, ask, rates)

    def compute_cap_without_holds(balance: Balance) -> int:
        return _compute_max_output_tokens(balance.allowance - balance.spent, balance.limit.unit, ask, rates)

    current_cap = min(map(compute_current_cap, balances))
    cap_without_holds = min(map(compute_cap_without_holds, balances))
    if may_wait and cap_without_holds > current_cap and cap_without_holds >= ask.required_output_tokens:
        return Wait()
    if current_cap >= ask.required_output_tokens:
        return Admit(current_cap)
    # Prefer to report a limit that would deny the request even with no holds in flight.
    limiting_balance = min(
        balances,
        key=lambda balance: (
            compute_cap_without_holds(balance) >= ask.required_output_tokens,
            compute_current_cap(balance),
        ),
    )
    return Deny(limiting_balance, _compute_required_amount(limiting_balance.limit.unit, ask, rates))


def _compute_max_output_tokens(available_amount: int, unit: Unit, ask: Ask, rates: MaxRates | None) -> int:
    """Return the largest cap, up to the requested one, within `available_amount`; negative if none."""
    if unit == "tokens":
        return min(ask.max_output_tokens, available_amount - ask.input_tokens)
    if available_amount < _compute_required_amount(unit, attrs.evolve(ask, min_output_tokens=0), rates):
        return -1
    if unit == "requests" or rates is None or not rates.output:
        return ask.max_output_tokens
    return min(
        ask.max_output_tokens, (available_amount * MILLION - ask.input_tokens * rates.input) // rates.output
    )


def _compute_required_amount(unit: Unit, ask: Ask, rates: MaxRates | None) -> int:
    """Return the amount, in `unit`, that `ask` requires at its smallest acceptable output cap."""
    if unit != "micro_usd":
        return 1 if unit == "requests" else ask.input_tokens + ask.required_output_tokens
    if rates is None:
        raise ValueError("`rates` is required when a limit has unit='micro_usd', got None")
    return rates.compute_cost(ask.input_tokens, ask.required_output_tokens)
