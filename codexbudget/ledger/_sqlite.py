"""A ledger store in a SQLite file.

It uses a rollback journal. A write-ahead log commits faster, but its newest pages would mask a replaced or
truncated database file, and a copy of the database file alone would be incomplete.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Final

from ccxray_core.sqlite import back_up_database, get_format_number, migrate_database, open_connection

from ..errors import Code, Refused
from ._migrations import MIGRATIONS
from ._process_locks import ProcessLocks
from ._store import Connection
from ._verification import RollbackGuard, build_lost_error, check_format_supported

_BUSY_TIMEOUT_SECONDS: Final = 20
# On macOS, only `fullfsync` flushes the drive's cache.
_PRAGMAS: Final = ("journal_mode = PERSIST", "synchronous = FULL", "fullfsync = ON")
_NON_CORRUPTION_ERROR_PREFIXES: Final = (
    "BUSY",
    "LOCKED",
    "FULL",
    "READONLY",
    "CANTOPEN",
    "PERM",
    "IOERR",
    "NOMEM",
    "PROTOCOL",
)


class SQLiteStore:
    """A `Store` in a SQLite file, which the processes of one machine can share.

    Args:
        path: The database file. The rollback guard and the process locks are stored beside it.

    Attributes:
        path: The database file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rollback_guard = RollbackGuard(path.with_suffix(".witness"), path)
        self._process_locks = ProcessLocks(path.with_suffix(".owners"))
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._file_signature: tuple[int, int, int] | None = None
        _STORES.add(self)

    def has_ledger(self) -> bool:
        """Return whether the database file or its rollback guard exists."""
        return self.path.exists() or self._rollback_guard.path.exists()

    def create(self, populate: Callable[[Connection], None] | None = None) -> None:
        """Create a ledger in a temporary file, run `populate`, and rename the file to `path`.

        An existing ledger is kept, with the suffix `.before-ID`.
        """
        with self._lock, self._translate_errors():
            self._disconnect()
            ledger_id = os.urandom(16).hex()
            temporary_path = self.path.with_suffix(".new")
            temporary_path.unlink(missing_ok=True)
            temporary_path.touch(mode=0o600)
            with closing(_open_connection(temporary_path)) as connection:
                _apply_migrations(connection)
                connection.execute("INSERT INTO identity (id, revision) VALUES (?, 0)", (ledger_id,))
                if populate is not None:
                    populate(connection)
            Path(f"{temporary_path}-journal").unlink(missing_ok=True)
            for suffix in ("", "-journal"):
                with suppress(FileNotFoundError):
                    os.rename(f"{self.path}{suffix}", f"{self.path}.before-{ledger_id[:8]}{suffix}")
            self._rollback_guard.write_revision(ledger_id, 0, durable=True)
            temporary_path.rename(self.path)

    @contextmanager
    def open_transaction(self) -> Iterator[Connection]:
        """Open an exclusive transaction on the verified ledger. A write increments the revision."""
        with self._lock, self._translate_errors():
            connection = self._get_connection()
            connection.execute("BEGIN IMMEDIATE")
            try:
                ledger_id, revision = self._verify_identity(connection)
                initial_change_count = connection.total_changes
                yield connection
                if has_changes := connection.total_changes != initial_change_count:
                    connection.execute("UPDATE identity SET revision = revision + 1")
                connection.execute("COMMIT")
            finally:
                connection.rollback()
            if has_changes and self._rollback_guard.record_commit(ledger_id, revision + 1):
                self._refresh_file_signature()

    @contextmanager
    def open_final_transaction(self) -> Iterator[Connection]:
        """Open a last transaction, in which the ledger is copied to PostgreSQL, and then archive the file.

        The rollback guard is advanced past the ledger's revision, so a process that still has the file open
        refuses requests.
        """
        with self._lock, self._translate_errors():
            with self.open_transaction() as connection:
                yield connection
                ledger_id, revision = self._verify_identity(connection)
                self._rollback_guard.write_revision(ledger_id, revision + 1)
            self._disconnect()
            self.path.rename(f"{self.path}.before-postgresql-{ledger_id[:8]}")
            Path(f"{self.path}-journal").unlink(missing_ok=True)

    def check_integrity(self) -> None:
        """Read every page, which the per-transaction checks do not, and raise `Refused` on corruption."""
        with self.open_transaction() as connection:
            if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise build_lost_error(self.path, "is corrupt")

    def acquire_owner_id(self) -> str:
        """Return this process's owner id, locking its file on the first call."""
        return self._process_locks.acquire_owner_id()

    def is_alive(self, owner_id: str) -> bool:
        """Return whether a process still holds the lock file of `owner_id`."""
        return self._process_locks.is_alive(owner_id)

    def close(self) -> None:
        """Close the connection and release this process's lock file."""
        with self._lock:
            self._disconnect()
            self._process_locks.release()

    __del__ = close

    def _get_connection(self) -> sqlite3.Connection:
        """Return the connection. If the file has changed, reopen it, and migrate an older format."""
        # An open connection would keep serving a deleted or overwritten file from its page cache.
        try:
            signature = _read_file_signature(self.path)
        except FileNotFoundError:
            raise build_lost_error(self.path, "is missing") from None
        if self._connection is None or signature != self._file_signature:
            self._disconnect()
            self._connection = _open_connection(self.path)
            format_number = get_format_number(self._connection)
            check_format_supported(self.path, format_number, len(MIGRATIONS))
            if format_number == 0:
                raise build_lost_error(self.path, "is empty, or is not a ledger")
            if format_number < len(MIGRATIONS):
                back_up_database(self._connection, Path(f"{self.path}.format-{format_number}"), format_number)
                _apply_migrations(self._connection)
            self._file_signature = signature
        return self._connection

    def _refresh_file_signature(self) -> None:
        """Accept the change that this connection's commit made to the file, but not a replaced file."""
        previous_inode, *_ = self._file_signature or (None,)
        with suppress(OSError):
            inode, *_ = signature = _read_file_signature(self.path)
            if inode == previous_inode:
                self._file_signature = signature

    def _verify_identity(self, connection: Connection) -> tuple[str, int]:
        """Return the ledger's id and revision, or raise `Refused` if the rollback guard rejects them."""
        ledger_id, revision = connection.execute("SELECT id, revision FROM identity").fetchone() or ("", 0)
        self._rollback_guard.verify_revision(ledger_id, revision)
        return ledger_id, revision

    def _disconnect(self) -> None:
        connection, self._connection, self._file_signature = self._connection, None, None
        if connection is not None:
            connection.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Disconnect on a SQLite error or an `OSError` in the block, and raise it as `Refused`."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            self._disconnect()
            error_name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
            if isinstance(error, OSError) or error_name.startswith(_NON_CORRUPTION_ERROR_PREFIXES):
                raise Refused(
                    Code.STATE_UNAVAILABLE, f"The ledger {self.path} cannot be used: {error}."
                ) from error
            raise build_lost_error(self.path, f"is corrupt ({error})") from error


