-- A claim keeps duplicates out while a handler runs. `key_digest` covers the key's whole scope.
--   owner      the token of the attempt that holds it
--   may_rerun  whether the key is free again if that attempt dies
--   committed  whether the attempt has made a commit that could not carry the key's record
--   has_lock   whether the attempt's worker held its advisory lock when the claim was made
CREATE TABLE surefoot.claims (
    key_digest bytea PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    principal text COLLATE "C" NOT NULL,
    use_case text COLLATE "C" NOT NULL,
    request_hash bytea NOT NULL,
    owner text NOT NULL,
    may_rerun integer NOT NULL,
    committed integer NOT NULL,
    has_lock integer NOT NULL,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL
);

-- Each worker has given out the numbers up to `issued`, and still holds those in `live`.
CREATE TABLE surefoot.workers (
    id text PRIMARY KEY,
    renewed_at bigint NOT NULL,
    has_lock integer NOT NULL,
    issued bigint NOT NULL,
    live text NOT NULL
) WITH (fillfactor = 50);

-- Inserts a key's record just before COMMIT. It returns NULL if the transaction has written
-- nothing, and false if another attempt's record is there. The idle limit ends the transaction of
-- a process that freezes before its COMMIT, as the record would block every retry.
CREATE FUNCTION surefoot.record_key(
    a_tenant text, a_principal text, a_use_case text, a_key bytea, a_hash bytea, a_owner text,
    a_status integer, a_response bytea, a_object text,
    a_now bigint, ttl bigint, lease bigint, idle_limit text
) RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NULL OR current_setting('transaction_read_only') = 'on'
    THEN
        RETURN NULL;
    END IF;
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    INSERT INTO surefoot.idempotency_keys AS k VALUES (
        a_tenant, a_principal, a_use_case, a_key, a_hash, 'done', a_owner, a_now + lease,
        a_status, a_response, a_object, a_now, a_now + ttl
    ) ON CONFLICT ON CONSTRAINT idempotency_scope DO UPDATE SET
        lease_until = CASE WHEN k.status IS NULL THEN excluded.lease_until END,
        status = coalesce(k.status, excluded.status),
        response = coalesce(k.response, excluded.response),
        response_object = coalesce(k.response_object, excluded.response_object)
    WHERE k.owner = excluded.owner;
    RETURN FOUND;
END
$$;

CREATE INDEX idempotency_failed ON surefoot.idempotency_keys (created_at) WHERE status >= 500;

-- A process of an earlier release cannot see the claims, so both of its ways to claim a key must
-- fail, with an error that it answers as 503. Its running attempts can still store their answers.
CREATE OR REPLACE FUNCTION surefoot.claim_new_key(
    lock_id bigint, idle_limit text, a_tenant text, a_principal text, a_use_case text, a_key bytea
) RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RAISE 'This release of Surefoot is too old to claim a key.' USING ERRCODE = '55P03';
END
$$;

CREATE FUNCTION surefoot.refuse_old_claim() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'This release of Surefoot is too old to claim a key.' USING ERRCODE = '55P03';
END
$$;

CREATE TRIGGER refuse_old_claim BEFORE INSERT ON surefoot.idempotency_keys
FOR EACH ROW WHEN (new.state = 'running') EXECUTE FUNCTION surefoot.refuse_old_claim();
