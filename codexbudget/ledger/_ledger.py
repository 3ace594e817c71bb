"""Ledger transactions, with group commit for operations that are submitted concurrently."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final

from ..errors import Refused
from ._store import Store
from ._transaction import LedgerTransaction

_MAX_OPERATIONS_PER_COMMIT: Final = 64


class _PendingOperation[Result]:
    """A callback that is queued for a group commit, and its result or error once `is_done` is set."""

    result: Result
    error: BaseException | None = None
    is_done = False

    def __init__(
        self, callback: Callable[[LedgerTransaction], Result], prefetch_holders: Collection[str]
    ) -> None:
        self.callback, self.prefetch_holders = callback, prefetch_holders


class Ledger:
    """Runs transactions on a ledger store. It is thread-safe.

    Args:
        store: The database that contains the ledger.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._deferred_writes: list[Callable[[LedgerTransaction], object]] = []
        self._pending_operations: deque[_PendingOperation[Any]] = deque()
        self._is_committing = False
        self._commit_finished = threading.Condition()

    @contextmanager
    def open_transaction(self, prefetch_holders: Collection[str] = ()) -> Iterator[LedgerTransaction]:
        """Open an exclusive transaction, which commits when the block exits without an exception.

        Deferred writes are applied first, and then the holds of exited processes are marked uncertain.
        Transactions must not be nested.

        Args:
            prefetch_holders: The accounts (`Limit.holder`) that the caller is likely to query.

        Yields:
            The transaction.

        Raises:
            Refused: The ledger is unavailable, lost or in a newer format.
        """
        with self._store.open_transaction() as connection:
            transaction = LedgerTransaction(connection, self._store, prefetch_holders)
            deferred_writes = list(self._deferred_writes)
            for write in deferred_writes:
                write(transaction)
            transaction.mark_orphans_uncertain()
            yield transaction
            transaction.flush()
        for write in deferred_writes:
            with suppress(ValueError):
                self._deferred_writes.remove(write)

    def run_in_group_commit[Result](
        self, callback: Callable[[LedgerTransaction], Result], prefetch_holders: Collection[str] = ()
    ) -> Result:
        """Run `callback` in a transaction that is shared with other threads' operations.

        Args:
            callback: The operation. It runs again if another operation in its batch fails, so it must be safe
                to repeat. An exception that it raises propagates to the caller.
            prefetch_holders: The accounts (`Limit.holder`) that `callback` is likely to query.

        Returns:
            The result of `callback`, once the transaction is committed.

        Raises:
            Refused: The ledger is unavailable, lost or in a newer format.
        """
        operation = _PendingOperation(callback, prefetch_holders)
        self._pending_operations.append(operation)
        try:
            while not operation.is_done:
                self._commit_or_wait(operation)
        finally:
            if not operation.is_done:
                with suppress(ValueError):
                    self._pending_operations.remove(operation)
        if operation.error is not None:
            raise operation.error
        return operation.result

    def defer_write(self, write: Callable[[LedgerTransaction], object]) -> None:
        """Retry the failed `write` at the start of every transaction, until one of them commits."""
        self._deferred_writes.append(write)

    def close(self) -> None:
        """Try the deferred writes once more, and close the store. A later transaction reopens it.

        The next transaction of any process marks the holds that this ledger left in flight as uncertain.
        """
        if self._deferred_writes:
            # If the deferred writes fail again, their holds become uncertain.
            with suppress(Refused), self.open_transaction():
                pass
        self._store.close()

    def _commit_or_wait(self, operation: _PendingOperation[Any]) -> None:
        """Commit the next batch of pending operations, or wait for the commit in progress to finish."""
        # A thread whose operation another thread committed returns at once. If it queued for a commit lock
        # instead, its next operation would miss the next batch, and batches would shrink to one operation.
        with self._commit_finished:
            if operation.is_done:
                return
            if self._is_committing:
                self._commit_finished.wait()
                return
            self._is_committing = True
        try:
            batch_size = min(len(self._pending_operations), _MAX_OPERATIONS_PER_COMMIT)
            self._commit_operations([self._pending_operations.popleft() for _ in range(batch_size)])
        finally:
            with self._commit_finished:
                self._is_committing = False
                self._commit_finished.notify_all()

    def _commit_operations(self, operations: list[_PendingOperation[Any]]) -> None:
        """Run `operations` in one transaction, and store the result or error of each."""
        current_operation = None
        try:
            with self.open_transaction(
                {holder for operation in operations for holder in operation.prefetch_holders}
            ) as transaction:
                for current_operation in operations:
                    current_operation.result = current_operation.callback(transaction)
                current_operation = None
        except Exception as error:
            # A failed operation rolls back the whole batch, so the others are requeued. An error outside any
            # operation comes from the store and fails them all.
            self._pending_operations.extendleft(
                operation for operation in reversed(operations) if current_operation not in (None, operation)
            )
            operations = operations if current_operation is None else [current_operation]
            for operation in operations:
                operation.error = error
        except BaseException:
            self._pending_operations.extendleft(reversed(operations))
            raise
        for operation in operations:
            operation.is_done = True
