-- Steps, pauses and fair turns for operations.
--   wake_at        set in place of due_at during a pause, so that sleepers are in no queue
--   awaited_until  until when a request waits for it
--   slot           its place under the concurrency limit of its name
--   runs           how many runs in a row have got no further
--   begun          how many runs may have acted, so that a cancellation must go through a worker
ALTER TABLE surefoot_operations ADD COLUMN wake_at INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN awaited_until INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN slot INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN runs INTEGER NOT NULL DEFAULT 0;

ALTER TABLE surefoot_operations ADD COLUMN begun INTEGER NOT NULL DEFAULT 0;

ALTER TABLE surefoot_operations ADD COLUMN cancellable INTEGER NOT NULL DEFAULT 1;

ALTER TABLE surefoot_operations ADD COLUMN cancel INTEGER NOT NULL DEFAULT 0;

CREATE INDEX surefoot_operations_turns ON surefoot_operations (ltrim(name, '+'), (tenant || principal), due_at)
WHERE status = 'PENDING' AND wake_at IS NULL;

CREATE INDEX surefoot_operations_asleep ON surefoot_operations (wake_at) WHERE wake_at IS NOT NULL;

CREATE INDEX surefoot_operations_awaited ON surefoot_operations (awaited_until)
WHERE awaited_until IS NOT NULL AND status = 'PENDING';

CREATE UNIQUE INDEX surefoot_operations_slots ON surefoot_operations (name, slot)
WHERE slot IS NOT NULL AND status = 'RUNNING';

CREATE INDEX surefoot_operations_unknown ON surefoot_operations (created_at)
WHERE status = 'FAILED' AND input IS NOT NULL;

-- An operation's journal. Entries are only added, each with the records of one commit.
CREATE TABLE surefoot_operation_steps (
    operation TEXT NOT NULL,
    number INTEGER NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (operation, number)
);

-- So that keys whose outcome is unknown are found without a walk through the rest.
CREATE INDEX surefoot_idempotency_unanswered ON surefoot_idempotency_keys (created_at)
WHERE status IS NULL;
