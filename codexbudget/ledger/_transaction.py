"""Typed access to the ledger's tables within one transaction.

`entries` and `events` are append-only. `totals` and `open_requests` are derived from them in the same
transaction, so the cost of admitting a request does not grow with the ledger.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import date
from functools import cached_property
from typing import Any

import attrs

from ..budget import GLOBAL_HOLDER, Charge, ExternalUsage, Period, Unit, get_period_start, get_utc_day
from ._entries import EntryTable, OpenState
from ._run_tables import RunTable
from ._store import Connection, Store, format_placeholders
from ._totals import TotalsTable
lazy from ..budget import Record, RequestState, advance, charges
lazy from ._team_tables import TeamTables


class LedgerTransaction:
    """One transaction on the ledger. The rows that every admission needs are read only once.

    Writes are buffered, so `flush` must be called before the commit.

    Args:
        connection: The connection on which the transaction is open.
        store: The store, which identifies this process and reports which processes are alive.
        prefetch_holders: The accounts (`Limit.holder`) whose totals and runs the first query also fetches.

    Attributes:
        execute: Executes an SQL statement in the transaction.
        runs: The run tables.
    """

    def __init__(self, connection: Connection, store: Store, prefetch_holders: Collection[str] = ()) -> None:
        self.execute, self._connection = connection.execute, connection
        self.runs = RunTable(
            connection,
            (holder.removeprefix("run:") for holder in prefetch_holders if holder.startswith("run:")),
        )
        self._entries, self._totals = EntryTable(connection, store), TotalsTable(connection, prefetch_holders)
        self._baseline_cache: dict[tuple[date, ...], list[ExternalUsage]] = {}
        self._clock_correction: tuple[float, float] | None = None

    @cached_property
    def team(self) -> TeamTables:
        """The team tables."""
        return TeamTables(self._connection)

    def flush(self) -> None:
        """Write the buffered changes to `entries`, `open_requests` and `totals`."""
        self._entries.flush()
        self._totals.flush()

    def read_charges(
        self, days: Sequence[date], holders: Sequence[str] = (GLOBAL_HOLDER,)
    ) -> list[Charge | ExternalUsage]:
        """Return the charges of `holders` and the baselines on `days`, which must be in ascending order."""
        if (baselines := self._baseline_cache.get(tuple(days))) is None:
            rows = self.execute(
                "SELECT day, subject, models, amount FROM events "
                f"WHERE day IN ({format_placeholders(days)}) "
                "AND kind = 'baseline' AND unit = 'tokens' ORDER BY seq",
                [day.isoformat() for day in days],
            ).fetchall()
            baselines = self._baseline_cache[tuple(days)] = [
                ExternalUsage(date.fromisoformat(day), scope, frozenset(models.split()), amount)
                for day, scope, models, amount in rows
            ]
        return [*self._totals.read_charges(days, holders), *baselines]

    def read_charges_by_holder_kind(self, kind: str, day: date, period: Period = "day") -> list[Charge]:
        """Return the charges of every holder of one kind, excluding holds in flight.

        Args:
            kind: `run`, `project` or `member`.
            day: A UTC day in the period.
            period: Whether to read the totals of that day or of its month.
        """
        return self._totals.read_charges_by_holder_kind(kind, day, period)

    def get_record(self, request_id: str) -> Record | None:
        """Return the current record of `request_id`, or None if the ledger has no such request."""
        return self._entries.get_latest_record(request_id)

    def list_recent_records(
        self, count: int, *, member: str | None = None, run_id: str | None = None
    ) -> list[Record]:
        """Return the current records of the `count` most recently changed requests, newest first.

        Args:
            count: The maximum number of records.
            member: If set, only this member's requests are returned.
            run_id: If set, only this run's requests are returned.
        """
        filters = {name: value for name, value in (("member", member), ("run_id", run_id)) if value}
        return self._entries.select_records(
            f"AS e WHERE {''.join(f'{name} = ? AND ' for name in filters)}"
            "seq = (SELECT MAX(seq) FROM entries WHERE request_id = e.request_id) ORDER BY seq DESC LIMIT ?",
            *filters.values(),
            count,
        )

    def list_open_records(self, state: OpenState) -> list[Record]:
        """Return the requests in `state`, oldest first. `overrun` excludes acknowledged overruns."""
        return self._entries.list_open_records(state)

    def append_record(self, record: Record, previous: Record | None = None) -> None:
        """Append `record`, and replace the charges of its `previous` record with its own in the totals."""
        self._entries.append_record(record, previous)
        self.update_totals(charges(record), removed=charges(previous) if previous else ())

    def advance_request(
        self, request_id: str, phase: RequestState, reserved_record: Record | None = None, /, **changes: Any
    ) -> Record | None:
        """Apply a state transition to a request, as `budget.advance` allows.

        Args:
            request_id: The id of the request.
            phase: The state to enter.
            reserved_record: The record with which the request was reserved, which saves a query.
            **changes: The keyword arguments of `budget.advance`.

        Returns:
            The updated record, or None if the request is unknown or nothing changed.
        """
        previous = self._entries.get_latest_record(request_id, reserved_record)
        updated = advance(previous, phase, **changes) if previous else None
        if updated is not None:
            self.append_record(updated, previous=previous)
        return updated

    def update_totals(self, added: Iterable[Charge], removed: Iterable[Charge] = ()) -> None:
        """Add the charges `added` to the totals, and subtract the charges `removed`.

        The caller must append the entry or event that accounts for the change.
        """
        self._totals.add_charges(added, 1)
        self._totals.add_charges(removed, -1)

    def add_grant(
        self, timestamp: float, holder: str, pool: str | None, unit: Unit, amount: int, reason: str
    ) -> None:
        """Record a grant to a run, or to another holder for one day.

        A daily dollar grant is also added to the month's totals, where its spent part keeps counting.

        Args:
            timestamp: The Unix time of the grant, which determines its day.
            holder: The account whose limit is raised.
            pool: The pool whose limit is raised, or None if the limit covers all pools.
            unit: The unit of `amount`.
            amount: The amount to add. A negative amount lowers the limit.
            reason: The reason to store in the event.
        """
        self.append_event("granted", timestamp, pool or "", amount, holder=holder, unit=unit, reason=reason)
        periods: list[Period] = ["run"] if holder.startswith("run:") else ["day"]
        if unit == "micro_usd" and periods == ["day"]:
            periods.append("month")
        amounts: dict[str, Any] = {unit: amount}
        for period in periods:
            period_start = get_period_start(period, get_utc_day(timestamp))
            zero_charge = Charge(period_start, pool or "", "", "granted", 0, period=period, holder=holder)
            self.update_totals([attrs.evolve(zero_charge, **amounts)])

    def append_event(
        self,
        kind: str,
        timestamp: float,
        subject: str,
        amount: int,
        models: Iterable[str] = (),
        *,
        holder: str = GLOBAL_HOLDER,
        unit: Unit = "tokens",
        reason: str | None = None,
    ) -> None:
        """Append a row to `events`.

        Args:
            kind: The event type, such as `granted` or `paused`.
            timestamp: The Unix time of the event, which determines its day.
            subject: What the event is about, such as a pool name or a run id.
            amount: The amount, in `unit`.
            models: The models that a baseline covers.
            holder: The account that the event belongs to.
            unit: The unit of `amount`.
            reason: Free text that explains the event.
        """
        self._baseline_cache.clear()
        self.execute(
            "INSERT INTO events (at, kind, day, subject, amount, models, holder, unit, reason) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                timestamp,
                kind,
                get_utc_day(timestamp).isoformat(),
                subject,
                amount,
                " ".join(sorted(models)),
                holder,
                unit,
                reason,
            ),
        )

    def has_event(self, kind: str, day: date, subject: str) -> bool:
        """Return whether an event with this `kind` and `subject` was recorded on `day`."""
        query = "SELECT 1 FROM events WHERE day = ? AND kind = ? AND subject = ?"
        return self.execute(query, (day.isoformat(), kind, subject)).fetchone() is not None

    def sum_month_events(self, kind: str, day: date, subject: str) -> int:
        """Sum the amounts of the events with this `kind` and `subject` in the month of `day`."""
        query = "SELECT SUM(amount) FROM events WHERE day BETWEEN ? AND ? AND kind = ? AND subject = ?"
        return int(
            self.execute(query, (f"{day:%Y-%m}-01", f"{day:%Y-%m}-31", kind, subject)).fetchone()[0] or 0
        )

    def acknowledge_overrun(self, record: Record, timestamp: float) -> None:
        """Record that the owner accepted the overrun of `record`, so that it no longer pauses requests."""
        self.append_event("acknowledged", timestamp, record.id, record.charged_tokens)
        self._entries.remove_open_request("overrun", record.id)

    def get_clock_correction(self) -> tuple[float, float]:
        """Return the last stored measurement of the provider's clock.

        Returns:
            `(skew, origin)` in seconds. `skew` is the provider's time minus the local time, and `origin` is
                the local time minus the uptime when `skew` was measured.
        """
        if self._clock_correction is None:
            self._clock_correction = self.execute("SELECT clock_skew, clock_origin FROM identity").fetchone()
        return self._clock_correction

    def set_clock_correction(self, skew: float, origin: float) -> None:
        """Store `skew` and `origin`, as defined in `get_clock_correction`."""
        self._clock_correction = skew, origin
        self.execute("UPDATE identity SET clock_skew = ?, clock_origin = ?", (skew, origin))

    def mark_orphans_uncertain(self) -> None:
        """Mark as uncertain every reserved request whose process has exited."""
        for request_id in self._entries.find_orphaned_requests():
            self.advance_request(
                request_id, RequestState.UNCERTAIN, note="its process exited before it was settled"
            )
