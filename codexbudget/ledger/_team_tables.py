"""Access to the team tables: configuration, members, allocations and allocation requests.

The field names of the row classes are the column names.
"""

import os
from typing import Literal

import attrs

from ..budget import Period, Unit
from ._store import Connection, format_placeholders


@attrs.frozen
class TeamConfig:
    """The team configuration, which all coordinators of a ledger share.

    Attributes:
        revision: A counter that increases with each of the owner's edits.
        policy: The team's policy as TOML text.
        policy_digest: The digest of that policy.
        certificate: The TLS certificate in PEM format.
        private_key: The certificate's key, or None if the owner supplied the certificate, whose key stays on
            the coordinators.
        metrics_hash: The hash of the token for `/metrics`, or None if none was issued.
    """

    revision: int
    policy: str
    policy_digest: str
    certificate: str
    private_key: str | None
    metrics_hash: str | None = None


@attrs.frozen
class Member:
    """A team member.

    Attributes:
        name: The member's unique name.
        project: The name of the member's project.
        token_hash: The hash of the member's token, or None if the member has no token.
        invitation_hash: The hash of the invitation secret, or None if there is no invitation.
        invited_at: The Unix time at which the invitation was issued, or None.
        revoked_at: The Unix time at which the member was revoked, or None.
    """

    name: str
    project: str
    token_hash: str | None = None
    invitation_hash: str | None = None
    invited_at: float | None = None
    revoked_at: float | None = None

    @property
    def state(self) -> Literal["invited", "active", "revoked"]:
        """The membership state, derived from `revoked_at` and `token_hash`."""
        return "revoked" if self.revoked_at is not None else "active" if self.token_hash else "invited"


@attrs.frozen
class Allocation:
    """A recurring limit of a member or a project, or a default for members.

    Attributes:
        holder: `member:NAME`, `project:NAME` or `defaults`.
        pool: The name of the pool, or empty for a dollar limit.
        unit: The unit of `ceiling`.
        period: The period after which the limit resets.
        ceiling: The allowed amount per period.
    """

    holder: str
    pool: str
    unit: Unit
    period: Period
    ceiling: int


@attrs.frozen
class AllocationRequest:
    """A member's request for a higher allocation on one day.

    Attributes:
        id: The id of the request.
        day: The UTC day in ISO format.
        member: The member's name.
        pool: The name of the pool, or empty for dollars.
        unit: The unit of `amount`.
        amount: The additional amount requested.
        reason: The member's explanation.
        asked_at: The Unix time of the request.
        state: The owner's decision, or `pending`.
    """

    id: str
    day: str
    member: str
    pool: str
    unit: Unit
    amount: int
    reason: str
    asked_at: float
    state: Literal["pending", "approved", "declined"] = "pending"


class TeamTables:
    """The `team`, `members`, `allocations`, `petitions` and `operations` tables in one transaction."""

    def __init__(self, connection: Connection) -> None:
        self._execute = connection.execute
        self._version: str | None = None

    def get_version(self) -> str:
        """Return a token that changes with the configuration, the members and the allocations.

        It is empty if the ledger has no team.
        """
        if self._version is None:
            (self._version,) = self._execute("SELECT stamp FROM team").fetchone() or ("",)
        return self._version

    def get_config(self) -> TeamConfig | None:
        """Return the team configuration, or None if the ledger has no team."""
        return next(iter(self._select_rows("team", TeamConfig)), None)

    def list_members(self) -> list[Member]:
        """Return all members, revoked ones included, ordered by project and name."""
        return self._select_rows("members", Member, "ORDER BY project, name")

    def list_allocations(self) -> list[Allocation]:
        """Return the allocations of all members and projects, and the defaults."""
        return self._select_rows("allocations", Allocation)

    def list_allocation_requests(self, day: str) -> list[AllocationRequest]:
        """Return the allocation requests for the ISO date `day`, oldest first."""
        return self._select_rows("petitions", AllocationRequest, "WHERE day = ? ORDER BY asked_at, id", day)

    def get_operation(self, operation_id: str) -> str | None:
        """Return the description of the edit with the idempotency key `operation_id`, or None."""
        row = self._execute("SELECT what FROM operations WHERE id = ?", (operation_id,)).fetchone()
        return str(row[0]) if row else None

    def save_config(self, team_config: TeamConfig) -> None:
        """Replace the team configuration with `team_config`."""
        self._execute("DELETE FROM team")
        self._insert_row("team", team_config)
        self._update_version()

    def save_member(self, member: Member) -> None:
        """Insert `member`, or update the member with the same name."""
        self._upsert_row("members", member, "name")
        self._update_version()

    def save_allocation(self, allocation: Allocation) -> None:
        """Insert `allocation`, or update the one with the same holder, pool, unit and period."""
        self._upsert_row("allocations", allocation, "holder", "pool", "unit", "period")
        self._update_version()

    def delete_allocation(self, allocation: Allocation) -> None:
        """Delete the allocation with the holder, pool, unit and period of `allocation`."""
        self._execute(
            "DELETE FROM allocations WHERE (holder, pool, unit, period) = (?, ?, ?, ?)",
            (allocation.holder, allocation.pool, allocation.unit, allocation.period),
        )
        self._update_version()

    def save_allocation_request(self, allocation_request: AllocationRequest) -> None:
        """Insert `allocation_request`, or update the request with the same id."""
        self._upsert_row("petitions", allocation_request, "id")

    def save_operation(self, operation_id: str, description: str) -> None:
        """Store the `description` of an edit under its idempotency key `operation_id`."""
        self._execute("INSERT INTO operations VALUES (?, ?)", (operation_id, description))

    def _update_version(self) -> None:
        self._version = None
        self._execute("UPDATE team SET stamp = ?", (os.urandom(8).hex(),))

    def _select_rows[Row: attrs.AttrsInstance](
        self, table: str, row_type: type[Row], clause: str = "", *parameters: object
    ) -> list[Row]:
        """Return the rows of `table` that the SQL `clause` selects, as instances of `row_type`."""
        query = f"SELECT {', '.join(attrs.fields_dict(row_type))} FROM {table} {clause}"
        return [row_type(*values) for values in self._execute(query, parameters).fetchall()]

    def _insert_row(self, table: str, row: attrs.AttrsInstance, conflict_clause: str = "") -> None:
        columns, values = ", ".join(attrs.fields_dict(type(row))), attrs.astuple(row)
        self._execute(
            f"INSERT INTO {table} ({columns}) VALUES ({format_placeholders(values)}) {conflict_clause}",
            values,
        )

    def _upsert_row(self, table: str, row: attrs.AttrsInstance, *key_columns: str) -> None:
        """Insert `row`, or update the row that has the same values in `key_columns`."""
        assignments = ", ".join(
            f"{name} = excluded.{name}" for name in attrs.fields_dict(type(row)) if name not in key_columns
        )
        self._insert_row(table, row, f"ON CONFLICT ({', '.join(key_columns)}) DO UPDATE SET {assignments}")
