"""The history's schema, as numbered migrations. `PRAGMA user_version` is the number that have run.

A released migration is never edited: a schema change is a new migration. docs/history.md describes the
tables.
"""

from typing import Final

MIGRATIONS: Final = [
    """
    CREATE TABLE turns (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        source TEXT NOT NULL,
        stands_in_for TEXT,
        response_id TEXT,
        request_id TEXT,
        session_id TEXT NOT NULL,
        started_at REAL,
        agent TEXT,
        agent_version TEXT,
        account TEXT,
        is_subscription INTEGER,
        thread_id TEXT,
        role TEXT,
        purpose TEXT,
        launch_id TEXT,
        cwd TEXT,
        git_branch TEXT,
        provider TEXT,
        model TEXT,
        service_tier TEXT,
        region TEXT,
        status TEXT,
        stop_reason TEXT,
        context_window INTEGER,
        context_window_hint INTEGER,
        first_token_seconds REAL,
        duration_seconds REAL,
        unknown_events INTEGER NOT NULL,
        prompt TEXT,
        calls TEXT,
        responses INTEGER NOT NULL,
        input_tokens INTEGER,
        output_tokens INTEGER,
        cache_read_tokens INTEGER,
        cache_write_tokens INTEGER,
        reasoning_tokens INTEGER,
        cache_write_1h_tokens INTEGER,
        cache_write_12h_tokens INTEGER,
        nano_usd INTEGER,
        is_estimate INTEGER
    );
    CREATE INDEX turns_by_session ON turns (session_id, started_at);
    CREATE INDEX turns_standing_in ON turns (stands_in_for) WHERE stands_in_for IS NOT NULL;
    CREATE INDEX turns_by_launch ON turns (launch_id, started_at) WHERE launch_id IS NOT NULL;

    CREATE TABLE results (call_id TEXT PRIMARY KEY, failures INTEGER, size_bytes INTEGER) WITHOUT ROWID;

    CREATE VIEW tool_calls AS
    SELECT turns.id AS turn, call.key AS position, json_extract(call.value, '$[0]') AS call_id,
           name.value AS name, json_array_length(call.value, '$[1]') AS calls_in_script,
           json_extract(call.value, '$[2]') AS is_lower_bound, json_extract(call.value, '$[3]') AS skill,
           json_extract(call.value, '$[4]') AS arguments, results.failures, results.size_bytes
    FROM turns CROSS JOIN json_each(turns.calls) AS call
    LEFT JOIN results ON results.call_id = json_extract(call.value, '$[0]')
    CROSS JOIN json_each(call.value, '$[1]') AS name;

    CREATE TABLE sessions (
        session_id TEXT PRIMARY KEY,
        project TEXT,
        title TEXT,
        title_is_given INTEGER NOT NULL DEFAULT 0,
        is_private INTEGER NOT NULL DEFAULT 0,
        latest_at REAL,
        all_nano_usd INTEGER
    ) WITHOUT ROWID;
    CREATE INDEX sessions_by_time ON sessions (latest_at);

    CREATE TABLE sums (
        session_id TEXT NOT NULL,
        quarter INTEGER,
        first_at REAL,
        last_at REAL,
        agent TEXT,
        model TEXT,
        cwd TEXT,
        git_branch TEXT,
        turns INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL,
        cache_read_tokens INTEGER NOT NULL,
        cache_write_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        reasoning_tokens INTEGER NOT NULL,
        turns_without_usage INTEGER NOT NULL,
        subscription_turns INTEGER NOT NULL,
        cache_reporting_turns INTEGER NOT NULL,
        nano_usd INTEGER NOT NULL,
        priced_turns INTEGER NOT NULL,
        estimated_nano_usd INTEGER NOT NULL,
        estimated_turns INTEGER NOT NULL,
        peak_tokens INTEGER,
        context_window INTEGER,
        context_window_hint INTEGER
    );
    CREATE INDEX sums_by_session ON sums (session_id, quarter);
    CREATE INDEX sums_by_time ON sums (quarter);

    CREATE TABLE prompts (
        hash TEXT PRIMARY KEY,
        system_hash TEXT NOT NULL,
        system_bytes INTEGER NOT NULL,
        tools TEXT NOT NULL,
        system BLOB
    );
    CREATE INDEX prompts_by_system ON prompts (system_hash);
    CREATE TABLE bodies (
        key TEXT PRIMARY KEY,
        request BLOB NOT NULL,
        response BLOB NOT NULL,
        envelope BLOB NOT NULL,
        original BLOB
    );
    CREATE INDEX bodies_edited ON bodies (key) WHERE original NOT NULL;
    CREATE TABLE pieces (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, data BLOB NOT NULL);

    CREATE TABLE passages (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL,
        mark INTEGER NOT NULL,
        kind TEXT NOT NULL,
        name TEXT,
        call_id TEXT,
        text TEXT NOT NULL,
        is_clipped INTEGER NOT NULL,
        result TEXT
    );
    CREATE INDEX passages_by_call ON passages (call_id) WHERE call_id NOT NULL;
    CREATE UNIQUE INDEX passages_by_turn ON passages (key, mark);
    CREATE VIRTUAL TABLE words USING fts5 (
        text, content = '', columnsize = 0, tokenize = 'unicode61 remove_diacritics 2'
    );
    CREATE TABLE textless (key TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE unindexed (key TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE indexed_sources (path BLOB PRIMARY KEY, stamp TEXT, cursor BLOB);
    CREATE TABLE stars (
        kind TEXT NOT NULL, name TEXT NOT NULL, starred_at REAL NOT NULL, PRIMARY KEY (kind, name)
    ) WITHOUT ROWID;

    CREATE TABLE quotas (
        agent TEXT NOT NULL,
        account TEXT NOT NULL,
        window_minutes INTEGER NOT NULL,
        name TEXT NOT NULL,
        used_percent REAL NOT NULL,
        resets_at REAL,
        observed_at REAL NOT NULL,
        plan TEXT,
        PRIMARY KEY (agent, account, window_minutes, name)
    ) WITHOUT ROWID;
    CREATE TABLE rate_limits (
        session_id TEXT NOT NULL, at REAL NOT NULL, PRIMARY KEY (session_id, at)
    ) WITHOUT ROWID;

    CREATE TABLE sources (
        path BLOB PRIMARY KEY,
        stamp TEXT,
        size_bytes INTEGER NOT NULL,
        cursor BLOB,
        damaged_lines INTEGER NOT NULL,
        unknown_records TEXT NOT NULL,
        error TEXT,
        session_id TEXT
    );
    CREATE INDEX sources_by_session ON sources (session_id);
    CREATE TABLE seen_live (name TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (name, key)) WITHOUT ROWID;
    CREATE TABLE pruned (key TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE cards (
        model TEXT NOT NULL, tier TEXT NOT NULL, rates TEXT NOT NULL, PRIMARY KEY (model, tier)
    );
    CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    INSERT INTO notes VALUES ('revision', 0);
    """,
]
