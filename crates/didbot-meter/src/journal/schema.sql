-- Format 2 of the journal. Every `at` and every duration is in microseconds of the journal's own
-- clock. The last columns of a table are those that from-1.sql adds to format 1.

-- The calls that were charged.
CREATE TABLE calls (
    at INTEGER PRIMARY KEY,
    account TEXT NOT NULL,     -- empty if an address paid
    route TEXT NOT NULL,
    ops INTEGER,
    bytes INTEGER NOT NULL,    -- as charged in the end
    scopes TEXT,               -- JSON: each scope's percent-encoded value
    collections TEXT,          -- JSON: the ops in each collection
    refunded INTEGER NOT NULL,
    count INTEGER NOT NULL DEFAULT 1,  -- a payer's refunded calls of one minute share a row
    address TEXT,              -- the address that paid
    status INTEGER,            -- of the answer, or NULL if there was none
    held INTEGER,              -- how long it waited in the meter before `at`
    exempt INTEGER,            -- whether its account was exempt; NULL in rows from format 1
    error TEXT,                -- these three tell why an upload was cut off
    limit_name TEXT,
    wait INTEGER
) STRICT;
CREATE INDEX refunded_calls ON calls (account, address, at) WHERE refunded;
CREATE INDEX address_calls ON calls (status < 400, at) WHERE address IS NOT NULL;

-- The calls that were refused, and those that shadow mode would have refused or held.
CREATE TABLE refusals (
    at INTEGER PRIMARY KEY,
    account TEXT NOT NULL,
    route TEXT NOT NULL,
    ops INTEGER,
    bytes INTEGER NOT NULL,
    scopes TEXT,
    collections TEXT,
    count INTEGER NOT NULL,    -- past 100 of a payer in a second, like refusals share a row
    error TEXT NOT NULL,       -- empty if it would have been held
    limit_name TEXT,
    wait INTEGER,
    enforced INTEGER NOT NULL,
    refunded INTEGER NOT NULL DEFAULT 0,
    address TEXT,
    status INTEGER,            -- of the PDS's answer, in shadow mode
    held INTEGER
) STRICT;

-- The writes with no verified account, in the minute that starts at `at`.
CREATE TABLE unidentified (at INTEGER PRIMARY KEY, count INTEGER NOT NULL) STRICT;

-- Each account's handle, and when the PDS last gave it.
CREATE TABLE handles (account TEXT PRIMARY KEY, handle TEXT NOT NULL, at INTEGER NOT NULL) STRICT;

-- One row: the time of the last write, and the same moment in microseconds since 1970.
CREATE TABLE clock (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    at INTEGER NOT NULL,
    wall INTEGER NOT NULL,
    boot_id TEXT,              -- Linux's name for the machine's current boot
    boot_at INTEGER
) STRICT;

-- The stops of the proxy whose length only the wall clock told. Each starts at its `at` and `wall`.
CREATE TABLE stops (at INTEGER PRIMARY KEY, wall INTEGER NOT NULL, length INTEGER NOT NULL) STRICT;

-- What a bucket lacked after its latest call. The account of a shared one is 'host'.
CREATE TABLE levels (
    at INTEGER NOT NULL,
    account TEXT NOT NULL,
    limit_name TEXT NOT NULL,
    spent INTEGER NOT NULL,
    UNIQUE (account, limit_name)
) STRICT;
CREATE INDEX levels_by_time ON levels (at);
