-- Events, children, schedules and lists of operations.
--   claimed_at   when its worker took it, while it runs. It replaces lease_until
--   began_at     when the first run that may have used its derived key began
--   wakeups      how often it has been woken; an event's number
--   kept_input   its input, once it has ended
--   unique_key   shared by operations of which only one may be unfinished
--   parent, parent_step, place   the call that started a child, and its position there
--   is_reported  0 until the parent of a child has heard of its end
--   retried_as   the id of the operation that an operator has started in its place
ALTER TABLE surefoot_operations ADD COLUMN claimed_at INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN began_at INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN wakeups INTEGER NOT NULL DEFAULT 0;

ALTER TABLE surefoot_operations ADD COLUMN kept_input BLOB;

ALTER TABLE surefoot_operations ADD COLUMN unique_key TEXT;

ALTER TABLE surefoot_operations ADD COLUMN parent TEXT;

ALTER TABLE surefoot_operations ADD COLUMN parent_step TEXT;

ALTER TABLE surefoot_operations ADD COLUMN place INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN is_reported INTEGER;

ALTER TABLE surefoot_operations ADD COLUMN retried_as TEXT;

CREATE INDEX surefoot_operations_running ON surefoot_operations (claimed_at)
WHERE claimed_at IS NOT NULL;

-- A name now follows the mark `*`.
DROP INDEX surefoot_operations_turns;

CREATE INDEX surefoot_operations_turns ON surefoot_operations (ltrim(name, '+*'), (tenant || principal), due_at)
WHERE status = 'PENDING' AND wake_at IS NULL;

DROP INDEX surefoot_operations_slots;

CREATE UNIQUE INDEX surefoot_operations_slots ON surefoot_operations (ltrim(name, '+*'), slot)
WHERE slot IS NOT NULL AND status = 'RUNNING';

-- With the status in it, this index also counts what has ended in each hour.
DROP INDEX surefoot_operations_expiry;

CREATE INDEX surefoot_operations_expiry ON surefoot_operations (expires_at, status)
WHERE expires_at IS NOT NULL;

DROP INDEX surefoot_operations_unknown;

CREATE INDEX surefoot_operations_unknown ON surefoot_operations (id)
WHERE status = 'FAILED' AND input IS NOT NULL;

CREATE UNIQUE INDEX surefoot_operations_unique ON surefoot_operations (unique_key)
WHERE unique_key IS NOT NULL AND input IS NOT NULL;

CREATE UNIQUE INDEX surefoot_operations_children ON surefoot_operations (parent, parent_step, place)
WHERE parent IS NOT NULL;

CREATE INDEX surefoot_operations_unfinished_children ON surefoot_operations (parent, id)
WHERE parent IS NOT NULL AND input IS NOT NULL;

CREATE INDEX surefoot_operations_unreported ON surefoot_operations (parent)
WHERE is_reported = 0 AND input IS NULL;

CREATE INDEX surefoot_operations_by_name ON surefoot_operations ((ltrim(name, '+*') || ' '), lower(status), id);

CREATE INDEX surefoot_operations_by_status ON surefoot_operations (lower(status), id);

CREATE INDEX surefoot_operations_by_caller ON surefoot_operations (principal, id);

CREATE TABLE surefoot_operation_events (
    operation TEXT NOT NULL,
    number INTEGER NOT NULL,
    name TEXT NOT NULL,
    content BLOB NOT NULL,
    sent_at INTEGER NOT NULL,
    PRIMARY KEY (operation, number)
);

-- Every time of a schedule up to `fired_until` has fired, or has been passed over.
CREATE TABLE surefoot_schedules (
    name TEXT PRIMARY KEY,
    line TEXT NOT NULL,
    zone TEXT NOT NULL,
    fired_until INTEGER NOT NULL
);
