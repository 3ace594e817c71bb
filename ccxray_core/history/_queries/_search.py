"""Full-text search of prompts, replies and tool calls.

A query consists of words and quoted phrases. FTS5 operators in it are treated as ordinary text.
"""

import re
import sqlite3
import unicodedata
from typing import Any, Final

import attrs

from ...errors import InvalidArgumentError
from ...text import replace_surrogates
from .._storage._text_index import (
    SEARCHABLE_KINDS,
    UNSPACED_SCRIPT_RANGES,
    get_first_segment_id,
    split_unspaced_scripts,
    unescape_arguments,
)
from ._filters import PROJECT_PATH, TurnFilter
from ._listings import Page, build_page, parse_cursor, require_page_size
from ._validation import require_choice

_MAX_QUERY_CHARS: Final = 1_000
_SNIPPET_LEAD_CHARS: Final = 60
_SNIPPET_CHARS: Final = 200
# A turn's `started_at` may have been corrected after its segment ids were derived from it.
_TIMESTAMP_TOLERANCE_SECONDS: Final = 86_400
# Up to this many selected turns, listing their segments is faster than looking up the turn of every match.
_MAX_PREFILTERED_TURNS: Final = 30_000
_TERM: Final = re.compile(r'"([^"]+)"|(\S+)')
_WORD: Final = re.compile(r"[^\W_]+")


@attrs.frozen
class Hit:
    """A search hit: one text segment that matches a query.

    Attributes:
        turn_id: The id of the turn that contains the text.
        session_id: The id of the turn's session, or an empty string if it is unknown.
        title: The session's title, or None if none is stored.
        project: The session's project directory, or None if it is unknown.
        agent: The agent's name, or None if it is unknown.
        started_at: The start of the turn, in Unix seconds, or None if it is unknown.
        kind: `prompt`, `text` (a reply) or `tool_call`.
        snippet: An excerpt, as consecutive `(text, is_match)` fragments.
    """

    turn_id: str
    session_id: str
    title: str | None
    project: str | None
    agent: str | None
    started_at: float | None
    kind: str
    snippet: list[tuple[str, bool]]


def search_text(
    db: sqlite3.Connection,
    turn_filter: TurnFilter,
    text: str,
    kind: str | None,
    after: str | None,
    limit: int,
) -> Page[Hit]:
    """Return one page of the segments that contain every term of `text`, newest first.

    If nothing in the whole index matches, each term is matched as a prefix instead.
    """
    if len(text) > _MAX_QUERY_CHARS:
        raise InvalidArgumentError(
            f"The search text must have at most {_MAX_QUERY_CHARS:,} characters, got {len(text):,}. "
            "Use fewer words."
        )
    if kind is not None:
        require_choice("kind", kind, SEARCHABLE_KINDS)
    require_page_size(limit)
    terms = [
        split_unspaced_scripts(quoted or bare)
        for quoted, bare in _TERM.findall(replace_surrogates(text).replace("\0", " "))
    ]
    terms = [term for term in terms if _WORD.search(term)]
    if not terms:
        return Page([], None)
    phrases = ['"{}"'.format(term.replace('"', '""')) for term in terms]
    match_expression = " ".join(phrases)
    if not db.execute("SELECT 1 FROM words WHERE words MATCH ? LIMIT 1", (match_expression,)).fetchone():
        match_expression = " ".join(f"{phrase}*" for phrase in phrases)
    conditions, parameters = _build_filter_conditions(db, turn_filter)
    if kind is not None:
        conditions.append("kind = ?")
        parameters.append(kind)
    if after is not None:
        conditions.append("words.rowid < ?")
        parameters += parse_cursor(after, int)
    query = f"""
        SELECT passages.id, key, session_id, title, {PROJECT_PATH}, agent, started_at, kind, name,
               passages.text
        FROM words CROSS JOIN passages ON passages.id = words.rowid CROSS JOIN turns USING (key)
        LEFT JOIN sessions USING (session_id)
        WHERE words MATCH ? AND {" AND ".join(conditions)} ORDER BY words.rowid DESC LIMIT ?
    """
    matching_rows = db.execute(query, [match_expression, *parameters, limit + 1]).fetchall()
    page = build_page(matching_rows, limit, lambda row: row[:1])
    pattern = _compile_highlight_pattern(terms)
    hits = []
    for _, key, session_id, title, project, agent, started_at, segment_kind, name, segment_text in page.items:
        snippet = _build_snippet(pattern, f"{name or ''} {unescape_arguments(segment_kind, segment_text)}")
        hits.append(Hit(key, session_id, title, project, agent, started_at, segment_kind, snippet))
    return Page(hits, page.next)


def _build_filter_conditions(db: sqlite3.Connection, turn_filter: TurnFilter) -> tuple[list[str], list[Any]]:
    """Return the SQL conditions and parameters that restrict matches to `turn_filter`."""
    if turn_filter.selects_all_turns:
        return ["1"], []
    from_clause, parameters = turn_filter.build_rollups_clause()
    query = f"SELECT MIN(IFNULL(first_at, 0)), MAX(last_at), SUM(turns) FROM {from_clause}"
    first_at, last_at, turn_count = db.execute(query, parameters).fetchone()
    id_range = [
        get_first_segment_id((first_at or 0) - _TIMESTAMP_TOLERANCE_SECONDS),
        get_first_segment_id((last_at or 0) + _TIMESTAMP_TOLERANCE_SECONDS),
    ]
    if (turn_count or 0) <= _MAX_PREFILTERED_TURNS:
        from_clause, parameters = turn_filter.build_turns_clause()
        condition = f"+words.rowid IN (SELECT id FROM passages WHERE key IN (SELECT key FROM {from_clause}))"
    else:
        condition, parameters = turn_filter.build_turn_condition()
    return ["words.rowid BETWEEN ? AND ?", condition], [*id_range, *parameters]


def _strip_accents(text: str) -> str:
    """Remove accents from `text` as the index's tokenizer does, preserving character offsets."""
    return text if text.isascii() else "".join(unicodedata.normalize("NFD", char)[0] for char in text)


def _compile_highlight_pattern(terms: list[str]) -> re.Pattern[str]:
    """Compile a case-insensitive pattern that matches any of `terms` at the start of a word."""
    phrases = (r"[\W_]*".join(map(re.escape, _WORD.findall(_strip_accents(term)))) for term in terms)
    word_start = rf"(?:(?<![^\W_])|(?<=[{UNSPACED_SCRIPT_RANGES}])|(?=[{UNSPACED_SCRIPT_RANGES}]))"
    return re.compile(f"{word_start}(?:{'|'.join(phrases)})", re.IGNORECASE)


def _build_snippet(pattern: re.Pattern[str], text: str) -> list[tuple[str, bool]]:
    """Return the `(text, is_match)` fragments of an excerpt around the first match of `pattern`."""
    text = " ".join(text.split())
    unaccented = _strip_accents(text)
    first_match = pattern.search(unaccented)
    start = max(0, first_match.start() - _SNIPPET_LEAD_CHARS) if first_match else 0
    end = min(len(text), start + _SNIPPET_CHARS)
    fragments, offset = [("…" * (start > 0), False)], start
    for match in pattern.finditer(unaccented, first_match.start() if first_match else start, end):
        fragments += [(text[offset : match.start()], False), (text[match.start() : match.end()], True)]
        offset = match.end()
    fragments.append((text[offset:end] + "…" * (end < len(text)), False))
    return [fragment for fragment in fragments if fragment[0]]
