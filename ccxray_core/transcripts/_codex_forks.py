"""Lookup of the usage that a Codex fork inherits from its ancestors.

Older Codex versions copy the parent's `token_count` events into a fork, with new timestamps and no marker.
Only the parent's rollout identifies the copies reliably.
"""

import os
from contextlib import suppress
from functools import lru_cache

from ..timestamps import parse_timestamp
from ._codex_rows import ROLLOUT_DECODER, TokenUsage
from ._discovery import CODEX_SESSION_DIRECTORIES, TranscriptFile, walk_transcripts
from ._jsonl import READ_ERRORS, iter_line_blocks, open_jsonl


def read_inherited_totals(
    fork: TranscriptFile, ancestor_ids: list[str], forked_at: float | None
) -> dict[str, set[TokenUsage]]:
    """Return, for each ancestor with a readable rollout, its cumulative totals up to `forked_at`.

    If `forked_at` is `None`, all of an ancestor's totals are returned.
    """
    paths = _find_rollouts(ancestor_ids, fork.agent_home)
    # A cached listing that includes `fork` also includes its ancestors, unless they have since moved.
    if fork.path not in _list_rollouts(fork.agent_home) or not all(map(os.path.exists, paths.values())):
        _list_rollouts.cache_clear()
        paths = _find_rollouts(ancestor_ids, fork.agent_home)
    totals_by_thread = {}
    for thread_id, path in paths.items():
        with suppress(*READ_ERRORS):
            totals = _read_cumulative_totals(path, os.stat(path).st_mtime_ns)
            totals_by_thread[thread_id] = {
                total for total, timestamp in totals if timestamp <= (forked_at or timestamp)
            }
    return totals_by_thread


def _find_rollouts(thread_ids: list[str], agent_home: str) -> dict[str, str]:
    """Return the rollout path of each of `thread_ids` that has one under `agent_home`."""
    return {
        thread_id: path
        for thread_id in thread_ids
        for path in _list_rollouts(agent_home)
        if f"{thread_id}.jsonl" in path
    }


@lru_cache(maxsize=8)
def _list_rollouts(agent_home: str) -> list[str]:
    """Return the paths of the rollouts under `agent_home`. The cached result may be out of date."""
    return [
        path
        for directory_name in CODEX_SESSION_DIRECTORIES
        for path, _ in walk_transcripts(os.path.join(agent_home, directory_name), set())
    ]


@lru_cache(maxsize=8)  # Cached because one parent often has many subagents.
def _read_cumulative_totals(path: str, _mtime_ns: int) -> list[tuple[TokenUsage, float]]:
    """Return each cumulative total in `path` with its time. `_mtime_ns` only invalidates the cache."""
    with open_jsonl(path) as file:
        return [
            (total, parse_timestamp(row.timestamp) or 0)
            for block, _ in iter_line_blocks(file)
            for row in ROLLOUT_DECODER.decode(block or b"")[0]
            if row.payload and row.payload.info and (total := row.payload.info.total_token_usage)
        ]
