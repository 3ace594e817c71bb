"""Access to the `entries` and `open_requests` tables within one transaction.

Writes are buffered and batched across a group commit, because each statement can be a round trip to a
database server.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Final, Literal

lazy from ccxray_core.turn import Usage

from ._store import Connection, Store, iter_row_batches
lazy from ..budget import MaxRates, Record, RequestState

_DIRECT_COLUMNS: Final = (
    *("pool", "model", "started_at", "deadline_at", "max_output_tokens", "ended_at", "reconciled_tokens"),
    *("response_id", "note", "run_id", "project", "member", "micro_usd"),
)
_CONVERTED_COLUMNS: Final = (
    "request_id",
    "phase",
    "counted_input_tokens",
    "holds_usd",
    "input_rate",
    "output_rate",
)
_USAGE_COLUMNS: Final = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("cache_write_1h_tokens", "cache_write_12h_tokens"),
)
_COLUMNS: Final = (*_CONVERTED_COLUMNS, *_DIRECT_COLUMNS, *_USAGE_COLUMNS)

_get_direct_values, _get_usage_values = attrgetter(*_DIRECT_COLUMNS), attrgetter(*_USAGE_COLUMNS)


def _build_row(record: Record) -> tuple[object, ...]:
    """Return the values of `record` in the order of `_COLUMNS`."""
    return (
        record.id,
        record.phase.value,
        record.input_tokens,
        int(record.holds_usd),
        record.rates and record.rates.input,
        record.rates and record.rates.output,
        *_get_direct_values(record),
        *(_get_usage_values(record.usage) if record.usage else (None,) * len(_USAGE_COLUMNS)),
    )


def _parse_row(row: Sequence[Any]) -> Record:
    """Build a record from `row`, whose values are in the order of `_COLUMNS`."""
    request_id, phase, counted_input_tokens, holds_usd, input_rate, output_rate, *remaining_values = row
    usage_values = remaining_values[len(_DIRECT_COLUMNS) :]
    return Record(
        id=request_id,
        phase=RequestState(phase),
        input_tokens=counted_input_tokens,
        holds_usd=bool(holds_usd),
        rates=None if input_rate is None else MaxRates(input_rate, output_rate),
        usage=None
        if usage_values[0] is None
        else Usage(**dict(zip(_USAGE_COLUMNS, usage_values, strict=True))),
        **dict(zip(_DIRECT_COLUMNS, remaining_values, strict=False)),
    )


OpenState = Literal["reserved", "uncertain", "overrun"]


class EntryTable:
    """The `entries` table and its index of unresolved requests, `open_requests`."""

    def __init__(self, connection: Connection, store: Store) -> None:
        self._execute, self._store = connection.execute, store
        self._pending_records: list[Record] = []
        self._pending_open_inserts: dict[tuple[OpenState, str], str] = {}
        self._pending_open_deletes: list[tuple[OpenState, str]] = []
        self._open_record_cache: dict[OpenState, list[Record]] = {}
        self._reserved_owners: dict[str, str] = {}

    def select_records(self, clause: str, *parameters: object) -> list[Record]:
        """Flush, then return the records that the SQL `clause` after `FROM entries` selects."""
        self.flush()
        query = f"SELECT {', '.join(_COLUMNS)} FROM entries {clause}"
        return [_parse_row(row) for row in self._execute(query, parameters).fetchall()]

    def get_latest_record(self, request_id: str, reserved_record: Record | None = None) -> Record | None:
        """Return the current record of `request_id` or None, using `reserved_record` if still reserved."""
        # A record does not change while it is reserved, so `reserved_record` is still current.
        if reserved_record is not None and request_id in self._reserved_owners:
            return reserved_record
        return next(
            iter(self.select_records("WHERE request_id = ? ORDER BY seq DESC LIMIT 1", request_id)), None
        )

    def list_open_records(self, state: OpenState) -> list[Record]:
        """Return the records that `open_requests` lists under `state`, oldest first."""
        if state not in self._open_record_cache:
            self._open_record_cache[state] = self.select_records(
                "WHERE seq IN (SELECT seq FROM open_requests WHERE state = ?) ORDER BY seq", state
            )
        return list(self._open_record_cache[state])

    def find_orphaned_requests(self) -> list[str]:
        """Return the ids of the reserved requests whose process has exited.

        It also caches the ids of all reserved requests for `get_latest_record`.
        """
        self.flush()
        query = "SELECT request_id, owner FROM open_requests WHERE state = 'reserved' ORDER BY seq"
        self._reserved_owners = dict(self._execute(query).fetchall())
        dead_owners = {
            owner for owner in set(self._reserved_owners.values()) if not self._store.is_alive(owner)
        }
        return [request_id for request_id, owner in self._reserved_owners.items() if owner in dead_owners]

    def append_record(self, record: Record, previous: Record | None) -> None:
        """Buffer `record`, and the changes to `open_requests` for its transition from `previous`."""
        self._pending_records.append(record)
        self._reserved_owners.pop(record.id, None)
        if previous is not None and (state := _get_open_state(previous)):
            self.remove_open_request(state, record.id)
        if state := _get_open_state(record):
            self._open_record_cache.pop(state, None)
            self._pending_open_inserts[state, record.id] = (
                self._store.acquire_owner_id() if state == "reserved" else ""
            )

    def remove_open_request(self, state: OpenState, request_id: str) -> None:
        """Buffer the removal of the `open_requests` row for `state` and `request_id`."""
        self._open_record_cache.pop(state, None)
        if self._pending_open_inserts.pop((state, request_id), None) is None:
            self._pending_open_deletes.append((state, request_id))

    def flush(self) -> None:
        """Write the buffered records and `open_requests` changes in batched statements."""
        if not (self._pending_records or self._pending_open_deletes):
            return
        inserted_rows: list[tuple[str, int]] = []
        for placeholders, values in iter_row_batches(list(map(_build_row, self._pending_records))):
            query = (
                f"INSERT INTO entries ({', '.join(_COLUMNS)}) VALUES {placeholders} RETURNING request_id, seq"
            )
            inserted_rows += self._execute(query, values).fetchall()
        for state in {state for state, _ in self._pending_open_deletes}:
            for id_placeholders, values in iter_row_batches(
                [(request_id,) for row_state, request_id in self._pending_open_deletes if row_state == state]
            ):
                self._execute(
                    f"DELETE FROM open_requests WHERE state = ? AND request_id IN ({id_placeholders})",
                    (state, *values),
                )
        latest_seq_by_request = dict(sorted(inserted_rows))
        for placeholders, values in iter_row_batches(
            [
                (state, request_id, latest_seq_by_request[request_id], owner)
                for (state, request_id), owner in self._pending_open_inserts.items()
            ]
        ):
            self._execute(f"INSERT INTO open_requests VALUES {placeholders}", values)
        self._pending_records, self._pending_open_inserts, self._pending_open_deletes = [], {}, []


def _get_open_state(record: Record) -> OpenState | None:
    """Return the `open_requests` state of `record`, or None if the request is resolved."""
    if record.phase is RequestState.RESERVED:
        return "reserved"
    if record.phase is RequestState.UNCERTAIN:
        return "uncertain"
    return "overrun" if record.overran else None
