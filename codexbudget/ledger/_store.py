"""The protocols that a ledger database implements, and SQL placeholder formatting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, Protocol

_MAX_ROWS_PER_STATEMENT: Final = 32


class Cursor(Protocol):
    """The subset of a DB-API cursor that the ledger uses."""

    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """A database connection that accepts `?` placeholders."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Cursor:
        """Execute the statement `sql` with `parameters`, and return a cursor over its result."""


class Store(Protocol):
    """A database that provides exclusive, durable transactions and tracks which processes are alive."""

    def open_transaction(self) -> AbstractContextManager[Connection]:
        """Open a transaction that excludes all others and is durable when the block exits.

        Raises:
            Refused: The ledger is unavailable, lost or in a newer format.
        """

    def acquire_owner_id(self) -> str:
        """Return the id under which this process owns holds. It is alive until `close` or process exit."""

    def is_alive(self, owner_id: str) -> bool:
        """Return whether the process that acquired `owner_id` is still alive."""

    def has_ledger(self) -> bool:
        """Return whether a ledger was ever created at this location, even if it is now missing."""

    def create(self, populate: Callable[[Connection], None] | None = None) -> None:
        """Create a new ledger. An existing ledger is kept as a backup.

        Args:
            populate: A callback that writes the initial rows before the ledger becomes visible.
        """

    def check_integrity(self) -> None:
        """Run the checks that are too slow for every transaction, and raise `Refused` if one fails."""

    def close(self) -> None:
        """Disconnect and release this process's owner id. A later transaction reconnects."""


def format_placeholders(values: Sequence[object]) -> str:
    """Return one `?` for each of `values`, separated by commas."""
    return ", ".join("?" * len(values))


def iter_row_batches(rows: Sequence[Sequence[object]]) -> Iterator[tuple[str, list[object]]]:
    """Yield the placeholders, such as `(?, ?), (?, ?)`, and the flat values of each batch of `rows`."""
    for start in range(0, len(rows), _MAX_ROWS_PER_STATEMENT):
        batch = rows[start : start + _MAX_ROWS_PER_STATEMENT]
        yield (
            ", ".join([f"({format_placeholders(batch[0])})"] * len(batch)),
            [value for row in batch for value in row],
        )
