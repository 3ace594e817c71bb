"""Redact credentials and well-known secret formats from data before it is stored."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from itertools import accumulate
from typing import Final

lazy from ahocorasick_rs import BytesAhoCorasick, MatchKind

REDACTION_MARKER: Final = b"[redacted]"

# A pattern runs only on data that contains one of its literal keywords, and one Aho-Corasick pass finds all
# keywords. That pass reports no overlapping matches, so no keyword may start inside another.
_PATTERNS_BY_KEYWORD: Final = {
    keyword: re.compile(pattern)
    for keywords, pattern in (
        (b"sk-", rb"sk-(?=[\w-]{0,60}[0-9A-Z])[\w-]{20,}"),
        (b"k_live_", rb"[sr]k_live_\w{16,}"),
        (b"xai- xoxa- xoxb- xoxe- xoxp- xoxr- xoxs-", rb"x(?:ai-\w{32,}|ox[abeprs]-[\w-]{20,})"),
        (
            b"ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat-",
            rb"g(?:h[pousr]_\w{30,}|ithub_pat_\w{30,}|lpat-[\w-]{20,})",
        ),
        (b"KIA SIA Iza", rb"A(?:[KS]IA[0-9A-Z]{16}\b|Iza[\w-]{35})"),
        (b"npm_", rb"npm_[A-Za-z0-9]{36}"),
        (b"pypi-A", rb"pypi-Ag[\w-]{48,}"),
        (b"hf_", rb"hf_[A-Za-z0-9]{34,}"),
        (b"cbi- cbm- cbx-", rb"cb[imx]-[\w-]{43}"),
        (b"eyJ", rb"eyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]*"),
        (
            b"BEGIN",
            rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----"
            rb"(?:[A-Za-z0-9+/=\s:,\xe2\x86\x92]|-(?!----)|\\+[nrt/])*+"
            rb"(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
        ),
    )
    for keyword in keywords.split()
}
_KEYWORDS: Final = list(_PATTERNS_BY_KEYWORD)
_WINDOW_BYTES: Final = 256 * 1024
_WINDOW_OVERLAP_BYTES: Final = 16
# A secret must start at a word boundary. In JSON, a word may also start after an escape such as \n.
_WORD_START: Final = re.compile(rb"(?<![\w-])|(?<=\\[nrt])")
_SECRET_HEADER: Final = re.compile(r"auth|cookie|api-?key|secret|token(?!s)|account-id", re.IGNORECASE)
_CREDENTIAL_HEADER: Final = re.compile(r"authorization$|api-?key$", re.IGNORECASE)
_DELTA_TEXT: Final = re.compile(rb'"(?:delta|text|thinking|partial_json)": ?"((?:[^"\\]++|\\.)*+)"')
# A shorter header value is probably a placeholder, which may also occur in ordinary text.
_MIN_CREDENTIAL_CHARS: Final = 12


def redact_bytes(data: bytes, credentials: Iterable[bytes] = ()) -> bytes:
    """Replace well-known secret formats and each of `credentials` in `data` with `REDACTION_MARKER`.

    Args:
        data: The bytes to redact.
        credentials: Additional secrets, which may have any format.

    Returns:
        The redacted bytes. Valid JSON stays valid, and all other bytes are unchanged.
    """
    return _replace_spans(
        data, [(start, end, REDACTION_MARKER) for start, end in _find_secret_spans(data, credentials)]
    )


def redact_text(text: str, credentials: Iterable[bytes] = ()) -> str:
    """Apply `redact_bytes` to text.

    Args:
        text: The text to redact.
        credentials: Additional secrets, which may have any format.

    Returns:
        The redacted text, in which a lone surrogate is replaced with `?`.
    """
    return redact_bytes(text.encode(errors="replace"), credentials).decode(errors="replace")


def redact_stream(events: bytes, credentials: Iterable[bytes] = ()) -> bytes:
    """Apply `redact_bytes` to an event stream, and also redact secrets that span several deltas.

    Args:
        events: The bytes of complete server-sent events.
        credentials: Additional secrets, which may have any format.

    Returns:
        The redacted events. The marker replaces a secret's first delta, and its later parts are removed.
    """
    credential_list = list(credentials)
    streamed_text = b"".join(_DELTA_TEXT.findall(events))
    if not (
        _find_candidate_patterns(streamed_text)
        or any(credential in streamed_text for credential in credential_list)
    ):
        return redact_bytes(events, credential_list)
    deltas = list(_DELTA_TEXT.finditer(events))
    offsets = [0, *accumulate(len(delta[1]) for delta in deltas)]
    replacements = []
    for start, end in _find_secret_spans(streamed_text, credential_list, boundaries=frozenset(offsets)):
        first_index = bisect_right(offsets, start) - 1
        for index in range(first_index, bisect_right(offsets, end - 1)):
            shift = deltas[index].start(1) - offsets[index]
            span = max(start, offsets[index]) + shift, min(end, offsets[index + 1]) + shift
            replacements.append((*span, REDACTION_MARKER if index == first_index else b""))
    return redact_bytes(_replace_spans(events, replacements), credential_list)


def redact_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Redact HTTP headers.

    Args:
        headers: The header values by name, in any case.

    Returns:
        The headers, with sensitive values replaced entirely and all other values redacted.
    """
    return {
        name: REDACTION_MARKER.decode() if _SECRET_HEADER.search(name) else _redact_header_value(value)
        for name, value in headers.items()
    }


