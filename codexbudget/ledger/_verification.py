"""The checks that every store applies before a transaction: the ledger's format, id and revision.

A separate file, the rollback guard, records the ledger's id and revision. It is written after each commit, so
its revision never exceeds that of an intact ledger. A ledger with a lower revision was rolled back, and a
ledger with another id was replaced.
"""

import os
from pathlib import Path

from ..errors import Code, Refused


def build_lost_error(location: str | Path, description: str) -> Refused:
    """Build the error for the unusable ledger at `location`. `description` is a predicate: `is missing`."""
    return Refused(Code.LEDGER_LOST, f"The ledger {location} {description}, so today's usage is unknown.")


def check_format_supported(location: str | Path, format_number: int, latest_format_number: int) -> None:
    """Raise `Refused` if `format_number`, that of the ledger at `location`, is above the latest known one."""
    if format_number > latest_format_number:
        message = (
            f"The ledger {location} is in format {format_number}, "
            f"and this version supports formats up to {latest_format_number}."
        )
        raise Refused(Code.LEDGER_TOO_NEW, message)


class RollbackGuard:
    """The file that records the last known id and revision of a ledger.

    Args:
        path: The path of the file.
        ledger_location: The path or URL of the ledger, for error messages.
    """

    def __init__(self, path: Path, ledger_location: str | Path) -> None:
        self.path, self._ledger_location = path, ledger_location

    def read_revision(self) -> tuple[str | None, int]:
        """Return the recorded ledger id and revision, or `(None, 0)` if the file is missing or malformed."""
        try:
            ledger_id, revision = self.path.read_bytes().split()
            return ledger_id.decode(), int(revision)
        except FileNotFoundError, ValueError:
            return None, 0

    def verify_revision(self, ledger_id: str, revision: int) -> None:
        """Raise `Refused` unless `ledger_id` is the recorded id and `revision` has not decreased."""
        recorded_id, recorded_revision = self.read_revision()
        if recorded_id is None:
            description = f"cannot be verified, as {self.path.name} is missing or corrupt"
        elif ledger_id != recorded_id:
            description = "has been replaced by another ledger"
        elif revision < recorded_revision:
            description = "has been replaced by an older copy"
        else:
            return
        raise build_lost_error(self._ledger_location, description)

    def record_commit(self, ledger_id: str, revision: int) -> bool:
        """Record the `ledger_id` and `revision` of a committed transaction. Return False on an `OSError`.

        A failed write is harmless, because a ledger is rejected only if the recorded revision is the greater.
        """
        try:
            self.write_revision(ledger_id, revision)
        except OSError:
            return False
        return True

    def write_revision(self, ledger_id: str, revision: int, *, durable: bool = False) -> None:
        """Record `ledger_id` and `revision`. If `durable`, truncate the file first and fsync it."""
        # Use a single fixed-length write, so that a reader never sees a partial value.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if durable else 0), 0o600)
        try:
            os.write(descriptor, f"{ledger_id} {revision:020d}\n".encode())
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
