"""Redaction of secret values from text and JSON.

A secret is matched either by its value or by a fingerprint. A fingerprint is a salted hash, which can be
stored on disk and still matches after the value has been removed from the project.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Final
from urllib.parse import quote, quote_plus

from ahocorasick_rs import BytesAhoCorasick

from ccxray_core.redact import REDACTION_MARKER

_MIN_TEXT_CHARS: Final = 4
_SUFFIX_BYTES: Final = 2
_MATCH_CACHE_SIZE: Final = 8192


def compute_fingerprints(values: Iterable[str], salt: str) -> set[str]:
    """Return a fingerprint of each encoded variant of `values`.

    A fingerprint identifies a value without storing it. Its format is `suffix:length:digest`: the last two
    bytes in hexadecimal, the length in bytes, and a BLAKE2b digest salted with `salt`.
    """
    return {_compute_fingerprint(variant, salt) for value in values for variant in _encode_variants(value)}


def _compute_fingerprint(variant: bytes, salt: str) -> str:
    digest = hashlib.blake2b(salt.encode() + variant, digest_size=12).hexdigest()
    return f"{variant[-_SUFFIX_BYTES:].hex()}:{len(variant)}:{digest}"


class Redactor:
    """Replaces any number of secret values in one pass, including JSON-, URL- and shell-escaped forms.

    Args:
        values: The secret values.
        fingerprints: Fingerprints of further values, from `compute_fingerprints`.
        salt: The salt with which `fingerprints` were computed.

    Attributes:
        matched_values: The members of `values` that have been redacted at least once.
    """

    def __init__(self, values: Iterable[str], fingerprints: Iterable[str] = (), salt: str = "") -> None:
        values_by_variant = {variant: value for value in values for variant in _encode_variants(value)}
        self._values = list(values_by_variant.values())
        self._find_values = BytesAhoCorasick(list(values_by_variant)).find_matches_as_indexes
        self._fingerprints, self._salt = set(fingerprints), salt
        if self._fingerprints:
            self._fingerprints -= {_compute_fingerprint(variant, salt) for variant in values_by_variant}
        self._lengths_by_suffix = defaultdict[bytes, set[int]](set)
        for suffix, length, _ in (fingerprint.split(":") for fingerprint in self._fingerprints):
            self._lengths_by_suffix[bytes.fromhex(suffix)].add(int(length))
        self._find_suffixes = BytesAhoCorasick(list(self._lengths_by_suffix)).find_matches_as_indexes
        # Each request repeats the conversation and fingerprint matching is slow, so cache the results.
        self._find_fingerprints_cached = lru_cache(_MATCH_CACHE_SIZE)(self._find_fingerprint_spans)
        self.matched_values: set[str] = set()

    def redact_text(self, text: str) -> str:
        """Replace each secret in `text` with the redaction marker.

        Each value that matches is added to `matched_values`.

        Args:
            text: The text to redact.

        Returns:
            The redacted text. Overlapping matches share one marker. Text under 4 characters is unchanged.
        """
        if len(text) < _MIN_TEXT_CHARS or not (self._values or self._fingerprints):
            return text
        data = text.encode(errors="surrogatepass")
        spans = list(self._find_fingerprints_cached(data)) if self._fingerprints else []
        for index, start, end in self._find_values(data, overlapping=True):
            self.matched_values.add(self._values[index])
            spans.append((start, end))
        chunks, copy_offset = [], 0
        for start, end in sorted(spans):
            if start >= copy_offset:
                chunks += [data[copy_offset:start], REDACTION_MARKER]
            copy_offset = max(copy_offset, end)
        return b"".join([*chunks, data[copy_offset:]]).decode(errors="surrogatepass") if chunks else text

    def redact_json(self, value: Any) -> Any:
        """Redact every string and object key in a decoded JSON value.

        Args:
            value: The decoded JSON value, which is not modified.

        Returns:
            A redacted copy. Its structure, its numbers and its `type` and `role` identifiers are unchanged.
        """
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, list):
            return [self.redact_json(item) for item in value]
        if isinstance(value, dict):
            return {
                self.redact_text(key): item if _is_structural_field(key, item) else self.redact_json(item)
                for key, item in value.items()
            }
        return value

    def _find_fingerprint_spans(self, data: bytes) -> list[tuple[int, int]]:
        """Return the start and end offsets of each byte range of `data` that matches a fingerprint."""
        return [
            (end - length, end)
            for _, start, end in self._find_suffixes(data, overlapping=True)
            for length in self._lengths_by_suffix[data[start:end]]
            if length <= end
            and _compute_fingerprint(data[end - length : end], self._salt) in self._fingerprints
        ]


def _is_structural_field(key: str, value: object) -> bool:
    """Return whether the field is a `type` or `role` identifier, without which a request is invalid."""
    return key in ("type", "role") and isinstance(value, str) and bool(re.fullmatch(r"[a-z_]{1,32}", value))


def _encode_variants(value: str) -> set[bytes]:
    """Return the UTF-8 encoding of `value` and of each of its escaped variants."""
    return {
        variant.encode(errors="replace")
        for variant in ([value] if _is_ascii_alphanumeric(value) else _iter_escaped_variants(value))
    }


def _is_ascii_alphanumeric(value: str) -> bool:
    return value.isascii() and value.isalnum()


def _iter_escaped_variants(value: str) -> Iterator[str]:
    """Yield `value` unchanged, and then URL-encoded, shell-escaped and JSON-escaped."""
    yield from (value, quote(value, safe=""), quote(value), quote_plus(value), value.replace("'", "'\\''"))
    for ensure_ascii in (True, False):
        escaped = value
        # Escape twice, because tool output is often JSON nested in a JSON string.
        for _ in range(2):
            yield (escaped := json.dumps(escaped, ensure_ascii=ensure_ascii)[1:-1])
