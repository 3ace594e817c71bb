"""Parse transcript files into write batches, in this process or in worker processes.

Workers are subprocesses that import this module. Forking is unsafe in a multithreaded program, and
`multiprocessing` would rerun a user's script that has no `__main__` guard.
"""

import gc
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Final

import attrs

from ... import transcripts
from ...errors import RecordError
from ...python_worker import build_worker_argv
from ...text import escape_for_display
from .._storage._turn_rows import WriteBatch, build_write_batch

_PARALLEL_MIN_BYTES: Final = 48 * 1024 * 1024
_MAX_WORKERS: Final = 4
_PIPE_BYTES: Final = 1024 * 1024
_BLOCK_BYTES: Final = 64 * 1024
_MAX_QUEUED_BLOCKS: Final = 48


@attrs.frozen
class ImportJob:
    """A transcript to import, with the cursor to resume from, or None to read from the start."""

    transcript: transcripts.TranscriptFile
    cursor: bytes | None
    unread_bytes: int


@attrs.frozen
class ParsedBatch:
    """One parsed part of a transcript, with the cursor at its end and the counts of skipped input."""

    write_batch: WriteBatch
    cursor: bytes
    damaged_lines: int
    unknown_records: Mapping[str, int]


@attrs.frozen
class EndOfFile:
    """The last message of a job. `error` is the reason that reading stopped early, or None."""

    error: str | None


def parse_transcripts(jobs: Sequence[ImportJob]) -> Iterator[tuple[ImportJob, ParsedBatch | EndOfFile]]:
    """Yield the batches of each of `jobs` and then its `EndOfFile`, in job order.

    Workers are used if there are several CPUs and jobs, and at least `_PARALLEL_MIN_BYTES` to read.
    """
    worker_count = min(_MAX_WORKERS, os.cpu_count() or 1, len(jobs))
    if worker_count < 2 or sum(job.unread_bytes for job in jobs) < _PARALLEL_MIN_BYTES:
        yield from ((job, message) for job in jobs for message in _parse_transcript(job))
        return
    with ExitStack() as stack:
        workers = [_start_worker(stack) for _ in range(worker_count)]
        try:
            for index, worker in enumerate(workers):
                assert worker.stdin
                pickle.dump(jobs[index::worker_count], worker.stdin)
                worker.stdin.close()
            for index, job in enumerate(jobs):
                pipe, message = workers[index % worker_count].stdout, None
                assert pipe
                while not isinstance(message, EndOfFile):
                    yield job, (message := pickle.load(pipe))
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise RecordError(
                "A transcript import worker exited unexpectedly. Run the import again."
            ) from error


def _parse_transcript(job: ImportJob) -> Iterator[ParsedBatch | EndOfFile]:
    """Yield the batches of `job`, then an `EndOfFile`, which reports an error instead of raising it."""
    try:
        for batch in transcripts.read_batches(job.transcript, job.cursor):
            write_batch = build_write_batch(batch.observation, is_live=False)
            yield ParsedBatch(write_batch, batch.cursor, batch.damaged_lines, dict(batch.unknown_records))
    except Exception as error:
        # Report any parser failure as this file's error, so that the other files are still imported.
        yield EndOfFile(escape_for_display(error if isinstance(error, RecordError) else repr(error), 500))
    else:
        yield EndOfFile(None)


def _start_worker(stack: ExitStack) -> subprocess.Popen[bytes]:
    """Start a subprocess that calls `run_worker`, and register its termination on `stack`."""
    worker = subprocess.Popen(
        build_worker_argv(__name__, run_worker.__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pipesize=_PIPE_BYTES,
    )
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker


def run_worker() -> None:
    """Read pickled jobs from stdin, and write their pickled messages to stdout."""
    # Parsing allocates many objects but creates no reference cycles.
    gc.disable()
    # The pipe's buffer is small and the parent stops reading during each transaction, so a separate thread
    # does the blocking writes while parsing continues.
    blocks: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_BLOCKS)
    (writer_thread := threading.Thread(target=_write_blocks, args=[blocks], daemon=True)).start()
    block = bytearray()
    for job in pickle.load(sys.stdin.buffer):
        for message in _parse_transcript(job):
            block += pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            while len(block) >= _BLOCK_BYTES:
                blocks.put(block.take_bytes(_BLOCK_BYTES))
    blocks.put(bytes(block))
    blocks.shutdown()
    writer_thread.join()


def _write_blocks(blocks: queue.Queue[bytes]) -> None:
    """Write `blocks` to stdout until the queue shuts down or the pipe closes."""
    try:
        while True:
            sys.stdout.buffer.write(blocks.get())
            sys.stdout.buffer.flush()
    except queue.ShutDown, OSError:
        # If the parent closed the pipe, the next `blocks.put` raises `ShutDown` and ends this process.
        blocks.shutdown(immediate=True)
