"""Detection of turns that are not yet imported. The Herdr badge uses it, so it imports no parser."""

import json
import os
from contextlib import suppress
from typing import Final

from ..timestamps import parse_timestamp

_TAIL_BYTES: Final = 256 * 1024
_USAGE_MARKERS: Final = (b'"output_tokens"', b'"outputTokens"')


def has_turn_after(path: str, offset: int, timestamp: float) -> bool:
    """Check whether the unread part of a transcript has a turn later than `timestamp`.

    The modification time alone is insufficient, so the last 256 KiB are searched for a line with usage.

    Args:
        path: The transcript's path.
        offset: The number of bytes that have already been imported.
        timestamp: The time to compare with, in Unix seconds.

    Returns:
        Whether the last unread line with usage is later than `timestamp`. False if the file is unreadable.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        file_stat = os.stat(path)
        if file_stat.st_size <= offset or file_stat.st_mtime <= timestamp:
            return False
        with open(path, "rb") as file:
            file.seek(max(offset, file_stat.st_size - _TAIL_BYTES))
            lines = file.read(_TAIL_BYTES).split(b"\n")[:-1]
        last_usage_line = [line for line in lines if any(marker in line for marker in _USAGE_MARKERS)][-1]
        return (parse_timestamp(json.loads(last_usage_line)["timestamp"]) or 0) > timestamp
    return False