def extract_credentials(headers: Mapping[str, str]) -> list[bytes]:
    """Extract the API keys and tokens from HTTP headers, for redaction from bodies.

    Args:
        headers: The header values by name, in any case.

    Returns:
        The credentials, of any format, without their authentication scheme. A value shorter than
            `_MIN_CREDENTIAL_CHARS` is omitted.
    """
    values = (
        value.split()[-1]
        for name, value in headers.items()
        if value.strip() and _CREDENTIAL_HEADER.search(name)
    )
    return [value.encode(errors="replace") for value in values if len(value) >= _MIN_CREDENTIAL_CHARS]


@lru_cache(256)
def _redact_header_value(value: str) -> str:
    """Redact `value`. The result is cached because most headers repeat in every request."""
    return redact_text(value)


def _find_secret_spans(
    data: bytes, credentials: Iterable[bytes], boundaries: frozenset[int] = frozenset()
) -> list[tuple[int, int]]:
    """Return the sorted, non-overlapping `(start, end)` offsets of the secrets in `data`.

    `boundaries` holds additional offsets that count as the start of a word.
    """
    present_credentials = (credential for credential in credentials if credential in data)
    spans = [
        match.span()
        for credential in present_credentials
        for match in re.finditer(re.escape(credential), data)
    ]
    spans += [
        match.span()
        for pattern in _find_candidate_patterns(data)
        for match in pattern.finditer(data)
        if match.start() in boundaries or match[0][:1] == b"-" or _WORD_START.match(data, match.start())
    ]
    merged_spans: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged_spans and start < merged_spans[-1][1]:
            merged_spans[-1] = merged_spans[-1][0], max(end, merged_spans[-1][1])
        else:
            merged_spans.append((start, end))
    return merged_spans


def _find_candidate_patterns(data: bytes) -> set[re.Pattern[bytes]]:
    """Return the secret patterns whose keywords occur in `data`."""
    # Scan in windows to bound the size of the match list, which can have an entry for every three bytes. The
    # windows overlap by more than the longest keyword.
    windows = (
        memoryview(data)[offset : offset + _WINDOW_BYTES + _WINDOW_OVERLAP_BYTES]
        for offset in range(0, len(data), _WINDOW_BYTES)
    )
    return {
        _PATTERNS_BY_KEYWORD[_KEYWORDS[index]]
        for window in windows
        for index, _, _ in _get_keyword_matcher()(window)
    }


@cache
def _get_keyword_matcher() -> Callable[[memoryview], list[tuple[int, int, int]]]:
    return BytesAhoCorasick(_KEYWORDS, MatchKind.LeftmostFirst).find_matches_as_indexes


def _replace_spans(data: bytes, replacements: Iterable[tuple[int, int, bytes]]) -> bytes:
    """Apply `replacements`, sorted and disjoint `(start, end, replacement)` triples, to `data`."""
    chunks, offset = [], 0
    for start, end, replacement in replacements:
        chunks += [data[offset:start], replacement]
        offset = end
    return b"".join([*chunks, data[offset:]])
