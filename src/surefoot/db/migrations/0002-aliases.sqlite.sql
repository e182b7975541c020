-- The name under which a route or a way to authenticate was first stored, so that its keys
-- follow it through a rename.
CREATE TABLE surefoot_aliases (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    stored_as TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);
