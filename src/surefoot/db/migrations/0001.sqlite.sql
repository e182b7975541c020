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

-- `due_at` is set while it is PENDING, `worker` while a worker may hold its locks, and
-- `expires_at` once it has ended. So no search ever walks the finished rows.
CREATE TABLE surefoot_operations (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    tenant TEXT NOT NULL,
    principal TEXT NOT NULL,
    status TEXT NOT NULL,
    input BLOB,
    items INTEGER,
    outcome BLOB,
    attempts INTEGER NOT NULL DEFAULT 0,
    worker TEXT,
    lease_until INTEGER,
    due_at INTEGER,
    created_at INTEGER NOT NULL,
    expires_at INTEGER
);

CREATE INDEX surefoot_operations_due ON surefoot_operations (due_at) WHERE due_at IS NOT NULL;

CREATE INDEX surefoot_operations_leased ON surefoot_operations (lease_until)
WHERE lease_until IS NOT NULL;

CREATE INDEX surefoot_operations_expiry ON surefoot_operations (expires_at)
WHERE expires_at IS NOT NULL;

-- The results of a batch's items, or the chunks of an operation's files.
CREATE TABLE surefoot_operation_parts (
    operation TEXT NOT NULL,
    number INTEGER NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (operation, number)
);
