"""File system watchers that report new paths in a project without a full rescan."""

import errno
import os
import sys
import time
from typing import Protocol

from ._file_signatures import FileSignature, get_file_signature

if sys.platform == "linux":
    from inotify_simple import INotify, flags

# The coarsest timestamp resolution assumed. A directory can change again within it and keep its ctime.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000

PathEvent = tuple[str, str | None]
"""A new or modified path, and the path that it was renamed from, or None if there is none on record."""


class WatcherOverflowError(Exception):
    """The watcher's event queue overflowed, so events were lost and a full rescan is required."""


class Watcher(Protocol):
    """Reports the paths that appear in a set of directories."""

    def add_directory(self, directory: str) -> None:
        """Watch `directory`. Call this before listing the directory, so that no new entry is missed."""

    def read_events(self) -> list[PathEvent]:
        """Return an event for every path that has appeared since the previous call.

        The result is complete up to the time of the call, and may also contain other paths.

        Raises:
            WatcherOverflowError: Events were lost.
        """

    def close(self) -> None: ...


class InotifyWatcher:
    """A Linux watcher. The kernel queues each event before the system call that caused it returns."""

    def __init__(self) -> None:
        self._inotify = INotify(nonblocking=True)
        event_mask = flags.CREATE | flags.CLOSE_WRITE | flags.MOVED_FROM | flags.MOVED_TO
        self._watch_mask = event_mask | flags.ONLYDIR | flags.DONT_FOLLOW
        self._directories_by_descriptor: dict[int, str] = {}
        self.is_watch_limit_reached = False

    def add_directory(self, directory: str) -> None:
        """Watch `directory`, ignoring errors. At the kernel's limit, set `is_watch_limit_reached`."""
        try:
            self._directories_by_descriptor[self._inotify.add_watch(directory, self._watch_mask)] = directory
        except OSError as error:
            self.is_watch_limit_reached |= error.errno in (errno.ENOSPC, errno.ENOMEM)

    def read_events(self) -> list[PathEvent]:
        path_events: list[PathEvent] = []
        source_paths_by_cookie: dict[int, str] = {}
        for event in self._inotify.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:
                raise WatcherOverflowError
            if event.mask & flags.IGNORED:
                self._directories_by_descriptor.pop(event.wd, None)
            elif event.name and event.wd in self._directories_by_descriptor:
                path = os.path.join(self._directories_by_descriptor[event.wd], event.name)
                if event.mask & flags.MOVED_FROM:
                    source_paths_by_cookie[event.cookie] = path
                else:
                    path_events.append((path, source_paths_by_cookie.get(event.cookie)))
        return path_events

    def close(self) -> None:
        self._inotify.close()


class PollingWatcher:
    """A portable watcher that calls `lstat` on each directory and lists only those that changed."""

    def __init__(self) -> None:
        self._directory_signatures: dict[str, FileSignature | None] = {}

    def add_directory(self, directory: str) -> None:
        self._directory_signatures[directory] = _get_directory_signature(directory)

    def read_events(self) -> list[PathEvent]:
        path_events: list[PathEvent] = []
        for directory, previous_signature in list(self._directory_signatures.items()):
            if (signature := _get_directory_signature(directory)) is None or signature != previous_signature:
                self._directory_signatures[directory] = signature
                try:
                    with os.scandir(directory) as entries:
                        path_events += [
                            (entry.path, None)
                            for entry in entries
                            if entry.path not in self._directory_signatures
                        ]
                except OSError:
                    del self._directory_signatures[directory]
        return path_events

    def close(self) -> None:
        pass


def _get_directory_signature(directory: str) -> FileSignature | None:
    """Return the signature of `directory`, or None if it is missing or changed too recently to compare."""
    try:
        directory_stat = os.lstat(directory)
    except OSError:
        return None
    is_stable = time.time_ns() - directory_stat.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS
    return get_file_signature(directory_stat) if is_stable else None
