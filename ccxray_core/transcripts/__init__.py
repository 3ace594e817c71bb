"""Incremental, read-only parsing of the agents' transcript files into observations."""

lazy from ._discovery import (
    TranscriptFile as TranscriptFile,
    discover_transcripts as discover_transcripts,
    find_account_directory as find_account_directory,
    get_account_name as get_account_name,
)
lazy from ._jsonl import MAX_LINE_BYTES as MAX_LINE_BYTES
lazy from ._reader import Batch as Batch, read_batches as read_batches
lazy from ._staleness import has_turn_after as has_turn_after
lazy from ._text_segments import (
    TextSegment as TextSegment,
    extract_request_segments as extract_request_segments,
    extract_response_segments as extract_response_segments,
)
