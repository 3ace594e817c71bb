"""Limits on a relay's concurrent requests and on the memory that their bodies use."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

from ._protocols import RelayFailure

MAX_OPEN_REQUESTS: Final = 1024
MAX_OPEN_BYTES: Final = 1024 * 1024 * 1024
# Each request uses two descriptors. The remainder is for idle connections and files.
_REQUIRED_FILE_DESCRIPTORS: Final = 4 * MAX_OPEN_REQUESTS


class CapacityTracker:
    """Tracks the in-flight requests and the memory that is reserved for their bodies."""

    def __init__(self) -> None:
        self._bytes_by_request: dict[object, int] = {}
        self._total_bytes = 0

    @contextmanager
    def release_capacity_on_exit(self, request: object) -> Iterator[None]:
        """Release the capacity that is reserved for `request` when the context exits."""
        try:
            yield
        finally:
            self._total_bytes -= self._bytes_by_request.pop(request, 0)

    def reserve_capacity(self, request: object, size_bytes: int) -> RelayFailure | None:
        """Reserve `size_bytes` for `request`, or return a `busy` failure if that would exceed a limit.

        The new size replaces any earlier one for `request`, so reducing it always succeeds.
        """
        if request not in self._bytes_by_request and len(self._bytes_by_request) >= MAX_OPEN_REQUESTS:
            return RelayFailure("busy", f"the limit of {MAX_OPEN_REQUESTS:,} concurrent requests is reached")
        total_bytes = self._total_bytes - self._bytes_by_request.get(request, 0) + size_bytes
        if total_bytes > MAX_OPEN_BYTES:
            return RelayFailure(
                "busy", f"concurrent request bodies would exceed the limit of {MAX_OPEN_BYTES:,} bytes"
            )
        self._bytes_by_request[request], self._total_bytes = size_bytes, total_bytes
        return None


def raise_open_file_limit() -> None:
    """Raise the soft `RLIMIT_NOFILE` to `_REQUIRED_FILE_DESCRIPTORS`, as far as the hard limit allows.

    The default soft limit is 256 on macOS and 1,024 on Linux.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = (
        _REQUIRED_FILE_DESCRIPTORS
        if hard_limit == resource.RLIM_INFINITY
        else min(_REQUIRED_FILE_DESCRIPTORS, hard_limit)
    )
    if soft_limit != resource.RLIM_INFINITY and soft_limit < target_limit:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
