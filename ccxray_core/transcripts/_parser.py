"""Base class and helpers of the transcript parsers, which convert rows to observations resumably."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Final, Literal

import attrs
import msgspec

from ..observation import Observation, Title
from ..quota import Quota
from ..turn import MAX_TOKEN_COUNT, ToolCall, ToolResult, Turn
from ._discovery import TranscriptFile
from ._jsonl import JsonLinesDecoder
from ._text_segments import TextSegment

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKEN_COUNT)]

ABSENT: Final = msgspec.Raw(b"null")
MAX_PENDING_CALLS: Final = 5000
_MAX_TITLE_CHARACTERS: Final = 200
_MAX_PENDING_SEGMENTS: Final = 10_000
_MAX_UNKNOWN_TYPES: Final = 50
_MAX_TYPE_NAME_CHARACTERS: Final = 80


class TranscriptStruct(msgspec.Struct, gc=False):
    """Base struct for a row or a part of one. Undeclared fields are skipped without being decoded."""

    if TYPE_CHECKING:

        def __bool__(self) -> Literal[True]: ...


class TranscriptParser[Row, State: msgspec.Struct]:
    """A resumable parser for one transcript file.

    The same rows produce the same turns, however often `state` is saved and restored between them.

    Args:
        transcript_file: The file whose rows are parsed.
        saved_state: The MessagePack encoding of an earlier parser's `state`, or `None` to start anew.

    Attributes:
        decoder: The decoder for the file's lines.
        state_type: The struct type of `state`.
        prompt_markers: Byte strings that identify the lines that contain the system prompt or tools. Those
            are too large for `state`, so the lines are read again on resumption.
        state: The state that is stored in the cursor.
        damaged_lines: The number of lines that were skipped as damaged.
        unknown_records: The number of records of each unknown type.
        prompt_change_count: A counter that increases whenever a row changes the prompt.
        include_text: Whether to extract text segments.
        pending_segments: The text segments since the last turn.
        text_segments: The segments assigned to a turn, each with its response id or import key.
    """

    decoder: JsonLinesDecoder[Row]
    state_type: type[State]
    prompt_markers: ClassVar[tuple[bytes, ...]] = ()

    def __init__(self, transcript_file: TranscriptFile, saved_state: bytes | None = None) -> None:
        self.transcript_file = transcript_file
        self.state = (
            msgspec.msgpack.decode(saved_state, type=self.state_type) if saved_state else self.state_type()
        )
        self.damaged_lines = 0
        self.unknown_records: dict[str, int] = {}
        self.prompt_change_count = 0
        self.turns: list[Turn] = []
        self.results: list[ToolResult] = []
        self.titles: dict[tuple[str, bool], Title] = {}
        self.quotas: dict[object, Quota] = {}
        self.rate_limited: list[tuple[str, float]] = []
        self.include_text = False
        self.pending_segments: list[TextSegment] = []
        self.text_segments: list[tuple[str, TextSegment]] = []

    def feed(self, rows: list[Row]) -> None:
        """Parse `rows`, the next rows of the file, accumulating the results for `drain_observation`."""
        raise NotImplementedError

    def load_prompt(self, row: Row) -> None:
        """Load the prompt, and nothing else, from a `row` that contains one of `prompt_markers`."""

    def flush(self) -> None:
        """Emit any results that are buffered for speed, and bring `state` up to date."""

    def drain_observation(self) -> Observation:
        """Flush, then return and clear the results accumulated since the last call."""
        self.flush()
        observation = Observation(
            turns=self.turns,
            results=self.results,
            titles=list(self.titles.values()),
            quotas=list(self.quotas.values()),
            rate_limited=self.rate_limited,
        )
        self.turns, self.results, self.titles, self.quotas, self.rate_limited = [], [], {}, {}, []
        return observation

    def buffer_segments(self, text_segments: Iterable[TextSegment]) -> None:
        """Add `text_segments` to `pending_segments`, or discard them if that has reached its limit."""
        if len(self.pending_segments) < _MAX_PENDING_SEGMENTS:
            self.pending_segments += text_segments

    def assign_pending_segments(self, turn: Turn) -> None:
        """Move `pending_segments` to `text_segments`, keyed by the id of `turn`."""
        if self.pending_segments:
            turn_key = turn.response_id or turn.import_key or ""
            self.text_segments += [(turn_key, text_segment) for text_segment in self.pending_segments]
            self.pending_segments = []

    def count_unknown(self, record_type: str | None) -> None:
        """Count one record of `record_type`. Types beyond `_MAX_UNKNOWN_TYPES` count as `(others)`."""
        name = (record_type or "(no type)")[:_MAX_TYPE_NAME_CHARACTERS]
        if name not in self.unknown_records and len(self.unknown_records) >= _MAX_UNKNOWN_TYPES:
            name = "(others)"
        self.unknown_records[name] = self.unknown_records.get(name, 0) + 1

    def record_title(self, session_id: str | None, text: str | None, *, is_explicit: bool) -> bool:
        """Record `text`, normalized and truncated, as the title of `session_id`.

        `is_explicit` is true for a title from the user or the model, and false for a prompt. A prompt that
        starts with `<` is rejected, because agents wrap injected messages in tags.

        Returns:
            Whether the title was recorded.
        """
        title = " ".join((text or "")[: 4 * _MAX_TITLE_CHARACTERS].split())[:_MAX_TITLE_CHARACTERS]
        if not session_id or not title or (not is_explicit and title.startswith("<")):
            return False
        self.titles[session_id, is_explicit] = Title(session_id=session_id, text=title, is_given=is_explicit)
        return True


def serialize_calls(calls: Iterable[ToolCall]) -> list[dict[str, Any]]:
    """Convert `calls` to dicts for a parser's state, without arguments, as the state is not redacted."""
    return [{**attrs.asdict(call), "arguments": None} for call in calls]


def deserialize_calls(serialized_calls: Iterable[dict[str, Any]]) -> list[ToolCall]:
    """Rebuild the tool calls that `serialize_calls` converted."""
    return [ToolCall(**{**fields, "counts_as": tuple(fields["counts_as"])}) for fields in serialized_calls]


def decode_raw_value(raw: msgspec.Raw) -> Any:
    """Decode `raw`, replacing invalid UTF-8. Return `None` if it cannot be decoded."""
    try:
        return msgspec.json.decode(bytes(raw).decode(errors="replace"))
    except ValueError, RecursionError:
        return None


def decode_raw_text(raw: msgspec.Raw) -> str | None:
    """Return a JSON string's value, `None` for null or an invalid string, or else the JSON text."""
    data = bytes(raw)
    if data.startswith(b'"'):
        try:
            return msgspec.json.decode(data, type=str)
        except ValueError:  # `msgspec.Raw` defers UTF-8 validation until this point.
            return None
    return None if data == b"null" else data.decode(errors="replace")
