"""The history's SQLite connection, transactions, inter-process locks and schema migration.

The database uses write-ahead logging, so readers never block the writer. Writers are serialized.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from ...errors import RecordError
from ...filesystem import get_state_directory, lock_descriptor
from ...sqlite import back_up_database, get_format_number, migrate_database, open_connection
from ._migrations import MIGRATIONS

_BUSY_TIMEOUT_SECONDS: Final = 60
_PRAGMAS: Final = ("synchronous = FULL", "secure_delete = ON")
_MAX_PARAMETERS_PER_QUERY: Final = 500
_DEFAULT_PAGE_CACHE_KIB: Final = 2_000
_LARGE_PAGE_CACHE_KIB: Final = 16_000


def get_default_history_directory() -> Path:
    """Return the absolute path in `CCXRAY_HOME`, or else the user's `ccxray` state directory."""
    if override := os.environ.get("CCXRAY_HOME"):
        return Path(os.path.abspath(os.path.expanduser(override)))
    return get_state_directory("ccxray")


class Database:
    """The SQLite file in a history directory, with one lazily opened connection that threads share."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / "history.sqlite3"
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def open_transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield the shared connection inside a transaction, which commits unless the block raises.

        With `write`, the transaction takes the database's write lock immediately. A nested call joins the
        enclosing transaction, and its `write` is ignored. Other threads wait until the transaction ends. A
        transaction that changes any row increments the history's revision.
        """
        with self._lock, self.translate_errors():
            connection = self._connection = self._connection or self.connect()
            if connection.in_transaction:
                yield connection
                return
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                # A newer release may have migrated the file since this process opened it.
                self._require_supported_format(get_format_number(connection))
                initial_change_count = connection.total_changes
                yield connection
                if connection.total_changes != initial_change_count:
                    connection.execute("UPDATE notes SET value = value + 1 WHERE name = 'revision'")
                connection.commit()
            finally:
                connection.rollback()

    def connect(self) -> sqlite3.Connection:
        """Open a new connection, creating or migrating the schema if needed. The caller closes it."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            with self.hold_lock("create"):
                # Closing any descriptor of a file releases this process's POSIX locks on it, so `touch` must
                # never run on a database that exists.
                if not self.path.exists():
                    self.path.touch(mode=0o600)
        connection = open_connection(self.path, busy_timeout_seconds=_BUSY_TIMEOUT_SECONDS, pragmas=_PRAGMAS)
        try:
            if get_format_number(connection) != len(MIGRATIONS):
                self._migrate_schema(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def use_large_page_cache(self) -> Iterator[None]:
        """Enlarge the page cache for bulk work, and restore it so that a long-lived hub stays small."""
        with self.open_transaction() as db:
            db.execute(f"PRAGMA cache_size = -{_LARGE_PAGE_CACHE_KIB}")
        try:
            yield
        finally:
            with self.open_transaction() as db:
                db.execute(f"PRAGMA cache_size = -{_DEFAULT_PAGE_CACHE_KIB}")

    def compact(self) -> None:
        """Vacuum the database and truncate its write-ahead log, so that pruned data leaves the disk."""
        with self._lock, self.translate_errors():
            connection = self._connection = self._connection or self.connect()
            connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def hold_lock(self, name: str) -> Iterator[None]:
        """Wait for the inter-process lock `name`, and hold it until exit. The lock is not reentrant."""
        with self.translate_errors():
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.directory / f"{name}.lock", os.O_CREAT | os.O_WRONLY, 0o600)
        with lock_descriptor(descriptor):
            yield

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert SQLite errors and `OSError` to a `RecordError` that states the next step."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            next_step = "Check the free disk space and the directory's permissions."
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                next_step = "Restore it from a backup, or rename it and import the transcripts again."
            raise RecordError(f"The history {self.path} cannot be used: {error}. {next_step}") from error

    def close(self) -> None:
        """Close the shared connection, if it is open. The next transaction reopens it."""
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _migrate_schema(self, connection: sqlite3.Connection) -> None:
        """Run the pending migrations, after backing up a database that has an older schema."""
        with self.hold_lock("create"):
            format_number = get_format_number(connection)
            self._require_supported_format(format_number)
            if 0 < format_number < len(MIGRATIONS):
                back_up_database(
                    connection,
                    self.directory / f"history-format-{format_number}.sqlite3",
                    format_number,
                    "backup.new",
                )
            connection.execute("PRAGMA journal_mode = WAL")
            migrate_database(connection, MIGRATIONS)

    def _require_supported_format(self, format_number: int) -> None:
        if format_number > len(MIGRATIONS):
            raise RecordError(
                f"A newer ccxray wrote {self.path} (format {format_number}). Upgrade codexbudget."
            )


def query_in_batches(db: sqlite3.Connection, query: str, values: Sequence[object]) -> Iterator[Any]:
    """Yield the rows of `query`, filling its `IN ({})` with `values` in batches that SQLite accepts."""
    for start in range(0, len(values), _MAX_PARAMETERS_PER_QUERY):
        batch = values[start : start + _MAX_PARAMETERS_PER_QUERY]
        yield from db.execute(query.format(",".join("?" * len(batch))), batch)
