-- The name under which a route or a way to authenticate was first stored, so that its keys
-- follow it through a rename.
CREATE TABLE surefoot.aliases (
    kind text NOT NULL,
    name text NOT NULL,
    stored_as text NOT NULL,
    PRIMARY KEY (kind, name)
);
