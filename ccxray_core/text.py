"""Escape untrusted text for display, sanitize text for storage, and format counts."""


def escape_for_display(text: object, max_length: int = 200) -> str:
    """Convert untrusted `text` to one line that is safe to print in a terminal.

    Args:
        text: The value to display. It is converted with `str`.
        max_length: The number of characters to retain, counted before escaping.

    Returns:
        The text with non-printable characters as backslash escapes, followed by `…` if it was truncated.
    """
    full_text = str(text)
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in full_text[:max_length])
    return escaped + "…" if len(full_text) > max_length else escaped


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates in `text`, which file names and arguments can contain, with `?`."""
    return text.encode(errors="replace").decode()


def pluralize(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, adding `s` unless `count` is 1.

    Args:
        count: The number to format, with thousands separators.
        noun: The singular form of a noun that has a regular plural.

    Returns:
        Text such as `1 turn` or `2,000 turns`.
    """
    return f"{count:,} {noun}" + "s" * (count != 1)
