"""`Hold`, a budget reservation for a request that the caller sends to the provider directly."""

import time
from typing import Self

import anyio

from ccxray_core.turn import MAX_TOKEN_COUNT, Turn, Usage
from ccxray_core.wire import as_object, parse_completion, parse_message, parse_usage

from ..budget import Ask, is_regional
from ..errors import Code, Refused
from ..gate import Reservation, ReservationManager


class Hold:
    """A budget reservation for one request, which `Budget.hold` creates.

    Entering it with `with` or `async with` reserves the tokens. That may wait for other holds to settle, and
    raises `Refused` if the request does not fit. If the block exits without `settle` or `release`, even by an
    exception, the hold becomes uncertain and still counts against the budget. Until it has been entered, its
    properties and methods raise `RuntimeError`, as does entering it a second time.

    Args:
        reservations: The manager that writes the reservation to the ledger.
        model: The name of a model in the policy.
        input_tokens: The number of input tokens in the request.
        max_output_tokens: The output cap, or `None` for the policy's cap.
        min_output_tokens: The lowest value to which the cap may be reduced. With `None`, an explicit cap is
            never reduced, and the policy's cap may be reduced to the policy's minimum.

    Raises:
        ValueError: A token count is not an integer from 0 to 10**15.
    """

    def __init__(
        self,
        reservations: ReservationManager,
        model: str,
        input_tokens: int,
        max_output_tokens: int | None,
        min_output_tokens: int | None,
    ) -> None:
        _validate_token_count("input_tokens", input_tokens)
        if max_output_tokens is not None:
            _validate_token_count("max_output_tokens", max_output_tokens)
        if min_output_tokens is not None:
            _validate_token_count("min_output_tokens", min_output_tokens)
        self._reservations, self._model = reservations, model
        self._input_tokens = input_tokens
        self._max_output_tokens, self._min_output_tokens = max_output_tokens, min_output_tokens
        self._admitted_reservation: Reservation | None = None
        self._is_entered = self._is_resolved = False

    @property
    def id(self) -> str:
        """The request's id in the ledger, available after the hold is entered."""
        return self._reservation.record.id

    @property
    def max_output_tokens(self) -> int:
        """The reserved output cap to send with the request, available after the hold is entered."""
        return self._reservation.record.max_output_tokens

    def settle(self, usage: object) -> None:
        """Replace the reservation with the request's actual usage.

        Usage above the reservation is an overrun, which pauses all requests until the owner acknowledges it.

        This may be called after the block has exited, and then resolves the uncertain hold. It also replaces
        an earlier `release` or a lower settled usage, but never lowers the settled usage.

        Args:
            usage: A `Usage`, or the usage of a Responses, Messages, Chat Completions or embeddings response,
                as a dict or an SDK object.

        Raises:
            ValueError: `usage` has missing or inconsistent token counts.
        """
        turn = _parse_reported_usage(usage.model_dump() if hasattr(usage, "model_dump") else usage)
        if turn.usage is None:
            raise ValueError(
                "usage must have integer input_tokens and output_tokens that match its other counts"
            )
        self._reservation.settle(turn.usage, tier=turn.service_tier, regional=is_regional(turn.region))
        self._is_resolved = True

    def release(self) -> None:
        """Cancel the reservation. Call this only if the request was certainly never sent or billed.

        It has no effect after `settle`.
        """
        self._reservation.release("its caller released it")
        self._is_resolved = True

    def __enter__(self) -> Self:
        reservation = self._create_reservation()
        try:
            while not reservation.try_reserve():
                time.sleep(reservation.POLL_INTERVAL_SECONDS)
        except BaseException:
            reservation.cancel()
            raise
        self._admitted_reservation = reservation
        return self

    def __exit__(self, *_exception: object) -> None:
        if not self._is_resolved:
            self._reservation.mark_uncertain("its block ended without usage")

    async def __aenter__(self) -> Self:
        reservation = self._create_reservation()
        try:
            while not await anyio.to_thread.run_sync(reservation.try_reserve):
                await anyio.sleep(reservation.POLL_INTERVAL_SECONDS)
        except BaseException:
            reservation.cancel()
            raise
        self._admitted_reservation = reservation
        return self

    async def __aexit__(self, *_exception: object) -> None:
        # Call it directly, because a cancelled task might be unable to start a worker thread.
        self.__exit__()

    @property
    def _reservation(self) -> Reservation:
        if self._admitted_reservation is None:
            raise RuntimeError("this Hold has reserved nothing; use it in a `with` block")
        return self._admitted_reservation

    def _create_reservation(self) -> Reservation:
        """Validate the output cap against the policy, and create the reservation, not yet admitted."""
        if self._is_entered:
            raise RuntimeError("a hold can be entered only once; call Budget.hold() for each request")
        self._is_entered = True
        policy = self._reservations.get_policy(self._model)
        policy_cap = policy.get_max_output_tokens(self._model)
        max_output_tokens = policy_cap if self._max_output_tokens is None else self._max_output_tokens
        # Refuse instead of clamping: the caller sends the request, so its cap could exceed the reservation.
        if max_output_tokens > policy_cap:
            raise Refused(
                Code.OUTPUT_CAP_EXCEEDED,
                f"max_output_tokens={max_output_tokens:,} exceeds the policy's cap of {policy_cap:,}.",
            )
        if self._min_output_tokens is not None:
            min_output_tokens = self._min_output_tokens
        elif self._max_output_tokens is not None:
            min_output_tokens = self._max_output_tokens
        else:
            min_output_tokens = policy.get_min_output_tokens(self._model)
        requested_tokens = Ask(
            input_tokens=self._input_tokens,
            max_output_tokens=max_output_tokens,
            min_output_tokens=min_output_tokens,
        )
        return self._reservations.create_reservation(self._model, requested_tokens)


def _validate_token_count(name: str, value: object) -> None:
    """Raise `ValueError` unless `value`, the argument `name`, is an `int` in range. A `bool` is rejected."""
    if type(value) is not int or not 0 <= value <= MAX_TOKEN_COUNT:
        raise ValueError(f"{name} must be an integer from 0 to 10**15, got {value!r}")


def _parse_reported_usage(usage: object) -> Turn:
    """Detect the API format of `usage` and parse it. The turn's `usage` is `None` if it is invalid."""
    if isinstance(usage, Usage):
        return Turn(usage=usage)
    fields = as_object(usage)
    if "prompt_tokens" in fields:
        is_embedding = fields.get("total_tokens") == fields["prompt_tokens"]
        return parse_completion({"usage": {"completion_tokens": 0 if is_embedding else None, **fields}})
    # Anthropic uses the same two field names as the Responses API, but its `input_tokens` excludes the cache.
    if fields.keys() & {"cache_read_input_tokens", "cache_creation_input_tokens"}:
        return parse_message({"usage": fields})
    return Turn(usage=parse_usage(fields))
