"""Connection, backup and migration of the SQLite files of the history and the ledger.

A file's format number is its `user_version`, which is the count of the migrations applied to it.
"""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Final

from .filesystem import replace_atomically

# The characters that SQLite treats specially in a URI's path. `Path.as_uri` would import an HTTP client.
_URI_ESCAPES: Final = str.maketrans({"%": "%25", "?": "%3f", "#": "%23"})


class AutoClosingConnection(sqlite3.Connection):
    """A connection that closes itself when it is garbage-collected.

    The collector may finalize a connection before its owner, and an unclosed `sqlite3.Connection` then emits
    a `ResourceWarning`.
    """

    def __del__(self) -> None:
        # `close` raises `ProgrammingError` if the connection failed to open.
        with suppress(sqlite3.ProgrammingError):
            self.close()


class _FormatChangedError(Exception):
    """Another process migrated the database while it was being backed up."""


def open_connection(path: Path, *, busy_timeout_seconds: float, pragmas: Iterable[str]) -> sqlite3.Connection:
    """Open the existing file at `path`, for explicit transactions from any thread.

    Args:
        path: The database file. It is never created, so a deleted database cannot reappear empty.
        busy_timeout_seconds: How long a statement waits for another connection's lock.
        pragmas: Settings to apply, such as `"synchronous = FULL"`.

    Raises:
        sqlite3.Error: The file is missing or is not a database.
    """
    connection = sqlite3.connect(
        f"file://{os.path.abspath(path).translate(_URI_ESCAPES)}?mode=rw",
        uri=True,
        timeout=busy_timeout_seconds,
        isolation_level=None,
        check_same_thread=False,
        factory=AutoClosingConnection,
    )
    try:
        for pragma in pragmas:
            connection.execute(f"PRAGMA {pragma}")
    except BaseException:
        connection.close()
        raise
    return connection


def get_format_number(connection: sqlite3.Connection) -> int:
    """Return the database's format number, which is 0 for an empty file."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def back_up_database(
    connection: sqlite3.Connection, destination: Path, format_number: int, temporary_name: str | None = None
) -> None:
    """Copy the database to the owner-only file `destination`, if it is still in format `format_number`.

    Otherwise another process has migrated it meanwhile, and that process's backup is kept. A caller that
    excludes other processes passes `temporary_name`, so that a copy left by a killed process is replaced.
    """
    if temporary_name:
        destination.with_name(temporary_name).unlink(missing_ok=True)
    with (
        suppress(_FormatChangedError),
        replace_atomically(destination, temporary_name=temporary_name) as (_, temporary_path),
        closing(sqlite3.connect(temporary_path)) as copy,
    ):
        connection.backup(copy)
        if get_format_number(copy) != format_number:
            raise _FormatChangedError


def migrate_database(connection: sqlite3.Connection, scripts: Sequence[str]) -> None:
    """Apply the pending migrations in one transaction, so that a failure leaves the database unchanged.

    Args:
        connection: A connection with no open transaction.
        scripts: The SQL of every migration, in order, including those already applied.
    """
    # In the default mode `executescript` would commit the transaction first.
    previous_mode, connection.autocommit = connection.autocommit, True
    try:
        connection.execute("BEGIN IMMEDIATE")
        for number, script in enumerate(scripts, 1):
            if get_format_number(connection) < number:
                connection.executescript(f"{script}; PRAGMA user_version = {number}")
        connection.execute("COMMIT")
    finally:
        connection.autocommit = previous_mode
        connection.rollback()
