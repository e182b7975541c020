CREATE TABLE surefoot_version (number INTEGER PRIMARY KEY);

CREATE TABLE surefoot_secret (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    root BLOB NOT NULL,
    sealed BOOLEAN NOT NULL
);

CREATE TABLE surefoot_idempotency_keys (
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    use_case TEXT NOT NULL,
    key_digest BLOB NOT NULL,
    request_hash BLOB NOT NULL,
    state TEXT NOT NULL,
    owner TEXT,
    lease_until INTEGER,
    status INTEGER,
    response BLOB,
    response_object TEXT,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    CONSTRAINT idempotency_scope UNIQUE (tenant, principal, use_case, key_digest)
);

CREATE INDEX surefoot_idempotency_expiry ON surefoot_idempotency_keys (expires_at);
