-- The side file holds what must move while a handler has the main file's one writer.
-- Nothing in it needs to last, so it has no version: a changed table takes a new name.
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
