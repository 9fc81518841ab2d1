//! The open journal: it writes batches, and keeps the file within its bounds.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
};

use didbot_budget::{DAY, HOUR, Micros};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use rusqlite::{
    Connection, Result, ToSql, TransactionBehavior, params, params_from_iter, types::Value,
};
use serde::Serialize;

use super::{
    file::{self, Error, Stamps},
    level::StoredLevel,
    queue::{Batch, Calls},
    reader::{self, Reader},
    record::Record,
    timeline::{MINUTE, Reading, Start},
};

const TABLES: [&str; 7] =
    ["calls", "refusals", "unidentified", "handles", "clock", "stops", "levels"];
/// What `calls` and `refusals` have alike. Each has two more.
const COLUMNS: &str =
    "at, account, address, route, ops, bytes, scopes, collections, refunded, count,
                       status, held, limit_name, wait";
const VALUES: &str = "(?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// The most rows that one transaction removes for their age, so that it never takes long.
const MAX_EXPIRED_ROWS: i64 = 200_000;
const MAX_LOG_BYTES: u64 = 4 << 20;
/// The bytes of a row of `refusals`, a little overstated.
const REFUSAL_BYTES: &str =
    "56 + length(account) + length(route) + length(error) + coalesce(length(limit_name), 0)
     + coalesce(length(scopes), 0) + coalesce(length(collections), 0) + coalesce(length(address), 0)";

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) keep: Micros,
    /// Past this, admitted calls are removed: see [`trim_calls`].
    pub(super) call_bytes: i64,
    /// Past this, the accounts with the most refusals lose their oldest.
    pub(super) refusal_bytes: i64,
}

pub(super) struct Database {
    connection: Connection,
    dir: PathBuf,
    bounds: Bounds,
    /// The files as this process left them.
    pub(super) stamps: Stamps,
    /// At least the size of `refusals`. It is `None` until that is first measured.
    refusal_bytes: Option<i64>,
    last_checkpoint: Option<Micros>,
}

impl Database {
    pub(super) fn open(dir: &Path, bounds: Bounds) -> Result<Self, Error> {
        Ok(Self {
            connection: file::open_to_write(&dir.join(file::NAME))?,
            dir: dir.into(),
            bounds,
            stamps: Stamps::of(dir),
            refusal_bytes: None,
            last_checkpoint: None,
        })
    }

    /// Writes `batch` and the clock. If it fails, nothing is written.
    pub(super) fn write(
        &mut self,
        batch: &Batch,
        start: &Start,
        now: Reading,
    ) -> Result<(), Error> {
        let result = self.commit(batch, start, now);
        self.stamps.note_write(&Stamps::of(&self.dir), false);

        // We make the checkpoints, so we know when the database is ours to change. The hourly one
        // wipes expired rows from the log.
        let last_checkpoint = *self.last_checkpoint.get_or_insert(now.at);
        if (self.stamps.log_bytes() > MAX_LOG_BYTES || now.at > last_checkpoint + HOUR)
            && self.stamps.are_untouched(&Stamps::of(&self.dir))
        {
            // If it fails, the rows are safe in the log.
            self.last_checkpoint = file::checkpoint(&self.connection).ok().map(|()| now.at);
            self.stamps.note_write(&Stamps::of(&self.dir), true);
        }
        Ok(result?)
    }

    fn commit(&mut self, batch: &Batch, start: &Start, now: Reading) -> Result<()> {
        let db = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        add_calls(&db, batch)?;
        let added = add_refusals(&db, batch)?;
        add_unidentified_and_handles(&db, batch, now)?;
        set_levels(&db, batch)?;
        set_clock(&db, start, now)?;

        remove_expired(&db, reader::stops(&db).expiry(now.at, self.bounds.keep))?;
        let refusal_bytes = match self.refusal_bytes.map(|bytes| bytes + added) {
            Some(bytes) if bytes <= self.bounds.refusal_bytes => bytes,
            _ => trim_refusals(&db, self.bounds.refusal_bytes)?,
        };
        // SQLite tells the size of the whole file only, and refusals must take no room from calls.
        trim_calls(&db, self.bounds.call_bytes + refusal_bytes)?;
        db.commit()?;
        self.refusal_bytes = Some(refusal_bytes);
        Ok(())
    }

    /// Reads the whole file, and fails if it is damaged.
    pub(super) fn check(&self) -> Result<(), Error> {
        let verdict: String =
            self.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict == "ok" { Ok(()) } else { Err(Error::Damaged("it fails SQLite's check".into())) }
    }

    pub(super) fn has_all(&self, calls: &Calls) -> Result<bool, Error> {
        let mut select = self.connection.prepare("SELECT 1 FROM calls WHERE at = ?")?;
        let has = |record: &Record| select.exists([integer(record.at)]);
        Ok(calls.iter().map(has).find(|has| *has != Ok(true)).unwrap_or(Ok(true))?)
    }

    /// Reads on in files that have lost their names.
    pub(super) fn into_reader(self) -> Reader {
        Reader::new(self.connection)
    }

