"""A subprocess that imports transcripts and indexes text while a page is open.

In the hub process, parsing would compete with the relay for the GIL. The subprocess prints one JSON line
after each pass that fails (the error message) or that indexes a new revision (null). It exits when its stdin
closes, which also happens if the hub is killed.
"""

import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from ccxray_core import History, RecordError, escape_for_display
from ccxray_core.python_worker import build_worker_argv

_IMPORT_INTERVAL_SECONDS: Final = 15
_INDEX_INTERVAL_SECONDS: Final = 1
_NICENESS_INCREMENT: Final = 5
_PROCESS_EXITED_MESSAGE: Final = (
    "The transcript import process is not running. Run `ccxray import` to see the cause."
)


class ImportProcess:
    """A reference-counted handle to the import subprocess.

    Attributes:
        state: The status that is sent to the page. `is_running` is true until the first pass completes, and
            `problem` is the latest error message or None.
    """

    def __init__(self, history_directory: Path) -> None:
        self.state: dict[str, object] = {"is_running": True, "problem": None}
        self._history_directory, self._reference_count = history_directory, 0
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Keep the subprocess running for the duration of the block.

        The last block to exit kills the subprocess, which loses no imported data. A subprocess that exits
        by itself is not restarted until every block has exited.
        """
        if self._process is None:
            self._start_process()
        self._reference_count += 1
        try:
            yield
        finally:
            self._reference_count -= 1
            if not self._reference_count and (process := self._process):
                self._process = None
                process.kill()

    def _start_process(self) -> None:
        pipe = subprocess.PIPE
        try:
            argv = build_worker_argv(__name__, run_importer.__name__, str(self._history_directory))
            self._process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, cwd="/", start_new_session=True)
        except OSError:
            self.state = {"is_running": False, "problem": _PROCESS_EXITED_MESSAGE}
        else:
            threading.Thread(target=self._read_status_lines, args=[self._process], daemon=True).start()

    def _read_status_lines(self, process: subprocess.Popen[bytes]) -> None:
        """Update `state` from each line that `process` prints, and report an unexpected exit."""
        with process:
            for line in process.stdout or ():
                self.state = {"is_running": False, "problem": json.loads(line)}
        if process is self._process:
            self.state = {"is_running": False, "problem": _PROCESS_EXITED_MESSAGE}


def _run_import_loop(history: History) -> None:
    """Import transcripts and index new text periodically, until stdin closes."""
    next_import_at, indexed_revision = 0.0, None
    while True:
        try:
            if (now := time.monotonic()) >= next_import_at:
                next_import_at = now + _IMPORT_INTERVAL_SECONDS
                history.import_transcripts()
                history.index_text()
            if (revision := history.revision()) != indexed_revision:
                history.index_text(transcripts=False)
                indexed_revision = revision
                print("null", flush=True)
        except RecordError as error:
            indexed_revision = None
            print(json.dumps(escape_for_display(error, 2_000)), flush=True)
        if select.select([sys.stdin], [], [], _INDEX_INTERVAL_SECONDS)[0]:
            return


def run_importer(history_directory: str) -> None:
    """Run the import loop at a low CPU priority. This is the entry point of the subprocess."""
    os.nice(_NICENESS_INCREMENT)
    with History.open(history_directory) as history, suppress(BrokenPipeError):
        _run_import_loop(history)
