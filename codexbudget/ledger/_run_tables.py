"""Access to the `runs`, `run_sessions` and `run_launches` tables within one transaction."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

from ..errors import Code
from ._store import Connection, format_placeholders
lazy from ..budget import Run, Unit

_UNITS: Final[tuple[Unit, ...]] = ("tokens", "micro_usd", "requests")
_MUTABLE_COLUMNS: Final = ("started_at", "pause_code", "pause_message", *(f"max_{unit}" for unit in _UNITS))
_UPSERT_ASSIGNMENTS: Final = ", ".join(f"{name} = excluded.{name}" for name in (*_MUTABLE_COLUMNS, "recency"))
_COLUMNS: Final = ", ".join(("id", "folder", "agent", "member", *_MUTABLE_COLUMNS))


class RunTable:
    """The runs, with the launches that resumed them and the agent sessions that they served.

    Args:
        connection: The connection on which the transaction is open.
        prefetch_ids: The ids of the runs to fetch along with the first `get`.
    """

    def __init__(self, connection: Connection, prefetch_ids: Iterable[str] = ()) -> None:
        self._execute, self._prefetch_ids = connection.execute, set(prefetch_ids)
        self._cache: dict[str, Run] = {}

    def get(self, run_id: str) -> Run | None:
        """Return the run with the id `run_id`, or None if there is none."""
        if run_id not in self._cache:
            run_ids, self._prefetch_ids = sorted({run_id, *self._prefetch_ids}), set()
            self._cache.update(
                (run.id, run)
                for run in self._select_runs(f"id IN ({format_placeholders(run_ids)})", *run_ids)
            )
        return self._cache.get(run_id)

    def find_by_launch(self, launch_id: str) -> Run | None:
        """Return the run that `launch_id` resumed, else the run that it started (same id), else None."""
        resumed = "(SELECT run_id FROM run_launches WHERE launch_id = ?)"
        return next(iter(self._select_runs(f"id = COALESCE({resumed}, ?)", launch_id, launch_id)), None)

    def add_launch(self, launch_id: str, run_id: str) -> None:
        """Record that the launch `launch_id` resumed the run `run_id`."""
        self._execute("INSERT INTO run_launches VALUES (?, ?) ON CONFLICT DO NOTHING", (launch_id, run_id))

    def list_latest(
        self, count: int, *, project_directory: str | None = None, member: str | None = None
    ) -> list[Run]:
        """Return up to `count` runs, newest first, filtered by `project_directory` and `member` if set."""
        filters = {
            name: value for name, value in (("folder", project_directory), ("member", member)) if value
        }
        condition = " AND ".join(f"{name} = ?" for name in filters) or "1 = 1"
        return self._select_runs(f"{condition} ORDER BY recency DESC LIMIT ?", *filters.values(), count)

    def find_by_session(self, session_id: str, requested_run: Run) -> Run | None:
        """Return the latest run that served `session_id` with the directory and member of `requested_run`."""
        runs = self._select_runs(
            "id IN (SELECT run_id FROM run_sessions WHERE session_id = ?) ORDER BY recency DESC", session_id
        )
        return next(
            (run for run in runs if (run.folder, run.member) == (requested_run.folder, requested_run.member)),
            None,
        )

    def list_sessions(self, run_id: str) -> list[str]:
        """Return the ids of the agent sessions that `run_id` served, oldest first."""
        query = "SELECT session_id FROM run_sessions WHERE run_id = ? ORDER BY started_at, session_id"
        return [session_id for (session_id,) in self._execute(query, (run_id,)).fetchall()]

    def save(self, run: Run) -> None:
        """Insert or update `run`, and make it the most recent run.

        An update does not change the stored `folder`, `agent` or `member`.
        """
        self._cache.pop(run.id, None)
        pause_code = run.pause_code and run.pause_code.value
        ceilings = map(run.ceilings.get, _UNITS)
        values = (
            run.id,
            run.folder,
            run.agent,
            run.member,
            run.started_at,
            pause_code,
            run.pause_message,
            *ceilings,
        )
        self._execute(
            f"INSERT INTO runs ({_COLUMNS}, recency) "
            f"VALUES ({'?, ' * len(values)}(SELECT COALESCE(MAX(recency), 0) + 1 FROM runs)) "
            f"ON CONFLICT (id) DO UPDATE SET {_UPSERT_ASSIGNMENTS}",
            values,
        )

    def add_session(self, run_id: str, session_id: str, timestamp: float) -> None:
        """Record that `run_id` serves the agent session `session_id`, unless that is already recorded."""
        self._execute(
            "INSERT INTO run_sessions VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            (run_id, session_id, timestamp),
        )

    def _select_runs(self, clause: str, *parameters: object) -> list[Run]:
        return list(
            map(
                _parse_run_row,
                self._execute(f"SELECT {_COLUMNS} FROM runs WHERE {clause}", parameters).fetchall(),
            )
        )


def _parse_run_row(row: Sequence[Any]) -> Run:
    run_id, project_directory, agent, member, started_at, pause_code, pause_message, *ceilings = row
    return Run(
        id=run_id,
        folder=project_directory,
        agent=agent,
        member=member,
        started_at=started_at,
        pause_code=pause_code and Code(pause_code),
        pause_message=pause_message,
        ceilings={
            unit: ceiling for unit, ceiling in zip(_UNITS, ceilings, strict=True) if ceiling is not None
        },
    )