    pub(super) fn close(self) -> Result<(), Error> {
        file::close(self.connection)
    }
}

/// Adds all that can be read of `source` to the journal at `path`, unless that has it already.
pub(super) fn copy(source: Option<&Reader>, path: &Path) -> Result<(), Error> {
    let mut connection = file::open_to_write(path)?;
    for (source, table) in source.iter().flat_map(|source| TABLES.map(|table| (source, table))) {
        let select = format!("SELECT * FROM {table}");
        let columns = Vec::from_iter(connection.prepare(&select)?.column_names().map(String::from));
        // Format 1 has only the first of them.
        let values = |row: &rusqlite::Row<'_>| -> Result<Vec<Value>> {
            (1..row.as_ref().column_count())
                .take(columns.len())
                .map(|index| row.get(index))
                .collect()
        };
        let mut rows = source.rows(table, values).peekable();
        let Some(width) = rows.peek().map(Vec::len) else { continue };
        let (names, marks) = (columns[..width].join(","), vec!["?"; width].join(","));
        let insert = format!("INSERT OR IGNORE INTO {table} ({names}) VALUES ({marks})");
        // Short transactions keep the log small, so that a copy needs no more room than its source.
        while rows.peek().is_some() {
            let db = connection.transaction()?;
            for row in rows.by_ref().take(50_000) {
                match db
                    .prepare_cached(&insert)?
                    .execute(params_from_iter(row))
                    .map_err(Error::from)
                {
                    Ok(_) | Err(Error::Damaged(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            db.commit()?;
            file::checkpoint(&connection)?;
        }
    }
    file::close(connection)
}

fn add_calls(db: &Connection, batch: &Batch) -> Result<()> {
    let insert = format!("REPLACE INTO calls ({COLUMNS}, error, exempt) VALUES {VALUES}");
    let add_call = |record: &Record| {
        let error = record.refused().map(|refused| &refused.error);
        add(db, &insert, record, [&error, &record.was_exempt])
    };
    batch.calls.iter().try_for_each(add_call)?;
    for &at in &batch.withdrawn {
        db.prepare_cached("DELETE FROM calls WHERE at = ?")?.execute([integer(at)])?;
    }
    for record in batch.refunds.values() {
        let merge = "UPDATE calls SET count = min(count, 1 << 31) + ?1 WHERE at = (SELECT at FROM calls
                     WHERE refunded AND account = ?2 AND address IS ?3 AND at >= ?4 AND at < ?4 + ?5)";
        let ((account, address), minute) = (payer(record), record.at - record.at % MINUTE);
        let values = params![count(record), account, address, integer(minute), integer(MINUTE)];
        if db.prepare_cached(merge)?.execute(values)? == 0 {
            add_call(record)?;
        }
    }
    Ok(())
}

/// Gives the bytes that it added.
fn add_refusals(db: &Connection, batch: &Batch) -> Result<i64> {
    let insert = format!("REPLACE INTO refusals ({COLUMNS}, error, enforced) VALUES {VALUES}");
    let mut records = Vec::from_iter(batch.refusals.values().flatten());
    records.sort_unstable_by_key(|record| record.at);
    let Some(first) = records.first().map(|record| integer(record.at)) else { return Ok(0) };
    for record in records {
        let (error, is_enforced) =
            record.refused().map_or(("", false), |refused| (&refused.error, refused.is_enforced));
        add(db, &insert, record, [&error, &is_enforced])?;
    }
    let added = format!("SELECT coalesce(sum({REFUSAL_BYTES}), 0) FROM refusals WHERE at >= ?");
    db.prepare_cached(&added)?.query_row([first], |row| row.get(0))
}

/// Runs `insert` with the values of [`COLUMNS`], and then `rest`.
fn add(db: &Connection, insert: &str, record: &Record, rest: [&dyn ToSql; 2]) -> Result<()> {
    let (call, (account, address)) = (&record.call, payer(record));
    let escaped = |(name, value)| (name, percent_encode(value, ESCAPED).to_string());
    let first = params![
        integer(record.at),
        account,
        address,
        call.name(),
        call.ops(),
        integer(call.bytes()),
        object(&call.scopes().map(escaped).collect()),
        object(&call.collections().collect()),
        record.is_refunded,
        count(record),
        record.status.map(|status| status.as_u16()),
        (record.held > 0).then(|| integer(record.held)),
        record.refused().and_then(|refused| refused.limit.as_deref()),
        record.refused().and_then(|refused| refused.wait.map(integer)),
    ];
    db.prepare_cached(insert)?.execute(params_from_iter(first.iter().chain(&rest))).map(drop)
}

/// The columns `account` and `address`.
fn payer(record: &Record) -> (&str, Option<String>) {
    match record.account.address() {
        Some(address) => ("", Some(address.to_string())),
        None => (record.account.as_str(), None),
    }
}

fn count(record: &Record) -> i64 {
    integer(record.count.min(1 << 30))
}

fn add_unidentified_and_handles(db: &Connection, batch: &Batch, now: Reading) -> Result<()> {
    for (&minute, &count) in &batch.unidentified {
        let add = "INSERT INTO unidentified VALUES (?1, ?2)
                   ON CONFLICT DO UPDATE SET count = min(count, 1 << 31) + ?2";
        db.prepare_cached(add)?.execute([integer(minute), integer(count)])?;
    }
    for (account, handle) in &batch.handles {
        let values = params![account.as_str(), handle, integer(now.at)];
        db.prepare_cached("REPLACE INTO handles VALUES (?, ?, ?)")?.execute(values)?;
    }
    if !batch.handles.is_empty() {
        // Handles expire later than calls do, since one is asked for only every few hours.
        let expire = "DELETE FROM handles WHERE at < (SELECT min(at) FROM calls) - ?1
                                            AND at < coalesce((SELECT min(at) FROM refusals), ?2) - ?1";
        db.prepare_cached(expire)?.execute([integer(DAY), i64::MAX])?;
    }
    Ok(())
}

fn set_levels(db: &Connection, batch: &Batch) -> Result<()> {
    let mut replace = db.prepare_cached("REPLACE INTO levels VALUES (?, ?, ?, ?)")?;
    batch.levels.iter().try_for_each(|StoredLevel { at, account, limit, spent }| {
        replace.execute(params![integer(*at), account.as_str(), limit, integer(*spent)]).map(drop)
    })
}

fn set_clock(db: &Connection, start: &Start, now: Reading) -> Result<()> {
    if let Some(stop) = start.stop {
        let values = [stop.from.at, stop.from.wall, stop.length].map(integer);
        db.prepare_cached("INSERT OR IGNORE INTO stops VALUES (?, ?, ?)")?.execute(values)?;
    }
    let (boot_id, boot_at) = start.boot.as_ref().map(|boot| (&boot.id, integer(boot.at))).unzip();
    let values = params![integer(now.at), integer(now.wall), boot_id, boot_at];
    db.prepare_cached("REPLACE INTO clock VALUES (1, ?, ?, ?, ?)")?.execute(values).map(drop)
}

fn remove_expired(db: &Connection, before: Micros) -> Result<()> {
    for table in ["calls", "refusals", "unidentified", "stops", "levels"] {
        let oldest = format!("SELECT at FROM {table} WHERE at < ? ORDER BY at LIMIT ?");
        db.prepare_cached(&format!("DELETE FROM {table} WHERE at IN ({oldest})"))?
            .execute([integer(before), MAX_EXPIRED_ROWS])?;
    }
    Ok(())
}

/// Refunded calls go first, then the calls of addresses, those that failed first. Anyone can make
/// these, so they must not push out what accounts have spent.
fn trim_calls(db: &Connection, max_bytes: i64) -> Result<()> {
    let used = || -> Result<i64> {
        let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
        Ok((pragma("page_count")? - pragma("freelist_count")?) * pragma("page_size")?)
    };
    for which in
        ["WHERE refunded", "WHERE address IS NOT NULL ORDER BY status < 400, at", "ORDER BY at"]
    {
        let remove =
            format!("DELETE FROM calls WHERE at IN (SELECT at FROM calls {which} LIMIT 1000)");
        while used()? > max_bytes && db.execute(&remove, [])? > 0 {}
    }
    Ok(())
}

/// Leaves nine tenths of `max_bytes`, shared out max-min fairly: a row is removed only if its
/// account keeps as much as any other does. All addresses count as one account. It gives the bytes
/// that are left.
fn trim_refusals(db: &Connection, max_bytes: i64) -> Result<i64> {
    let target = max_bytes / 10 * 9;
    let mut select = db.prepare(&format!(
        "SELECT at, CAST(coalesce(account, '') AS BLOB), coalesce({REFUSAL_BYTES}, 0)
         FROM refusals ORDER BY at DESC"
    ))?;
    let mut rows = select.query([])?;
    let (mut sizes, mut ranked, mut total) = (HashMap::<Vec<u8>, i64>::new(), Vec::new(), 0);
    while let Some(row) = rows.next()? {
        let (at, bytes): (i64, i64) = (row.get(0)?, row.get(2)?);
        let with_newer_rows = sizes.entry(row.get(1)?).or_default();
        *with_newer_rows += bytes;
        ranked.push((*with_newer_rows, at, bytes));
        total += bytes;
    }
    if total <= target {
        return Ok(total);
    }
    ranked.sort_unstable();
    let mut delete = db.prepare("DELETE FROM refusals WHERE at = ?")?;
    while total > target
        && let Some((_, at, bytes)) = ranked.pop()
    {
        delete.execute([at])?;
        total -= bytes;
    }
    Ok(total)
}

/// SQLite's integers are signed, and a request can claim any length.
fn integer(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

fn object(entries: &BTreeMap<&str, impl Serialize>) -> Option<String> {
    (!entries.is_empty()).then(|| serde_json::to_string(entries).expect("its keys are text"))
}
