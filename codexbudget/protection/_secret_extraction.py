"""Heuristics that extract the values to redact from the content of a secret file."""

import re
from collections.abc import Iterator
from typing import Final
from urllib.parse import unquote

_ASSIGNMENT_PATTERN: Final = re.compile(
    r"""(?<![\w.-])([\w.-]{1,100}+)["']?[ \t]*(?:[=:]|(?<=password)[ \t])[ \t]*
    (?:"((?:[^"\\]|\\.){0,8192}+)"|'([^']{0,8192}+)'|([^\s"'{\[][^\r\n]*))""",
    re.VERBOSE,
)
_URL_PASSWORD_PATTERN: Final = re.compile(r"://[^\s/:@]*+:(?!\d+/)([^\s@]++)@")
_PGPASS_LINE_PATTERN: Final = re.compile(r"(?m)^[^\s:=]+:[\d*]+:[^\s:]+:[^\s:]+:(\S+)")
_ALPHANUMERIC_TOKEN_PATTERN: Final = re.compile(r"[A-Za-z0-9]{16,}")
# The name patterns match a variable name in lowercase snake case.
_PASSWORD_NAME_PATTERN: Final = re.compile(r"secret|passw|passphrase|(?<![a-z])(pass|pwd)(?![a-z])")
_KEY_NAME_PATTERN: Final = re.compile(
    r"(key|token|auth|authorization|credential|private|salt|(?<![a-z])pin)s?(?![a-z])"
)
_NON_SECRET_NAME_PATTERN: Final = re.compile(
    r"(host|url|uri|name|user|model|region|zone|env|bucket|path|dir|file|version|domain|email|header|ttl|"
    r"registry|type|mode|level|algorithm|image|database|db|module|driver|backend|provider|deployment|options)$"
)
_IDENTIFIER_PATTERN: Final = re.compile(r"[A-Za-z][a-z]{0,11}([_-][a-z]{1,12}){0,2}")
_SENTENCE_PATTERN: Final = re.compile(r"[A-Z][a-z']*(,? [A-Za-z][a-z']*)+[.!?]?")
_LOCATION_PATTERN: Final = re.compile(
    r"\w+://.*|[.~]{0,2}/[a-z_./-]*|\$\{?[A-Z_]+\}?|[a-z0-9.@-]+\.[a-z]{2,6}(:\d+)?"
)
_PLACEHOLDER_PATTERN: Final = re.compile(r"(?i)<.*>|(your|change|replace)[a-z_ -]*|(.)\2*")
_PASSWORD_SUFFIX_PATTERN: Final = re.compile(r"(secret|passw(or)?d|passphrase|(?<![a-z])(pass|pwd|pin))$")
# Default and trivial values, which are not secret and occur in many readable files.
_COMMON_VALUE_PATTERN: Final = re.compile(
    r"(?i)true|false|null|none|yes|no|on|off|pass(word)?|secret|postgres|mysql|mongo|redis|root|admin|guest|"
    r"user|test(ing)?|dev|example|default|[${<%].*|.{0,2}"
)
_MIN_SECRET_CHARS: Final = 8
_MIN_PASSWORD_CHARS: Final = 6
_MAX_WORD_CHARS: Final = 11
# The minimum lengths of a secret whose variable name does not identify it as one.
_MIN_CHARS_WITH_DIGIT: Final = 12
_MIN_CHARS_WITHOUT_DIGIT: Final = 20


