//! Writes a journal of calls in the past, which a test could not wait for.

use std::{path::Path, time::UNIX_EPOCH};

use rusqlite::{Connection, params};

pub const SECOND: i64 = 1_000_000;
pub const HOUR: i64 = 3_600 * SECOND;

/// The journal is complete when this is dropped.
pub struct PastCalls {
    connection: Connection,
    now: i64,
}

impl PastCalls {
    pub fn new(dir: &Path) -> Self {
        let connection = Connection::open(dir.join("journal.sqlite")).expect("a writable folder");
        let now = UNIX_EPOCH.elapsed().expect("it is past 1970").as_micros() as i64;
        let schema = include_str!("../../../crates/didbot-meter/src/journal/schema.sql");
        let start = format!(
            "PRAGMA application_id = 0x6469646a; PRAGMA user_version = 2;
             BEGIN; {schema} INSERT INTO clock (id, at, wall) VALUES (1, {now}, {now});"
        );
        connection.execute_batch(&start).expect("a new journal");
        Self { connection, now }
    }

    /// A call that was admitted so many microseconds `ago`. No two may have the same time.
    pub fn admit(&self, ago: i64, did: &str, route: &str, ops: u32, bytes: u32) {
        let insert = "INSERT INTO calls (at, account, route, ops, bytes, refunded, status, exempt)
                      VALUES (?, ?, ?, ?, ?, 0, 200, 0)";
        self.run(insert, params![self.now - ago, did, route, ops, bytes]);
    }

    /// A `createRecord` that `limit` refused.
    pub fn refuse(&self, ago: i64, did: &str, limit: &str, wait: i64) {
        let insert = "INSERT INTO refusals
                          (at, account, route, ops, bytes, count, error, limit_name, wait, enforced)
                      VALUES (?, ?, 'createRecord', 1, 300, 1, 'RateLimitExceeded', ?, ?, 1)";
        self.run(insert, params![self.now - ago, did, limit, wait]);
    }

    pub fn name(&self, did: &str, handle: &str) {
        self.run("INSERT INTO handles VALUES (?, ?, ?)", params![did, handle, self.now]);
    }

    fn run(&self, insert: &str, values: impl rusqlite::Params) {
        let inserted =
            self.connection.prepare_cached(insert).and_then(|mut insert| insert.execute(values));
        inserted.expect("a new row");
    }
}

impl Drop for PastCalls {
    fn drop(&mut self) {
        self.connection.execute_batch("COMMIT").expect("room on the disk");
    }
}
