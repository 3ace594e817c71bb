"""Incremental reading of a transcript, resuming from the cursor of the previous import."""

import io
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import attrs
import msgspec

from ..errors import RecordError
from ..observation import Observation
from ..text import escape_for_display
from ._ccxray_v2 import CcxrayParser
from ._claude import ClaudeParser
from ._codex import CodexParser, CodexTitlesParser
from ._discovery import CODEX_TITLES_FILENAME, TranscriptFile
from ._grok import GrokParser
from ._jsonl import READ_ERRORS, iter_line_blocks, open_jsonl
from ._parser import TranscriptParser
from ._text_segments import TextSegment

# Increment this when a parser extracts new data, so that each file is reread when it next changes.
_CURSOR_VERSION: Final = 1
_MAX_BATCH_BYTES: Final = 16 * 1024 * 1024
_MAX_BATCH_ITEMS: Final = 10_000
_FINGERPRINT_BYTES: Final = 4096
_PARSER_BY_AGENT: Final[dict[str, type[TranscriptParser[Any, Any]]]] = {
    "claude": ClaudeParser,
    "codex": CodexParser,
    "grok": GrokParser,
    "ccxray": CcxrayParser,
}


@attrs.frozen(kw_only=True)
class Batch:
    """The results of parsing one part of a transcript.

    Attributes:
        observation: The turns, tool results, titles, quotas and rate limits in this part.
        cursor: The opaque position after this batch. Pass it to `read_batches` to resume.
        damaged_lines: The cumulative number of damaged lines in the file.
        unknown_records: The cumulative number of records of each unknown type in the file.
        text_segments: Unredacted text segments, each with its turn's response id or import key. Empty unless
            `include_text` was true.
        has_pending_text: Whether text was read whose turn is not yet complete. Resuming from `cursor` would
            omit that text.
    """

    observation: Observation
    cursor: bytes
    damaged_lines: int
    unknown_records: Mapping[str, int]
    text_segments: Sequence[tuple[str, TextSegment]] = ()
    has_pending_text: bool = False


class _Cursor(msgspec.Struct, array_like=True):
    """The position and state of a read. It is stored as a MessagePack array, so field order matters.

    Attributes:
        version: The `_CURSOR_VERSION` that wrote the cursor.
        offset: The number of bytes consumed.
        fingerprint: A checksum of the consumed bytes, from `_compute_fingerprint`.
        inode: The file's inode number.
        finished_as: The file's size and modification time in nanoseconds, if it was read to its end.
        damaged_lines: The cumulative number of damaged lines.
        unknown_records: The cumulative number of records of each unknown type.
        prompt_offsets: The offset of the latest line that contains each of the parser's `prompt_markers`.
        state: The parser's state, encoded as MessagePack.
    """

    version: int = _CURSOR_VERSION
    offset: int = 0
    fingerprint: int = 0
    inode: int = 0
    finished_as: tuple[int, int] | None = None
    damaged_lines: int = 0
    unknown_records: dict[str, int] = {}
    prompt_offsets: dict[bytes, int] = {}
    state: bytes | None = None


def read_batches(
    transcript_file: TranscriptFile, cursor: bytes | None = None, *, include_text: bool = False
) -> Iterator[Batch]:
    """Parse a transcript incrementally.

    Args:
        transcript_file: The file to read.
        cursor: The `Batch.cursor` to resume from. The file is read from the start if `cursor` is `None`, or
            if the file is compressed or was rewritten.
        include_text: Whether to extract text segments.

    Yields:
        At least one batch, each of bounded size.

    Raises:
        RecordError: The file cannot be read.
    """
    try:
        with open_jsonl(transcript_file.path) as file:
            yield from _iter_batches(transcript_file, file, cursor, include_text)
    except READ_ERRORS as error:
        cause = escape_for_display(getattr(error, "strerror", None) or error)
        path = escape_for_display(transcript_file.path, 1000)
        raise RecordError(f"Cannot read {path}: {cause}. Check the file and its permissions.") from error