def extract_secret_values(content: bytes) -> set[str]:
    """Extract the strings to redact from the content of a secret file.

    Short values, dictionary words, paths and URLs are excluded, because they also occur in ordinary text. A
    password of that kind is returned with its context instead: with its variable name, or with its delimiters
    in a URL.

    Args:
        content: The file's content, in UTF-8, or in UTF-16 with a byte order mark.

    Returns:
        The strings to redact.
    """
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    secrets = {token for token in _ALPHANUMERIC_TOKEN_PATTERN.findall(text) if _is_random_token(token)}
    url_passwords, pgpass_matches = (
        _URL_PASSWORD_PATTERN.findall(text),
        list(_PGPASS_LINE_PATTERN.finditer(text)),
    )
    candidates = [
        ("password", value)
        for value in (*url_passwords, *(pgpass_match[1] for pgpass_match in pgpass_matches))
    ]
    candidates += [("password", unquote(value)) for _, value in candidates]
    secrets |= {f":{value}@" for value in url_passwords if _is_weak_password("password", value)}
    secrets |= {
        pgpass_match[0] for pgpass_match in pgpass_matches if _is_weak_password("password", pgpass_match[1])
    }
    for match in _ASSIGNMENT_PATTERN.finditer(text):
        name, double_quoted, single_quoted, unquoted = match.groups("")
        value = double_quoted or single_quoted or re.split(r"\s#", unquoted)[0].strip()
        if _is_weak_password(name, value):
            assignment_text = match[0][: len(match[0]) - len(unquoted)] + (value if unquoted else "")
            secrets |= {assignment_text, *_iter_assignment_variants(name, value)}
        # A quoted private key spans several lines, and a program that loads it unescapes the value.
        candidates += [(name, line.strip()) for line in re.split(r"\\n|\n", value)]
        candidates += [(name, re.sub(r"\\(.)", r"\1", double_quoted))]
    for line in text.splitlines():
        if re.fullmatch(r"[^\s=:#\"\[]+=*", line := line.strip()) and not re.fullmatch(r"[A-Z_0-9]+=", line):
            candidates.append(("", line))
    return secrets | {value for name, value in candidates if _is_secret_value(name, value)}


def _is_random_token(token: str) -> bool:
    """Return whether `token` changes case often or has several groups of digits among its letters."""
    has_frequent_case_changes = len(re.findall(r"[a-z][A-Z]", token)) * 4 >= len(token)
    return has_frequent_case_changes or (len(re.findall(r"\d+", token)) >= 2 and not token.isdigit())


def _to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()


def _is_weak_password(name: str, value: str) -> bool:
    """Return whether `value` is a password that is too short or word-like to redact without context."""
    if not _PASSWORD_SUFFIX_PATTERN.search(_to_snake_case(name)) or "\n" in value:
        return False
    return not (
        _COMMON_VALUE_PATTERN.fullmatch(value)
        or _PLACEHOLDER_PATTERN.fullmatch(value)
        or _is_secret_value(name, value)
    )


def _iter_assignment_variants(name: str, value: str) -> Iterator[str]:
    """Yield the forms in which programs print the setting `name` with `value`."""
    yield f":{value}@"
    for quote in ("", '"', "'"):
        for separator in ("=", ": ", f"{quote}: ", f"{quote}:"):
            yield f"{name}{separator}{quote}{value}{quote}"


def _is_secret_value(name: str, value: str) -> bool:
    """Return whether `value`, assigned to `name`, should be redacted wherever it occurs."""
    if len(value) < _MIN_PASSWORD_CHARS or value.startswith("--"):
        return False
    if _PLACEHOLDER_PATTERN.fullmatch(value) or _SENTENCE_PATTERN.fullmatch(value):
        return False
    name = _to_snake_case(name)
    if len(value) < _MIN_SECRET_CHARS:
        has_mixed_characters = re.search(r"[A-Za-z]", value) and re.search(r"[\d!@#%^&*]", value)
        return bool(has_mixed_characters and _PASSWORD_SUFFIX_PATTERN.search(name))
    has_non_secret_name, is_location = (
        _NON_SECRET_NAME_PATTERN.search(name),
        _LOCATION_PATTERN.fullmatch(value),
    )
    if _PASSWORD_NAME_PATTERN.search(name):
        is_word = value.isalpha() and value[1:].islower() and len(value) <= _MAX_WORD_CHARS
        is_variable_reference = value.startswith("$") and is_location
        return not (
            is_word
            or is_variable_reference
            or (has_non_secret_name and (is_location or _IDENTIFIER_PATTERN.fullmatch(value)))
        )
    if has_non_secret_name or is_location:
        return False
    # A variable named `key` often contains an identifier, such as a column or cookie name.
    if _KEY_NAME_PATTERN.search(name):
        return not _IDENTIFIER_PATTERN.fullmatch(value)
    if " " in value or value.isdigit():
        return False
    return len(value) >= (_MIN_CHARS_WITH_DIGIT if re.search(r"\d", value) else _MIN_CHARS_WITHOUT_DIGIT)
