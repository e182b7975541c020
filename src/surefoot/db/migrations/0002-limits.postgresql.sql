-- Copies of the counters of windows of a day or more, as a crash empties the unlogged table.
CREATE TABLE surefoot.durable_counters (
    name text COLLATE "C" PRIMARY KEY,
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
) WITH (fillfactor = 70);

CREATE INDEX durable_counters_expiry ON surefoot.durable_counters (expires_at);

-- A counter's name ends with its window, in seconds, and its slot.
INSERT INTO surefoot.durable_counters
SELECT name, hits, expires_at FROM surefoot.counters
WHERE hits > 0 AND CAST(substring(name FROM ':([0-9]+):[0-9]+$') AS bigint) >= 86400;
