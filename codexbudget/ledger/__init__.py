"""The ledger: an append-only record of holds and usage that any number of processes can share."""

lazy from ._ledger import Ledger as Ledger
lazy from ._postgres import PostgresStore as PostgresStore
lazy from ._sqlite import SQLiteStore as SQLiteStore
lazy from ._store import Connection as Connection, Store as Store
lazy from ._team_tables import (
    Allocation as Allocation,
    AllocationRequest as AllocationRequest,
    Member as Member,
    TeamConfig as TeamConfig,
)
lazy from ._transaction import LedgerTransaction as LedgerTransaction
