"""Base class of the incremental parsers for streaming responses."""

import re
from abc import ABC, abstractmethod
from typing import ClassVar

from ..turn import Turn
from ._sse import EventFramer, iter_matching_frames, parse_frame


class StreamParser(ABC):
    """An incremental parser for one streaming response.

    `feed` returns the input bytes unchanged, split at event boundaries. A relay that checks
    `terminal_event_count` before it forwards them can therefore act before its client receives the terminal
    event.

    Text deltas are most of a stream and contribute nothing to a turn, so only the events that match a
    subclass's `_relevant_event_pattern` are parsed.

    Attributes:
        terminal_event_count: The number of terminal events parsed. A well-formed stream has one.
    """

    terminal_event_count: int
    _relevant_event_pattern: ClassVar[re.Pattern[bytes]]

    def __init__(self) -> None:
        self.terminal_event_count = 0
        self._framer = EventFramer()

    def feed(self, chunk: bytes) -> bytes:
        """Parse the next chunk of the stream.

        Args:
            chunk: The next bytes of the stream, split at any position.

        Returns:
            The bytes of the events that `chunk` completes.

        Raises:
            TooLarge: An incomplete event exceeds `MAX_EVENT_BYTES`.
        """
        events = self._framer.feed(chunk)
        for frame in iter_matching_frames(events, self._relevant_event_pattern):
            if event := parse_frame(frame):
                self._handle_event(event.data)
        return events

    @property
    def buffered_bytes(self) -> bytes:
        """The bytes fed since the last complete event."""
        return bytes(self._framer.buffer)

    @property
    @abstractmethod
    def turn(self) -> Turn:
        """The turn built from the events fed so far."""

    @property
    def billed_turn(self) -> Turn:
        """The same as `turn`, but with no usage until the provider has reported the final usage."""
        return self.turn

    @abstractmethod
    def _handle_event(self, data: bytes) -> None:
        """Update the parser's state from the `data` of one relevant event."""
