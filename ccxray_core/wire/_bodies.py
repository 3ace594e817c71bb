"""Size-limited decompression of HTTP bodies, JSON parsing, and type narrowing of JSON values."""

import gzip
import io
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import suppress
from typing import Any, Final

import msgspec

from ..text import escape_for_display
from ..turn import MAX_TOKEN_COUNT

MAX_BODY_BYTES: Final = 32 * 1024 * 1024
"""The maximum size of a decompressed body, in bytes."""
READABLE_ENCODINGS: Final = ("identity", "gzip", "deflate", "zstd")
"""The `Content-Encoding` values that `decode_chunks` supports."""


class WireError(ValueError):
    """Raised when bytes violate their wire format. The message is a clause to embed in a sentence."""


class TooLarge(WireError):
    """Raised when a body or an event exceeds a size limit.

    Args:
        subject: A noun phrase for the oversized data, such as `the body`.
        limit_bytes: The limit that was exceeded.
    """

    def __init__(self, subject: str, limit_bytes: int) -> None:
        super().__init__(f"{subject} is over the limit of {limit_bytes:,} bytes")


def decode_body(body: bytes, content_encoding: str | None, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Decompress a complete HTTP body.

    Args:
        body: The body as it was transmitted.
        content_encoding: The `Content-Encoding` header. With `None` or `identity`, `body` is returned
            unchanged and `limit_bytes` does not apply.
        limit_bytes: The maximum decompressed size.

    Returns:
        The decompressed body.

    Raises:
        TooLarge: The decompressed size exceeds `limit_bytes`.
        WireError: The encoding is neither gzip nor zstd, or the data is corrupt.
    """
    encoding = (content_encoding or "identity").strip().lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "zstd"):
        raise WireError(f"Content-Encoding {escape_for_display(encoding, 40)} is not gzip or zstd")
    try:
        with (gzip.open if encoding == "gzip" else zstd.open)(io.BytesIO(body)) as file:
            decompressed: bytes = file.read(limit_bytes + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise WireError(f"the body is not valid {encoding}") from error
    if len(decompressed) > limit_bytes:
        raise TooLarge("the decompressed body", limit_bytes)
    return decompressed


def decode_chunks(chunks: Iterable[bytes], content_encoding: str | None, limit_bytes: int) -> Iterator[bytes]:
    """Decompress a response incrementally, yielding one output for each of `chunks`.

    Iteration ends without an error at the first corrupt chunk. Decompressed output stops at `limit_bytes`;
    uncompressed chunks pass through with no limit.
    """
    encoding = (content_encoding or "identity").strip().lower()
    if encoding == "identity":
        yield from chunks
        return

    def create_decoder() -> Any:
        # Adding 32 to `wbits` makes zlib detect a gzip or a zlib (deflate) header.
        return zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(32 + zlib.MAX_WBITS)

    decoder = create_decoder()
    with suppress(zlib.error, zstd.ZstdError):
        for chunk in chunks:
            outputs = []
            while chunk and limit_bytes > 0:
                outputs.append(decoder.decompress(chunk, limit_bytes))
                limit_bytes -= len(outputs[-1])
                chunk, decoder = (decoder.unused_data, create_decoder()) if decoder.eof else (b"", decoder)
            yield b"".join(outputs)


def parse_strict_json(body: bytes) -> dict[str, Any]:
    """Parse a JSON object, rejecting input that two parsers could interpret differently.

    Args:
        body: UTF-8 JSON, with an optional byte order mark.

    Returns:
        The parsed object.

    Raises:
        WireError: `body` is not a valid JSON object, is nested too deeply, or contains a duplicate key or
            a non-finite number.
    """
    try:
        value = _STRICT_DECODER.decode(body.decode("utf-8-sig"))
    except RecursionError as error:
        raise WireError("the JSON is nested too deeply") from error
    except ValueError as error:
        raise WireError(f"the body is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise WireError("the body is not a JSON object")
    return value


def parse_json_object(data: bytes | str) -> dict[str, Any]:
    """Parse a JSON object leniently, so that malformed data never interrupts recording.

    Args:
        data: The JSON text.

    Returns:
        The parsed object, or an empty dict if `data` is invalid or is not an object.
    """
    try:
        return as_object(msgspec.json.decode(data))
    except ValueError, RecursionError:
        return {}


def as_object(value: object) -> dict[str, Any]:
    """Return `value` if it is a dict, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """Return `value` if it is a list, and otherwise an empty list."""
    return value if isinstance(value, list) else []


def as_count(value: object) -> int | None:
    """Return `value` if it is an integer from 0 to `MAX_TOKEN_COUNT`, and not a bool, or else `None`."""
    return value if type(value) is int and 0 <= value <= MAX_TOKEN_COUNT else None


def as_number(value: object) -> float | None:
    """Return `value`, a number or a header's numeric string, as a finite float, and otherwise `None`."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and math.isfinite(number := float(value)):
            return number
    return None


def as_text(value: object) -> str | None:
    """Return `value` if it is a string, and otherwise `None`."""
    return value if isinstance(value, str) else None


def _require_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from `pairs`, raising `ValueError` for a duplicate key."""
    fields = dict(pairs)
    if len(fields) != len(pairs):
        seen_keys = set()
        for key, _ in pairs:
            if key in seen_keys:
                raise ValueError(f'the key "{escape_for_display(key, 60)}" is repeated')
            seen_keys.add(key)
    return fields


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{escape_for_display(text, 20)} is not a finite number")
    return number


_STRICT_DECODER: Final = json.JSONDecoder(
    object_pairs_hook=_require_unique_keys,
    parse_float=_parse_finite_float,
    parse_constant=_parse_finite_float,
)