def _iter_batches(
    transcript_file: TranscriptFile, file: io.BufferedIOBase, saved_cursor: bytes | None, include_text: bool
) -> Iterator[Batch]:
    """Yield the batches of the open `file`, resuming from `saved_cursor` if it is still valid."""
    file_stat = os.fstat(file.fileno())
    # A compressed file is always read from the start: it is not seekable, and nothing is appended to it.
    is_uncompressed = not transcript_file.path.endswith(".zst")
    parser_type = (
        CodexTitlesParser
        if os.path.basename(transcript_file.path) == CODEX_TITLES_FILENAME
        else _PARSER_BY_AGENT[transcript_file.agent]
    )
    cursor, parser = (
        is_uncompressed and _resume_from_cursor(parser_type, transcript_file, file, saved_cursor)
    ) or (
        _Cursor(),
        parser_type(transcript_file),
    )
    cursor.inode, cursor.finished_as = file_stat.st_ino, None
    parser.include_text = include_text

    def build_batch() -> Batch:
        observation = parser.drain_observation()
        text_segments, parser.text_segments = parser.text_segments, []
        cursor.fingerprint = _compute_fingerprint(file, cursor.offset) if is_uncompressed else 0
        cursor.damaged_lines, cursor.unknown_records = parser.damaged_lines, parser.unknown_records
        cursor.state = msgspec.msgpack.encode(parser.state)
        return Batch(
            observation=observation,
            cursor=msgspec.msgpack.encode(cursor),
            damaged_lines=parser.damaged_lines,
            unknown_records=dict(parser.unknown_records),
            text_segments=text_segments,
            has_pending_text=bool(parser.pending_segments),
        )

    batch_start = cursor.offset
    try:
        for block, size_bytes in iter_line_blocks(file):
            if block is None:
                parser.damaged_lines += 1
            else:
                _feed_block(parser, block, cursor)
            cursor.offset += size_bytes
            if (
                cursor.offset - batch_start >= _MAX_BATCH_BYTES
                or len(parser.turns) + len(parser.results) >= _MAX_BATCH_ITEMS
            ):
                yield build_batch()
                batch_start = cursor.offset
    except READ_ERRORS:
        if is_uncompressed or not cursor.offset:
            raise
        parser.damaged_lines += 1  # Keep the rows that precede the corruption in the compressed stream.
    cursor.finished_as = (file_stat.st_size, file_stat.st_mtime_ns)
    yield build_batch()


def _feed_block(parser: TranscriptParser[Any, Any], block: bytes, cursor: _Cursor) -> None:
    """Feed the rows of `block` to `parser`, and record the offsets of any prompt lines in `cursor`."""
    rows, damaged_lines = parser.decoder.decode(block)
    parser.damaged_lines += damaged_lines
    previous_change_count = parser.prompt_change_count
    parser.feed(rows)
    if parser.prompt_change_count != previous_change_count:
        for marker in parser.prompt_markers:
            if (marker_offset := block.rfind(marker)) >= 0:
                cursor.prompt_offsets[marker] = cursor.offset + block.rfind(b"\n", 0, marker_offset) + 1


def _resume_from_cursor(
    parser_type: type[TranscriptParser[Any, Any]],
    transcript_file: TranscriptFile,
    file: io.BufferedIOBase,
    saved_cursor: bytes | None,
) -> tuple[_Cursor, TranscriptParser[Any, Any]] | None:
    """Restore the cursor and parser from `saved_cursor`, and seek `file` to the cursor's offset.

    Return `None` if there is no cursor, if it is incompatible, or if the consumed part of the file changed.
    """
    if saved_cursor is None:
        return None
    file_stat = os.fstat(file.fileno())
    try:
        cursor = msgspec.msgpack.decode(saved_cursor, type=_Cursor)
        size_bytes, mtime_ns = cursor.finished_as or (None, None)
        if (
            (cursor.version, cursor.inode) != (_CURSOR_VERSION, file_stat.st_ino)
            or cursor.offset > file_stat.st_size
            or (size_bytes == file_stat.st_size and mtime_ns != file_stat.st_mtime_ns)
            or cursor.fingerprint != _compute_fingerprint(file, cursor.offset)
        ):
            return None
        parser = parser_type(transcript_file, cursor.state)
    except ValueError, TypeError:  # The cursor has another release's format.
        return None
    parser.damaged_lines, parser.unknown_records = cursor.damaged_lines, cursor.unknown_records
    for offset in cursor.prompt_offsets.values():
        file.seek(offset)
        for row in parser.decoder.decode(file.readline(cursor.offset - offset))[0]:
            parser.load_prompt(row)
    file.seek(cursor.offset)
    return cursor, parser


def _compute_fingerprint(file: io.BufferedIOBase, offset: int) -> int:
    """Return a CRC-32 of the first and last `_FINGERPRINT_BYTES` before `offset`.

    Adding or removing a line between the two ranges shifts the second, which changes the checksum.
    """
    size_bytes = min(offset, _FINGERPRINT_BYTES)
    return zlib.crc32(
        b"".join(os.pread(file.fileno(), size_bytes, position) for position in (0, offset - size_bytes))
    )
