"""Conversion of route results and exceptions to JSON responses."""

import logging
from collections.abc import Callable
from typing import Final, NamedTuple

import msgspec

from ccxray_core import RecordError, escape_for_display
from ccxray_core.analysis import plain

_log: Final = logging.getLogger("ccxray_core.dashboard")


class ApiError(Exception):
    """An error whose message is returned to the API client with the HTTP status code `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class JsonResponse(NamedTuple):
    """An HTTP status code and an encoded JSON body."""

    status: int
    body: bytes


def run_route_handler(handler: Callable[[], object]) -> JsonResponse:
    """Call `handler` and convert its result or exception to a response.

    An `ApiError` keeps its status, and a `RecordError` gets 400. Any other exception is logged and gets 500.
    """
    try:
        result = handler()
        return result if isinstance(result, JsonResponse) else build_json_response(plain(result))
    except (ApiError, RecordError) as error:
        return build_error_response(error.status if isinstance(error, ApiError) else 400, str(error))
    except Exception as error:
        _log.exception("Unhandled exception in a dashboard API route")
        return build_error_response(500, f"Internal error: {error!r}. Please report it.")


def build_json_response(value: object) -> JsonResponse:
    """Build a 200 response from `value`, which must need no conversion by `plain`."""
    return JsonResponse(200, msgspec.json.Encoder(decimal_format="number").encode(value))


def build_error_response(status: int, message: str) -> JsonResponse:
    """Build an error response with `message` escaped and truncated for display."""
    return JsonResponse(status, msgspec.json.encode({"error": escape_for_display(message, 2_000)}))
