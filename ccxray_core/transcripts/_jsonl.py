"""A JSON Lines reader that uses bounded memory and tolerates damaged files.

A block of lines is decoded in one call. Only a block that fails is decoded line by line, and only a line that
fails is repaired.
"""

import io
import json
import os
import re
import stat
from collections.abc import Iterator
from compression import zstd
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import msgspec

MAX_LINE_BYTES: Final = 100 * 1024 * 1024
READ_ERRORS: Final = (OSError, EOFError, zstd.ZstdError)

_BLOCK_BYTES: Final = 256 * 1024
_MAX_REPAIR_ATTEMPTS: Final = 12
_ERROR_PATH_PATTERN: Final = re.compile(r"at `\$([^`]*)`$")
_PATH_SEGMENT_PATTERN: Final = re.compile(r"\.([^.\[]+)|\[(\d+)\]")
_SYNTAX_DECODER: Final = msgspec.json.Decoder(msgspec.Raw)


def open_jsonl(path: str) -> io.BufferedIOBase:
    """Open `path` for binary reading, decompressing a `.zst` file.

    Raises:
        OSError: `path` cannot be opened, or is not a regular file.
    """
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # Opening a FIFO would block indefinitely.
        raise OSError("not a regular file")
    return zstd.open(path) if path.endswith(".zst") else open(path, "rb")


def read_optional_text(path: Path) -> str:
    """Return the text in the first `MAX_LINE_BYTES` of `path`, or `""` if it is missing or unreadable."""
    with suppress(*READ_ERRORS), open_jsonl(str(path)) as file:
        return _decode_text(file.read(min(path.stat().st_size, MAX_LINE_BYTES)))
    return ""


def _decode_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")


def iter_line_blocks(file: io.BufferedIOBase) -> Iterator[tuple[bytes | None, int]]:
    """Yield blocks of complete lines from `file`, each with the number of bytes consumed.

    The block is `None` for a line longer than `MAX_LINE_BYTES`. An incomplete last line is not consumed, so a
    later read receives it in full.
    """
    # On a corrupt zstd stream, `read` discards the data that it has already decompressed; `read1` does not.
    read = file.read1 if isinstance(file, zstd.ZstdFile) else file.read
    while block := read(_BLOCK_BYTES):
        if not block.endswith(b"\n"):
            last_line_start = block.rfind(b"\n") + 1
            line_remainder = file.readline(MAX_LINE_BYTES + 1 - (len(block) - last_line_start))
            if line_remainder.endswith(b"\n"):
                block += line_remainder
            elif (size_bytes := len(block) - last_line_start + len(line_remainder)) > MAX_LINE_BYTES:
                yield block[:last_line_start], last_line_start
                while not line_remainder.endswith(b"\n") and (line_remainder := file.readline(_BLOCK_BYTES)):
                    size_bytes += len(line_remainder)
                if not line_remainder:
                    return
                yield None, size_bytes
                continue
            else:
                block += line_remainder
                final_block = block if _is_complete_line(block[last_line_start:]) else block[:last_line_start]
                yield final_block, len(final_block)
                return
            del line_remainder
        yield block, len(block)


def _is_complete_line(line: bytes) -> bool:
    """Return whether `line` is a JSON object that lacks only its newline, as after saving in an editor."""
    if not line.rstrip().endswith(b"}"):
        return False
    try:
        _SYNTAX_DECODER.decode_lines(_decode_text(line))
    except ValueError, RecursionError:
        return False
    return True


class JsonLinesDecoder[Row]:
    """Decodes JSON Lines into structs of `row_type`."""

    def __init__(self, row_type: type[Row]) -> None:
        self._decoder = msgspec.json.Decoder(row_type)

    def decode(self, block: bytes) -> tuple[list[Row], int]:
        """Return the rows in `block`, and the number of lines that could be neither decoded nor repaired."""
        try:
            return self._decoder.decode_lines(block), 0
        except ValueError, RecursionError:
            rows: list[Row] = []
            damaged_line_count = 0
        for line in io.BytesIO(block):
            try:
                rows += self._decoder.decode_lines(line)
            except ValueError, RecursionError:
                try:
                    rows += self._repair_line(line)
                except ValueError, RecursionError, LookupError, TypeError:
                    damaged_line_count += 1
        return rows, damaged_line_count

    def _repair_line(self, line: bytes) -> list[Row]:
        """Decode `line` despite a BOM, invalid UTF-8 or fields of the wrong type, which are removed.

        The error propagates if the invalid field is the row's type or a token count.
        """
        text = _decode_text(line)
        if not text.strip():
            return []
        value = json.loads(text, parse_constant=lambda _: None)
        del text
        for _ in range(_MAX_REPAIR_ATTEMPTS):
            try:
                return [self._decoder.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace"))]
            except msgspec.ValidationError as error:
                path_match = _ERROR_PATH_PATTERN.search(str(error))
                if not path_match or _is_required_field(path_match[1]):
                    raise
                _remove_field(value, path_match[1])
        raise ValueError("too many fields have the wrong type")


def _is_required_field(field_path: str) -> bool:
    """Return whether `field_path` is the row's type or usage, without which the line is damaged."""
    return field_path == ".type" or (
        "usage" in field_path.lower() and field_path.lower().endswith(("usage", "tokens", "]"))
    )


def _remove_field(value: Any, field_path: str) -> None:
    """Delete the element at `field_path`, a msgspec error path such as `.a[0].b`, from `value`."""
    *parent_keys, last_key = (key or int(index) for key, index in _PATH_SEGMENT_PATTERN.findall(field_path))
    for parent_key in parent_keys:
        value = value[parent_key]
    del value[last_key]
