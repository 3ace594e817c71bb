"""Transcript import with a progress bar, for the commands that report on the history."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ccxray_core import History, escape_for_display
from ccxray_core.history import Imported

from ._output import print_warning

_PROGRESS_DELAY_SECONDS = 0.5
_REDRAW_INTERVAL_SECONDS = 0.1
_BAR_WIDTH = 30
_MAX_PRINTED_ERRORS = 5


def open_updated_history(no_import: bool) -> History:
    """Open the history and, unless `no_import` is true, import new transcript data."""
    history = History.open()
    if not no_import:
        import_with_progress(history)
    return history


@contextmanager
def open_progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback that draws a progress bar on stderr, or None if stderr is not a terminal.

    The callback takes the processed and total byte counts. The bar first appears after
    `_PROGRESS_DELAY_SECONDS` and is erased on exit.
    """
    next_draw_at, was_drawn = time.monotonic() + _PROGRESS_DELAY_SECONDS, False

    def draw_bar(processed_bytes: int, total_bytes: int) -> None:
        nonlocal next_draw_at, was_drawn
        if time.monotonic() >= next_draw_at:
            next_draw_at, was_drawn = time.monotonic() + _REDRAW_INTERVAL_SECONDS, True
            bar = ("█" * (_BAR_WIDTH * processed_bytes // max(1, total_bytes))).ljust(_BAR_WIDTH, "░")
            sys.stderr.write(f"\r{label} {bar} {processed_bytes >> 20:,} / {total_bytes >> 20:,} MB")
            sys.stderr.flush()

    try:
        yield draw_bar if sys.stderr.isatty() else None
    finally:
        if was_drawn:
            sys.stderr.write("\r\x1b[K")


def import_with_progress(history: History) -> Imported:
    """Import new transcript data into `history`, printing progress and the first errors to stderr.

    It ends with `gc.freeze`, so the garbage collector ignores every object that exists by then.
    """
    # An import allocates many objects but no cycles, and garbage collection would take a tenth of its time.
    gc.disable()
    try:
        with open_progress_bar("Reading transcripts") as on_progress:
            result = history.import_transcripts(progress=on_progress)
    finally:
        gc.freeze()
        gc.enable()
    for path, error_message in list(result.problems.items())[:_MAX_PRINTED_ERRORS]:
        print_warning(
            error_message if path in error_message else f"{escape_for_display(path, 400)}: {error_message}"
        )
    if len(result.problems) > _MAX_PRINTED_ERRORS:
        print_warning(f"{len(result.problems):,} files have errors; `ccxray doctor` lists them.")
    return result
