"""The ledger's schema migrations, in the SQLite dialect. The PostgreSQL store translates them.

A released migration is never edited; a schema change is a new migration. docs/ledger.md describes the tables.
"""

from typing import Final


def _build_append_only_triggers(table: str) -> list[str]:
    return [
        f"CREATE TRIGGER {table}_no_{verb} BEFORE {verb} ON {table} "
        "BEGIN SELECT RAISE(ABORT, 'the ledger only appends'); END"
        for verb in ("update", "delete")
    ]


MIGRATIONS: Final[list[list[str]]] = [
    [
        """CREATE TABLE identity (
            id TEXT NOT NULL,
            revision INTEGER NOT NULL,
            clock_skew REAL NOT NULL DEFAULT 0,
            clock_origin REAL NOT NULL DEFAULT 0
        )""",
        """CREATE TABLE entries (
            seq INTEGER PRIMARY KEY,
            request_id TEXT NOT NULL,
            phase TEXT NOT NULL,
            pool TEXT NOT NULL,
            model TEXT NOT NULL,
            started_at REAL NOT NULL,
            deadline_at REAL NOT NULL,
            counted_input_tokens INTEGER NOT NULL,
            max_output_tokens INTEGER NOT NULL,
            ended_at REAL,
            reconciled_tokens INTEGER,
            response_id TEXT,
            note TEXT,
            run_id TEXT,
            input_tokens INTEGER,
            output_tokens INTEGER,
            cache_read_tokens INTEGER,
            cache_write_tokens INTEGER,
            reasoning_tokens INTEGER,
            cache_write_1h_tokens INTEGER,
            cache_write_12h_tokens INTEGER,
            holds_usd INTEGER NOT NULL,
            input_rate INTEGER,
            output_rate INTEGER,
            micro_usd INTEGER,
            project TEXT,
            member TEXT
        )""",
        "CREATE INDEX entries_by_request ON entries (request_id, seq)",
        "CREATE INDEX entries_by_run ON entries (run_id, seq) WHERE run_id IS NOT NULL",
        "CREATE INDEX entries_by_member ON entries (member, seq) WHERE member IS NOT NULL",
        """CREATE TABLE events (
            seq INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            kind TEXT NOT NULL,
            day TEXT NOT NULL,
            subject TEXT NOT NULL,
            amount INTEGER,
            models TEXT NOT NULL,
            holder TEXT NOT NULL,
            unit TEXT NOT NULL,
            reason TEXT
        )""",
        "CREATE INDEX events_by_day ON events (day, kind, subject)",
        """CREATE TABLE open_requests (
            state TEXT NOT NULL,
            request_id TEXT NOT NULL,
            seq INTEGER NOT NULL,
            owner TEXT NOT NULL,
            PRIMARY KEY (state, request_id)
        ) WITHOUT ROWID""",
        """CREATE TABLE totals (
            span TEXT NOT NULL,
            holder TEXT NOT NULL,
            pool TEXT NOT NULL,
            model TEXT NOT NULL,
            bucket TEXT NOT NULL,
            tokens INTEGER NOT NULL,
            micro_usd INTEGER NOT NULL,
            requests INTEGER NOT NULL,
            unpriced_tokens INTEGER NOT NULL,
            PRIMARY KEY (span, holder, pool, model, bucket)
        ) WITHOUT ROWID""",
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            recency INTEGER NOT NULL UNIQUE,
            started_at REAL NOT NULL,
            folder TEXT,
            agent TEXT,
            member TEXT,
            max_tokens INTEGER,
            max_micro_usd INTEGER,
            max_requests INTEGER,
            pause_code TEXT,
            pause_message TEXT
        ) WITHOUT ROWID""",
        """CREATE TABLE run_sessions (
            run_id TEXT NOT NULL,
            session_id TEXT NOT NULL,
            started_at REAL NOT NULL,
            PRIMARY KEY (run_id, session_id)
        ) WITHOUT ROWID""",
        "CREATE INDEX runs_by_session ON run_sessions (session_id)",
        "CREATE TABLE run_launches (launch_id TEXT PRIMARY KEY, run_id TEXT NOT NULL) WITHOUT ROWID",
        "CREATE INDEX runs_by_member ON runs (member, recency) WHERE member IS NOT NULL",
        """CREATE TABLE team (
            stamp TEXT,
            revision INTEGER NOT NULL,
            policy TEXT NOT NULL,
            policy_digest TEXT NOT NULL,
            certificate TEXT NOT NULL,
            private_key TEXT,
            metrics_hash TEXT
        )""",
        """CREATE TABLE members (
            name TEXT PRIMARY KEY,
            project TEXT NOT NULL,
            token_hash TEXT,
            invitation_hash TEXT,
            invited_at REAL,
            revoked_at REAL
        ) WITHOUT ROWID""",
        """CREATE TABLE allocations (
            holder TEXT NOT NULL,
            pool TEXT NOT NULL,
            unit TEXT NOT NULL,
            period TEXT NOT NULL,
            ceiling INTEGER NOT NULL,
            PRIMARY KEY (holder, pool, unit, period)
        ) WITHOUT ROWID""",
        """CREATE TABLE petitions (
            id TEXT PRIMARY KEY,
            day TEXT NOT NULL,
            member TEXT NOT NULL,
            pool TEXT NOT NULL,
            unit TEXT NOT NULL,
            amount INTEGER NOT NULL,
            reason TEXT NOT NULL,
            asked_at REAL NOT NULL,
            state TEXT NOT NULL
        ) WITHOUT ROWID""",
        "CREATE INDEX petitions_by_day ON petitions (day)",
        "CREATE TABLE operations (id TEXT PRIMARY KEY, what TEXT NOT NULL) WITHOUT ROWID",
        *_build_append_only_triggers("entries"),
        *_build_append_only_triggers("events"),
    ],
]
