CREATE INDEX surefoot_idempotency_failed ON surefoot_idempotency_keys (created_at)
WHERE status >= 500;

-- Claims live in the side file. A process of an earlier release cannot see them, so its own
-- claims must fail. Its running attempts can still store their answers.
CREATE TRIGGER surefoot_refuse_old_claim BEFORE INSERT ON surefoot_idempotency_keys
WHEN new.state = 'running' BEGIN
    SELECT RAISE(ABORT, 'This release of Surefoot is too old to claim a key.');
END;
