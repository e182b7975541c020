-- Events, children, schedules and lists of operations.
--   claimed_at   when its worker took it, while it runs. It replaces lease_until
--   began_at     when the first run that may have used its derived key began
--   wakeups      how often it has been woken; an event's number
--   kept_input   its input, once it has ended
--   unique_key   shared by operations of which only one may be unfinished
--   parent, parent_step, place   the call that started a child, and its position there
--   is_reported  0 until the parent of a child has heard of its end
--   retried_as   the id of the operation that an operator has started in its place
ALTER TABLE surefoot.operations ADD COLUMN claimed_at bigint;

ALTER TABLE surefoot.operations ADD COLUMN began_at bigint;

ALTER TABLE surefoot.operations ADD COLUMN wakeups bigint NOT NULL DEFAULT 0;

ALTER TABLE surefoot.operations ADD COLUMN kept_input bytea;

ALTER TABLE surefoot.operations ADD COLUMN unique_key text;

ALTER TABLE surefoot.operations ADD COLUMN parent text;

ALTER TABLE surefoot.operations ADD COLUMN parent_step text;

ALTER TABLE surefoot.operations ADD COLUMN place bigint;

ALTER TABLE surefoot.operations ADD COLUMN is_reported bigint;

ALTER TABLE surefoot.operations ADD COLUMN retried_as text;

CREATE INDEX operations_running ON surefoot.operations (claimed_at)
WHERE claimed_at IS NOT NULL;

-- A name now follows the mark `*`.
DROP INDEX surefoot.operations_turns;

CREATE INDEX operations_turns ON surefoot.operations (ltrim(name, '+*'), (tenant || principal), due_at)
WHERE status = 'PENDING' AND wake_at IS NULL;

DROP INDEX surefoot.operations_slots;

CREATE UNIQUE INDEX operations_slots ON surefoot.operations (ltrim(name, '+*'), slot)
WHERE slot IS NOT NULL AND status = 'RUNNING';

-- With the status in it, this index also counts what has ended in each hour.
DROP INDEX surefoot.operations_expiry;

CREATE INDEX operations_expiry ON surefoot.operations (expires_at, status)
WHERE expires_at IS NOT NULL;

DROP INDEX surefoot.operations_unknown;

CREATE INDEX operations_unknown ON surefoot.operations (id)
WHERE status = 'FAILED' AND input IS NOT NULL;

CREATE UNIQUE INDEX operations_unique ON surefoot.operations (unique_key)
WHERE unique_key IS NOT NULL AND input IS NOT NULL;

CREATE UNIQUE INDEX operations_children ON surefoot.operations (parent, parent_step, place)
WHERE parent IS NOT NULL;

CREATE INDEX operations_unfinished_children ON surefoot.operations (parent, id)
WHERE parent IS NOT NULL AND input IS NOT NULL;

CREATE INDEX operations_unreported ON surefoot.operations (parent)
WHERE is_reported = 0 AND input IS NULL;

CREATE INDEX operations_by_name ON surefoot.operations ((ltrim(name, '+*') || ' '), lower(status), id);

CREATE INDEX operations_by_status ON surefoot.operations (lower(status), id);

CREATE INDEX operations_by_caller ON surefoot.operations (principal, id);

CREATE TABLE surefoot.operation_events (
    operation text NOT NULL,
    number bigint NOT NULL,
    name text NOT NULL,
    content bytea NOT NULL,
    sent_at bigint NOT NULL,
    PRIMARY KEY (operation, number)
);

-- Every time of a schedule up to `fired_until` has fired, or has been passed over.
CREATE TABLE surefoot.schedules (
    name text PRIMARY KEY,
    line text NOT NULL,
    zone text NOT NULL,
    fired_until bigint NOT NULL
);
