"""Assignment of a launch's requests to a run.

A launch continues an earlier run if its first request belongs to a session of that run. Resuming therefore
keeps the run's limits, whichever resume syntax the agent has. Only the first request selects the run, because
commands that the agent executes can forge the session id of later requests.
"""

from typing import Final

import attrs

from ..budget import Run
from ..errors import Code, Refused
from ..ledger import LedgerTransaction

_MAX_SESSIONS: Final = 1000


class RunTracker:
    """Binds one launch to a new or resumed run.

    Attributes:
        requested_run: The run as requested at launch. Its id is the launch id.
        run_id: The id of the run in the ledger, which differs from the launch id if a run was resumed.
    """

    def __init__(self, run: Run) -> None:
        self.requested_run = run
        self.run_id = run.id
        self._is_bound = False
        self._recorded_session_ids: set[str] = set()

    def resolve_run(self, transaction: LedgerTransaction, session_id: str | None, now: float) -> Run:
        """Return the run that a request belongs to, creating or resuming it on the first request.

        `session_id` is recorded for the run. `transaction` may still be rolled back, so this object changes
        only in `confirm_run`.

        Raises:
            Refused: The run is paused, or the launch id belongs to another member.
        """
        run = self._get_current_run(transaction)
        if not self._is_bound:
            resumed_run = (
                transaction.runs.find_by_session(session_id, self.requested_run)
                if session_id and not run
                else None
            )
            run = resumed_run or run or self.requested_run
            run = attrs.evolve(run, started_at=now, ceilings=run.ceilings | self.requested_run.ceilings)
            transaction.runs.save(run)
            if resumed_run:
                transaction.runs.add_launch(self.requested_run.id, run.id)
        elif run is None:
            # The ledger was recreated after the run was bound.
            transaction.runs.save(run := attrs.evolve(self.requested_run, id=self.run_id, started_at=now))
        _check_run_not_paused(run)
        if (
            session_id
            and session_id not in self._recorded_session_ids
            and len(self._recorded_session_ids) < _MAX_SESSIONS
        ):
            transaction.runs.add_session(run.id, session_id, now)
        return run

    def check_not_paused(self, transaction: LedgerTransaction) -> None:
        """Raise `Refused` if the launch's run is paused."""
        _check_run_not_paused(self._get_current_run(transaction))

    def confirm_run(self, run_id: str | None, session_id: str | None) -> None:
        """Store `run_id` and `session_id` once the transaction of `resolve_run` has been committed.

        Only the first call sets `run_id`.
        """
        if not self._is_bound:
            self.run_id, self._is_bound = run_id or self.run_id, True
        if session_id and len(self._recorded_session_ids) < _MAX_SESSIONS:
            self._recorded_session_ids.add(session_id)

    def pause_run(self, transaction: LedgerTransaction, code: Code, message: str, now: float) -> None:
        """Mark the run as paused with `code` and `message`, creating the run if necessary."""
        run = self._get_current_run(transaction) or attrs.evolve(
            self.requested_run, id=self.run_id, started_at=now
        )
        transaction.runs.save(attrs.evolve(run, pause_code=code, pause_message=message))
        transaction.append_event("paused", now, run.id, 0, reason=code.value)

    def _get_current_run(self, transaction: LedgerTransaction) -> Run | None:
        """Return the launch's run from the ledger, or None. Raise `Refused` if it is another member's."""
        # Look up by launch id until bound: another coordinator may have handled the first request.
        run = (
            transaction.runs.get(self.run_id)
            if self._is_bound
            else transaction.runs.find_by_launch(self.requested_run.id)
        )
        if run is not None and run.member != self.requested_run.member:
            raise Refused(Code.BAD_REQUEST, "The launch id is already in use.", "Start a new session.")
        return run


def _check_run_not_paused(run: Run | None) -> None:
    if run is not None and run.pause_code is not None:
        raise Refused(run.pause_code, run.pause_message or "")
