"""Provider calls that precede a reservation: counting input tokens and reading the provider's clock."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Final

import anyio
import attrs

from ccxray_core.clock import Clock
from ccxray_core.relay import RelayFailure, Request, ResponseFetcher, UpstreamError
from ccxray_core.wire import parse_json_object

from ..errors import Code, Refused
from ._error_responses import build_refusal, describe_provider_error, is_unbilled, redact_api_key
from ._provider_clock import ProviderTime

_REQUEST_TIMEOUT_SECONDS: Final = 60
_CLOCK_STEP_THRESHOLD_SECONDS: Final = 5
_MAX_TOKEN_COUNT: Final = 10**12


async def fetch_token_count(
    request: Request, upstream: ResponseFetcher, api_key: str, clock: Clock
) -> tuple[int, ProviderTime | None]:
    """Call the provider's token count endpoint.

    Args:
        request: The count request to send.
        upstream: The HTTP client.
        api_key: The provider key, which is redacted from error messages.
        clock: The local clock.

    Returns:
        The number of input tokens, and the provider's time, which is None without a valid `Date` header.

    Raises:
        Refused: The request fails or the response has no valid count.
    """
    request_uptime = clock.uptime()
    try:
        with anyio.fail_after(_REQUEST_TIMEOUT_SECONDS):
            response = await upstream.fetch_response(request)
    except UpstreamError as error:
        if not error.was_sent:
            raise build_refusal(RelayFailure("unreachable", str(error))) from error
        raise Refused(Code.COUNT_FAILED, f"The token count request failed: {error}.") from error
    except TimeoutError as error:
        raise Refused(
            Code.COUNT_FAILED, f"The token count request timed out after {_REQUEST_TIMEOUT_SECONDS} s."
        ) from error
    input_tokens = parse_json_object(response.body).get("input_tokens")
    if response.status != 200 or type(input_tokens) is not int or not 0 <= input_tokens <= _MAX_TOKEN_COUNT:
        description = describe_provider_error(
            attrs.evolve(response, body=redact_api_key(response.body, api_key))
        )
        code = Code.PROVIDER_REJECTED if is_unbilled(response.status) else Code.COUNT_FAILED
        raise Refused(code, f"The token count request returned status {description} and no count.")
    timestamp = _parse_date_header(response.headers)
    return input_tokens, None if timestamp is None else ProviderTime(
        timestamp, request_uptime, clock.uptime()
    )


class ClockStepDetector:
    """Supplies the provider's time for routes that have no count endpoint.

    Those routes use the local clock until it steps, which shows as a change in wall time minus uptime.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock, self._clock_origin = clock, clock.now() - clock.uptime()
        self._provider_time: ProviderTime | None = None

    async def fetch_provider_time(
        self, unbilled_request: Request, upstream: ResponseFetcher
    ) -> ProviderTime | None:
        """Return the provider's time, sending `unbilled_request` once after each step of the local clock.

        Returns:
            The latest reading, or None if the clock has never stepped or the response had no `Date` header.

        Raises:
            Refused: The provider is unreachable.
        """
        clock, request_uptime = self._clock, self._clock.uptime()
        if (
            abs((clock_origin := clock.now() - request_uptime) - self._clock_origin)
            <= _CLOCK_STEP_THRESHOLD_SECONDS
        ):
            return self._provider_time
        try:
            with anyio.fail_after(_REQUEST_TIMEOUT_SECONDS):
                timestamp = _parse_date_header((await upstream.fetch_response(unbilled_request)).headers)
        except (UpstreamError, TimeoutError) as error:
            raise build_refusal(RelayFailure("unreachable", str(error) or "the request timed out")) from error
        self._clock_origin, self._provider_time = (
            clock_origin,
            None if timestamp is None else ProviderTime(timestamp, request_uptime, clock.uptime()),
        )
        return self._provider_time


def _parse_date_header(headers: Mapping[str, str]) -> float | None:
    """Return the `Date` header as a Unix time, or None if it is missing or malformed."""
    with suppress(KeyError, ValueError):
        parsed_date = parsedate_to_datetime(headers["date"])
        return parsed_date.replace(tzinfo=parsed_date.tzinfo or UTC).timestamp()
    return None
