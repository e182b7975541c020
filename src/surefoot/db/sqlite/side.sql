-- The side file holds what must move while a handler has the main file's one writer.
-- It has no version: a changed table takes a new name. Its claims belong in backups.
CREATE TABLE IF NOT EXISTS surefoot_heartbeats (
    owner TEXT PRIMARY KEY,
    alive_until INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS surefoot_counters (
    name TEXT PRIMARY KEY,
    hits INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS surefoot_counters_expiry ON surefoot_counters (expires_at);

CREATE TABLE IF NOT EXISTS surefoot_operation_signals (
    operation TEXT PRIMARY KEY,
    cancel INTEGER NOT NULL DEFAULT 0,
    done INTEGER,
    total INTEGER,
    expires_at INTEGER NOT NULL
);

-- These two are described in the migration 0003-claims.postgresql.sql.
CREATE TABLE IF NOT EXISTS surefoot_claims (
    key_digest BLOB PRIMARY KEY,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    use_case TEXT NOT NULL,
    request_hash BLOB NOT NULL,
    owner TEXT NOT NULL,
    may_rerun INTEGER NOT NULL,
    committed INTEGER NOT NULL,
    has_lock INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS surefoot_workers (
    id TEXT PRIMARY KEY,
    renewed_at INTEGER NOT NULL,
    has_lock INTEGER NOT NULL,
    issued INTEGER NOT NULL,
    live TEXT NOT NULL
);
