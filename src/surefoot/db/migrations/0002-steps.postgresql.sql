-- Steps, pauses and fair turns for operations.
--   wake_at        set in place of due_at during a pause, so that sleepers are in no queue
--   awaited_until  until when a request waits for it
--   slot           its place under the concurrency limit of its name
--   runs           how many runs in a row have got no further
--   begun          how many runs may have acted, so that a cancellation must go through a worker
ALTER TABLE surefoot.operations ADD COLUMN wake_at bigint;

ALTER TABLE surefoot.operations ADD COLUMN awaited_until bigint;

ALTER TABLE surefoot.operations ADD COLUMN slot bigint;

ALTER TABLE surefoot.operations ADD COLUMN runs bigint NOT NULL DEFAULT 0;

ALTER TABLE surefoot.operations ADD COLUMN begun bigint NOT NULL DEFAULT 0;

ALTER TABLE surefoot.operations ADD COLUMN cancellable bigint NOT NULL DEFAULT 1;

ALTER TABLE surefoot.operations ADD COLUMN cancel bigint NOT NULL DEFAULT 0;

CREATE INDEX operations_turns ON surefoot.operations (ltrim(name, '+'), (tenant || principal), due_at)
WHERE status = 'PENDING' AND wake_at IS NULL;

CREATE INDEX operations_asleep ON surefoot.operations (wake_at) WHERE wake_at IS NOT NULL;

CREATE INDEX operations_awaited ON surefoot.operations (awaited_until)
WHERE awaited_until IS NOT NULL AND status = 'PENDING';

CREATE UNIQUE INDEX operations_slots ON surefoot.operations (name, slot)
WHERE slot IS NOT NULL AND status = 'RUNNING';

CREATE INDEX operations_unknown ON surefoot.operations (created_at)
WHERE status = 'FAILED' AND input IS NOT NULL;

-- An operation's journal. Entries are only added, each with the records of one commit.
CREATE TABLE surefoot.operation_steps (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL,
    PRIMARY KEY (operation, number)
);

-- So that keys whose outcome is unknown are found without a walk through the rest.
CREATE INDEX idempotency_unanswered ON surefoot.idempotency_keys (created_at)
WHERE status IS NULL;
