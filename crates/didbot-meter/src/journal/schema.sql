-- Format 1 of the journal. Every time is in microseconds of the journal's own clock.

-- The calls that were admitted.
CREATE TABLE calls (
    at INTEGER PRIMARY KEY,
    account TEXT NOT NULL,
    route TEXT NOT NULL,
    ops INTEGER,
    bytes INTEGER NOT NULL,
    scopes TEXT,       -- JSON: each scope's percent-encoded value
    collections TEXT,  -- JSON: the ops in each collection
    refunded INTEGER NOT NULL
) STRICT;
CREATE INDEX refunded_calls ON calls (at) WHERE refunded;

-- The calls that were refused, or would have been in shadow mode.
CREATE TABLE refusals (
    at INTEGER PRIMARY KEY,
    account TEXT NOT NULL,
    route TEXT NOT NULL,
    ops INTEGER,
    bytes INTEGER NOT NULL,
    scopes TEXT,
    collections TEXT,
    count INTEGER NOT NULL,  -- the calls that the row stands for
    error TEXT NOT NULL,
    limit_name TEXT,
    wait INTEGER,
    enforced INTEGER NOT NULL
) STRICT;

-- The writes with no verified account, in the minute that starts at `at`.
CREATE TABLE unidentified (at INTEGER PRIMARY KEY, count INTEGER NOT NULL) STRICT;

-- Each account's handle, and when the PDS last gave it.
CREATE TABLE handles (account TEXT PRIMARY KEY, handle TEXT NOT NULL, at INTEGER NOT NULL) STRICT;

-- One row: the time of the last write, and the same moment in microseconds since 1970.
CREATE TABLE clock (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    at INTEGER NOT NULL,
    wall INTEGER NOT NULL
) STRICT;
