//! Writes batches to the file, and keeps it within its bounds.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
};

use didbot_budget::{DAY, Micros};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use rusqlite::{Connection, Statement, ToSql, Transaction, TransactionBehavior, params};
use serde::Serialize;

use super::{
    file::{self, Error},
    queue::Batch,
    record::{Charge, Record},
    timeline::Reading,
};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// The most rows that one transaction removes for their age, so that it never takes long.
const MAX_EXPIRED_ROWS: i64 = 200_000;
/// The bytes of a row of `refusals`, a little overstated.
const REFUSAL_BYTES: &str =
    "48 + length(account) + length(route) + length(error) + coalesce(length(limit_name), 0)
     + coalesce(length(scopes), 0) + coalesce(length(collections), 0)";

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) keep: Micros,
    /// Past this, the oldest admitted calls are removed, starting with the refunded ones.
    pub(super) call_bytes: i64,
    /// Past this, the accounts with the most refusals lose their oldest.
    pub(super) refusal_bytes: i64,
}

pub(super) struct Database {
    connection: Connection,
    bounds: Bounds,
    /// At least the size of `refusals`. It is `None` until that is first measured.
    refusal_bytes: Option<i64>,
}

impl Database {
    pub(super) fn open(dir: &Path, bounds: Bounds) -> Result<Self, Error> {
        Ok(Self { connection: file::open_to_write(dir)?, bounds, refusal_bytes: None })
    }

    /// Writes `batch`, and the refunds among `in_flight`, whose rows are there already. It gives the
    /// charges that are still in flight. If it fails, nothing is written.
    pub(super) fn write(
        &mut self,
        batch: &Batch,
        in_flight: &[Arc<Charge>],
        now: Reading,
    ) -> Result<Vec<Arc<Charge>>, Error> {
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut still_in_flight = mark_refunds(&transaction, in_flight)?;
        still_in_flight.extend(add_charges(&transaction, batch)?);
        let added = add_refusals(&transaction, batch)?;
        add_the_rest(&transaction, batch, now)?;

        remove_expired(&transaction, now.at.saturating_sub(self.bounds.keep))?;
        let refusal_bytes = match self.refusal_bytes.map(|bytes| bytes + added) {
            Some(bytes) if bytes <= self.bounds.refusal_bytes => bytes,
            _ => trim_refusals(&transaction, self.bounds.refusal_bytes)?,
        };
        // SQLite tells the size of the whole file only, and refusals must take no room from calls.
        trim_calls(&transaction, self.bounds.call_bytes + refusal_bytes)?;
        transaction.commit()?;
        self.refusal_bytes = Some(refusal_bytes);
        Ok(still_in_flight)
    }
}

type Result<T, E = rusqlite::Error> = std::result::Result<T, E>;

fn mark_refunds(db: &Transaction<'_>, charges: &[Arc<Charge>]) -> Result<Vec<Arc<Charge>>> {
    let mut update = db.prepare_cached("UPDATE calls SET refunded = 1 WHERE at = ?")?;
    let mut in_flight = Vec::new();
    for charge in charges {
        match charge.is_refunded() {
            None => in_flight.push(Arc::clone(charge)),
            Some(true) => _ = update.execute([integer(charge.record.at)])?,
            Some(false) => {}
        }
    }
    Ok(in_flight)
}

fn add_charges(db: &Transaction<'_>, batch: &Batch) -> Result<Vec<Arc<Charge>>> {
    let mut insert = db.prepare_cached("INSERT OR IGNORE INTO calls VALUES (?,?,?,?,?,?,?,?)")?;
    let mut in_flight = Vec::new();
    for charge in &batch.charges {
        let is_refunded = charge.is_refunded();
        add(&mut insert, &charge.record, params![is_refunded == Some(true)])?;
        if is_refunded.is_none() {
            in_flight.push(Arc::clone(charge));
        }
    }
    Ok(in_flight)
}

