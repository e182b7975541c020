CREATE SCHEMA IF NOT EXISTS surefoot;

CREATE TABLE surefoot.version (number integer PRIMARY KEY);

CREATE TABLE surefoot.secret (
    id integer PRIMARY KEY CHECK (id = 1),
    root bytea NOT NULL,
    sealed boolean NOT NULL
);

CREATE TABLE surefoot.idempotency_keys (
    tenant text COLLATE "C" NOT NULL,
    principal text COLLATE "C" NOT NULL,
    use_case text COLLATE "C" NOT NULL,
    key_digest bytea NOT NULL,
    request_hash bytea NOT NULL,
    state text NOT NULL,
    owner text,
    lease_until bigint,
    status integer,
    response bytea,
    response_object text,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    CONSTRAINT idempotency_scope UNIQUE (tenant, principal, use_case, key_digest)
);

-- Without an identity, a database that publishes its tables refuses every DELETE.
ALTER TABLE surefoot.idempotency_keys REPLICA IDENTITY USING INDEX idempotency_scope;

-- Sealed bytes do not compress, so PostgreSQL need not try.
ALTER TABLE surefoot.idempotency_keys ALTER response SET STORAGE EXTERNAL;

CREATE INDEX idempotency_expiry ON surefoot.idempotency_keys (expires_at);

-- A function, because each of its statements takes a new snapshot. The look-up must follow the
-- lock: an earlier snapshot could miss the previous owner's commit.
CREATE FUNCTION surefoot.claim_new_key(
    lock_id bigint, idle_limit text, a_tenant text, a_principal text, a_use_case text, a_key bytea
) RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    IF NOT pg_try_advisory_xact_lock(lock_id) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM surefoot.idempotency_keys
        WHERE tenant = a_tenant AND principal = a_principal
            AND use_case = a_use_case AND key_digest = a_key
    );
END
$$;

CREATE TABLE surefoot.heartbeats (owner text PRIMARY KEY, alive_until bigint NOT NULL);

CREATE UNLOGGED TABLE surefoot.counters (
    name text COLLATE "C" PRIMARY KEY,
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
) WITH (fillfactor = 70);

CREATE INDEX counters_expiry ON surefoot.counters (expires_at);

-- `due_at` is set while it is PENDING, `worker` while a worker may hold its locks, and
-- `expires_at` once it has ended. So no search ever walks the finished rows.
CREATE TABLE surefoot.operations (
    id text PRIMARY KEY,
    name text NOT NULL,
    tenant text NOT NULL,
    principal text NOT NULL,
    status text NOT NULL,
    input bytea,
    items bigint,
    outcome bytea,
    attempts bigint NOT NULL DEFAULT 0,
    worker text,
    lease_until bigint,
    due_at bigint,
    created_at bigint NOT NULL,
    expires_at bigint
);

CREATE INDEX operations_due ON surefoot.operations (due_at) WHERE due_at IS NOT NULL;

CREATE INDEX operations_leased ON surefoot.operations (lease_until)
WHERE lease_until IS NOT NULL;

CREATE INDEX operations_expiry ON surefoot.operations (expires_at)
WHERE expires_at IS NOT NULL;

-- The results of a batch's items, or the chunks of an operation's files.
CREATE TABLE surefoot.operation_parts (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL,
    PRIMARY KEY (operation, number)
);

ALTER TABLE surefoot.operation_parts ALTER content SET STORAGE EXTERNAL;

CREATE TABLE surefoot.operation_signals (
    operation text PRIMARY KEY,
    cancel bigint NOT NULL DEFAULT 0,
    done bigint,
    total bigint,
    expires_at bigint NOT NULL
);