def _read_file_signature(path: Path) -> tuple[int, int, int]:
    """Return the inode, size and modification time of `path`."""
    stat_result = path.stat()
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns


def _open_connection(path: Path) -> sqlite3.Connection:
    """Open the existing database at `path`, with fully synced commits."""
    return open_connection(path, busy_timeout_seconds=_BUSY_TIMEOUT_SECONDS, pragmas=_PRAGMAS)


def _apply_migrations(connection: sqlite3.Connection) -> None:
    migrate_database(connection, [";\n".join(statements) for statements in MIGRATIONS])


# SQLite's locks do not survive a fork, so every connection is closed before one, and the child acquires its
# own owner id.
_STORES: Final[weakref.WeakSet[SQLiteStore]] = weakref.WeakSet()
_stores_locked_for_fork: Final[list[SQLiteStore]] = []


def _lock_stores_before_fork() -> None:
    for store in list(_STORES):
        store._lock.acquire()
        _stores_locked_for_fork.append(store)
        store._disconnect()


def _unlock_stores_after_fork(*, in_child: bool) -> None:
    while _stores_locked_for_fork:
        store = _stores_locked_for_fork.pop()
        if in_child:
            store._process_locks.release()
        store._lock.release()


os.register_at_fork(
    before=_lock_stores_before_fork,
    after_in_parent=lambda: _unlock_stores_after_fork(in_child=False),
    after_in_child=lambda: _unlock_stores_after_fork(in_child=True),
)