/// Gives the bytes that it added.
fn add_refusals(db: &Transaction<'_>, batch: &Batch) -> Result<i64> {
    let mut records = Vec::from_iter(batch.refusals.values().flatten());
    records.sort_unstable_by_key(|record| record.at);
    let Some(first) = records.first().map(|record| integer(record.at)) else { return Ok(0) };

    let mut insert =
        db.prepare_cached("INSERT OR IGNORE INTO refusals VALUES (?,?,?,?,?,?,?,?,?,?,?,?)")?;
    for (record, it) in records.into_iter().filter_map(|it| Some((it, it.refused()?))) {
        let (count, wait) = (integer(it.count.min(u32::MAX.into())), it.wait.map(integer));
        add(&mut insert, record, params![count, it.error, it.limit, wait, it.is_enforced])?;
    }
    let added = format!("SELECT coalesce(sum({REFUSAL_BYTES}), 0) FROM refusals WHERE at >= ?");
    db.prepare_cached(&added)?.query_row([first], |row| row.get(0))
}

/// Runs `insert` with the columns that both tables start with, and then `rest`.
fn add(insert: &mut Statement<'_>, record: &Record, rest: &[&dyn ToSql]) -> Result<()> {
    let Record { at, account, call, .. } = record;
    let scopes = call.scopes().map(|(name, it)| (name, percent_encode(it, ESCAPED).to_string()));
    let (at, account, route, ops) = (integer(*at), account.as_str(), call.name(), call.ops());
    let (bytes, scopes) = (integer(call.bytes()), object(&scopes.collect()));
    let collections = object(&call.collections().collect());
    let first = params![at, account, route, ops, bytes, scopes, collections];
    insert.execute(rusqlite::params_from_iter(first.iter().chain(rest))).map(drop)
}

fn add_the_rest(db: &Transaction<'_>, batch: &Batch, now: Reading) -> Result<()> {
    for (&minute, &count) in &batch.unidentified {
        let add =
            "INSERT INTO unidentified VALUES (?1, ?2) ON CONFLICT DO UPDATE SET count = count + ?2";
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
    let clock = [integer(now.at), integer(now.wall)];
    db.prepare_cached("REPLACE INTO clock VALUES (1, ?, ?)")?.execute(clock).map(drop)
}

fn remove_expired(db: &Transaction<'_>, before: Micros) -> Result<()> {
    for table in ["calls", "refusals", "unidentified"] {
        let oldest = format!("SELECT at FROM {table} WHERE at < ? ORDER BY at LIMIT ?");
        db.prepare_cached(&format!("DELETE FROM {table} WHERE at IN ({oldest})"))?
            .execute([integer(before), MAX_EXPIRED_ROWS])?;
    }
    Ok(())
}

/// No budget bounds the calls that are refunded, so they must not push the others out.
fn trim_calls(db: &Transaction<'_>, max_bytes: i64) -> Result<()> {
    let used = || -> Result<i64> {
        let pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
        Ok((pragma("page_count")? - pragma("freelist_count")?) * pragma("page_size")?)
    };
    for which in ["WHERE refunded", ""] {
        let oldest = format!("SELECT at FROM calls {which} ORDER BY at LIMIT 1000");
        let remove = format!("DELETE FROM calls WHERE at IN ({oldest})");
        while used()? > max_bytes && db.execute(&remove, [])? > 0 {}
    }
    Ok(())
}

/// Leaves nine tenths of `max_bytes`, shared out max-min fairly: a row is removed only if its
/// account keeps as much as any other does. It gives the bytes that are left.
fn trim_refusals(db: &Transaction<'_>, max_bytes: i64) -> Result<i64> {
    let target = max_bytes / 10 * 9;
    let mut select =
        db.prepare(&format!("SELECT at, account, {REFUSAL_BYTES} FROM refusals ORDER BY at DESC"))?;
    let mut rows = select.query([])?;
    let (mut sizes, mut ranked, mut total) = (HashMap::<String, i64>::new(), Vec::new(), 0);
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
