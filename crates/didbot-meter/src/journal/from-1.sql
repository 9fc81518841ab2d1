-- Turns format 1 into format 2, which schema.sql describes. No row is rewritten.

ALTER TABLE calls ADD COLUMN count INTEGER NOT NULL DEFAULT 1;
ALTER TABLE calls ADD COLUMN address TEXT;
ALTER TABLE calls ADD COLUMN status INTEGER;
ALTER TABLE calls ADD COLUMN held INTEGER;
ALTER TABLE calls ADD COLUMN exempt INTEGER;
ALTER TABLE calls ADD COLUMN error TEXT;
ALTER TABLE calls ADD COLUMN limit_name TEXT;
ALTER TABLE calls ADD COLUMN wait INTEGER;
DROP INDEX IF EXISTS refunded_calls;
CREATE INDEX refunded_calls ON calls (account, address, at) WHERE refunded;
CREATE INDEX address_calls ON calls (status < 400, at) WHERE address IS NOT NULL;

ALTER TABLE refusals ADD COLUMN refunded INTEGER NOT NULL DEFAULT 0;
ALTER TABLE refusals ADD COLUMN address TEXT;
ALTER TABLE refusals ADD COLUMN status INTEGER;
ALTER TABLE refusals ADD COLUMN held INTEGER;

ALTER TABLE clock ADD COLUMN boot_id TEXT;
ALTER TABLE clock ADD COLUMN boot_at INTEGER;

CREATE TABLE stops (at INTEGER PRIMARY KEY, wall INTEGER NOT NULL, length INTEGER NOT NULL) STRICT;

CREATE TABLE levels (
    at INTEGER NOT NULL,
    account TEXT NOT NULL,
    limit_name TEXT NOT NULL,
    spent INTEGER NOT NULL,
    UNIQUE (account, limit_name)
) STRICT;
CREATE INDEX levels_by_time ON levels (at);
