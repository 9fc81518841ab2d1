//! Reads a journal of any format so far, which a proxy may be writing at the same time.
//!
//! A row or a page that cannot be read costs only itself. It is counted, and the reading goes on.

use std::{
    cell::Cell,
    collections::BTreeMap,
    iter,
    path::{Path, PathBuf},
};

use didbot_budget::Micros;
use didbot_serve::write_meter::{Account, Call};
use http::StatusCode;
use percent_encoding::percent_decode_str;
use rusqlite::{
    Connection, Result, Row,
    types::{FromSql, FromSqlError, FromSqlResult, ValueRef},
};
use serde::de::DeserializeOwned;

use super::{
    file::{self, Error, Stamp},
    level::StoredLevel,
    record::{Record, Refused},
    timeline::{Boot, END_OF_TIME, LATEST_START, MINUTE, Reading, Stop, Stops},
};

const ROWS_PER_QUERY: usize = 1_024;

pub(crate) struct Reader {
    connection: Connection,
    /// The file as it was opened, if no lock keeps a writer from changing it.
    unlocked: Option<(PathBuf, Option<Stamp>)>,
    bad_rows: Cell<u64>,
    has_bad_pages: Cell<bool>,
}

impl Reader {
    /// `None` if `dir` has no journal yet.
    pub(crate) fn open(dir: &Path) -> Result<Option<Self>, Error> {
        let path = dir.join(file::NAME);
        let stamp = Stamp::of(&path);
        Ok(file::open_to_read(&path)?.map(|(connection, is_locked)| Self {
            unlocked: (!is_locked).then_some((path, stamp)),
            ..Self::new(connection)
        }))
    }

    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, unlocked: None, bad_rows: 0.into(), has_bad_pages: false.into() }
    }

    /// The rows so far that were left out for their values.
    pub(crate) fn bad_rows(&self) -> u64 {
        self.bad_rows.get()
    }

    /// Whether some part of the file could not be read at all.
    pub(crate) fn has_bad_pages(&self) -> bool {
        self.has_bad_pages.get()
    }

    /// Whether a proxy has started since, and has written under this reader.
    pub(crate) fn is_outdated(&self) -> bool {
        self.unlocked.as_ref().is_some_and(|(path, stamp)| Stamp::of(path) != *stamp)
    }

    /// When the journal was last written. No record is later.
    ///
    /// If the table `clock` does not tell, it is the time of the last record, which is taken to be
    /// `wall` on the wall clock.
    pub(crate) fn last_write(&self, wall: Micros) -> Option<Reading> {
        let number = |query: &str, at: Micros| {
            let of_table = |table| {
                let query = query.replace("{table}", table);
                self.connection.query_row(&query, [at as i64], |row| moment(row, 0)).ok()
            };
            ["calls", "refusals"].map(of_table).into_iter().flatten()
        };
        let last_until = |at| number("SELECT max(at) FROM {table} WHERE at <= ?", at).max();
        let count = |query, at| number(query, at).sum::<u64>();
        // If rows are later than the clock, either it or they are wrong. The majority decides.
        let is_sound = |clock: &Reading| {
            let later = count("SELECT count(*) FROM {table} WHERE at > ?", clock.at + MINUTE);
            let earlier = || count("SELECT count(*) FROM {table} WHERE at <= ?", clock.at + MINUTE);
            clock.at <= LATEST_START && (later == 0 || later <= earlier())
        };
        let clock = |row: &Row<'_>| Ok(Reading { at: moment(row, 2)?, wall: moment(row, 3)? });
        match self.rows("clock", clock).find(is_sound) {
            Some(clock) => Some(Reading {
                at: last_until(clock.at + MINUTE).unwrap_or(0).max(clock.at),
                ..clock
            }),
            None => last_until(LATEST_START).map(|at| Reading { at, wall }),
        }
    }

    pub(super) fn last_boot(&self) -> Option<Boot> {
        let boot = |row: &Row<'_>| Ok(Boot { id: row.get(0)?, at: moment(row, 1)? });
        self.connection.query_row("SELECT boot_id, boot_at FROM clock", [], boot).ok()
    }

    /// At least as long as any call was held.
    pub(crate) fn longest_hold(&self) -> Micros {
        self.connection
            .query_row("SELECT max(held) FROM calls", [], |row| moment(row, 0))
            .unwrap_or(0)
    }

    /// Every record up to the moment `now`, oldest first.
    pub(crate) fn records(&self, now: Reading) -> impl Iterator<Item = Record> {
        let sound = move |read: fn(&Row<'_>) -> Result<Record>| {
            move |row: &Row<'_>| match read(row)? {
                record if record.at <= now.at => Ok(record),
                record => Err(rusqlite::Error::IntegralValueOutOfRange(1, record.at as i64)),
            }
        };
        let mut calls = self.rows("calls", sound(charged)).peekable();
        let mut refusals = self.rows("refusals", sound(uncharged)).peekable();
        let (correct, mut last_at) = (stops(&self.connection).correction(now), 0);
        iter::from_fn(move || {
            let next_refusal = refusals.peek().map_or(Micros::MAX, |refusal| refusal.at);
            let record =
                calls.next_if(|call| call.at <= next_refusal).or_else(|| refusals.next())?;
            // A meter's clock must not go back, even if damage has put rows out of order.
            last_at = correct(record.at).max(last_at);
            Some(Record { at: last_at, ..record })
        })
    }

    /// The levels up to the moment `now`, oldest first.
    pub(super) fn levels(&self, now: Reading) -> Vec<StoredLevel> {
        // Format 1 has none.
        if !self.connection.table_exists(None, "levels").unwrap_or(false) {
            return Vec::new();
        }
        let correct = stops(&self.connection).correction(now);
        let level = |row: &Row<'_>| {
            let (at, spent) = (correct(moment(row, 1)?), row.get::<_, Amount>(4)?.0);
            Ok(StoredLevel { at, account: parse(row, 2)?, limit: row.get(3)?, spent })
        };
        let mut levels =
            Vec::from_iter(self.rows("levels", level).filter(|level| level.at <= now.at));
        levels.sort_unstable_by_key(|level| level.at);
        levels
    }

    /// The calls among the last `count` that stayed charged, at the times that the file has.
    pub(super) fn last_calls(&self, count: usize) -> impl Iterator<Item = Record> {
        let query = "SELECT at FROM calls ORDER BY at DESC LIMIT 1 OFFSET ?";
        let key = self.connection.query_row(query, [count as i64], |row| row.get(0));
        self.rows_after(key.unwrap_or(i64::MIN), "calls", charged).filter(|call| !call.is_refunded)
    }

    /// The writes with no verified account up to the moment `now`, by the start of their minute.
    pub(super) fn unidentified(&self, now: Reading) -> impl Iterator<Item = (Micros, u64)> {
        let correct = stops(&self.connection).correction(now);
        let minute = |row: &Row<'_>| Ok((moment(row, 1)?, row.get::<_, u32>(2)?.into()));
        let minutes = self.rows("unidentified", minute).filter(move |(at, _)| *at <= now.at);
        minutes.map(move |(at, count)| (correct(at), count))
    }

    /// Each account's handle, with the time at which the PDS last gave it.
    pub(crate) fn handles(&self) -> impl Iterator<Item = (Account, String, Micros)> {
        self.rows("handles", |row| Ok((parse(row, 1)?, row.get(2)?, moment(row, 3)?)))
    }

    /// Each row of `table` that `read` accepts. Column 0 is the row's key, and the table's follow.
    pub(super) fn rows<T>(
        &self,
        table: &str,
        read: impl Fn(&Row<'_>) -> Result<T>,
    ) -> impl Iterator<Item = T> {
        self.rows_after(i64::MIN, table, read)
    }

    fn rows_after<T>(
        &self,
        key: i64,
        table: &str,
        read: impl Fn(&Row<'_>) -> Result<T>,
    ) -> impl Iterator<Item = T> {
        let query = format!("SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid");
        let mut cursor = Some(key);
        let some_rows = move || {
            let (mut last, mut values) = (cursor?, Vec::with_capacity(ROWS_PER_QUERY));
            let has_ended = self.query(&query, last, ROWS_PER_QUERY, |key, row| {
                last = key;
                match read(row) {
                    Ok(value) => values.push(value),
                    Err(_) => self.bad_rows.update(|count| count + 1),
                }
            });
            cursor = match has_ended {
                Ok(has_ended) => (!has_ended).then_some(last),
                Err(_) => {
                    self.has_bad_pages.set(true);
                    self.end_of_damage(&query, last.max(0))
                }
            };
            Some(values)
        };
        iter::from_fn(some_rows).flatten()
    }

    /// Visits up to `max` rows with keys past `after`, and says whether the table has ended.
    fn query(
        &self,
        query: &str,
        after: i64,
        max: usize,
        mut visit: impl FnMut(i64, &Row<'_>),
    ) -> Result<bool> {
        let mut statement = self.connection.prepare_cached(query)?;
        let mut rows = statement.query([after])?;
        for _ in 0..max {
            let Some(row) = rows.next()? else { return Ok(true) };
            match row.get(0)? {
                key if key > after => visit(key, row),
                key => return Err(rusqlite::Error::IntegralValueOutOfRange(0, key)),
            }
        }
        Ok(false)
    }

    /// The least key past `bad` from which `query` works again. SQLite can seek to any page that is
    /// whole, so we gallop over the damage and then bisect.
    fn end_of_damage(&self, query: &str, mut bad: i64) -> Option<i64> {
        let works = |after| self.query(query, after, 1, |_, _| {}).is_ok();
        let mut good =
            (0..63).filter_map(|bits| bad.checked_add(1 << bits)).find(|&key| works(key))?;
        while good - bad > 1 {
            let middle = bad.midpoint(good);
            if works(middle) { good = middle } else { bad = middle }
        }
        Some(good)
    }
}

/// Format 1 has none.
pub(super) fn stops(connection: &Connection) -> Stops {
    let stop = |row: &Row<'_>| {
        let from = Reading { at: moment(row, 0)?, wall: moment(row, 1)? };
        Ok(Stop { from, length: moment(row, 2)? })
    };
    let read = || -> Result<_> {
        let mut query =
            connection.prepare_cached("SELECT at, wall, length FROM stops ORDER BY at")?;
        Ok(query.query_map([], stop)?.flatten().collect())
    };
    Stops(read().unwrap_or_default())
}

/// A row of `calls`.
fn charged(row: &Row<'_>) -> Result<Record> {
    Ok(Record {
        is_refunded: row.get(8)?,
        count: added::<u32>(row, 9)?.map_or(1, u64::from),
        was_exempt: added(row, 13)?,
        refusal: refusal(row, 14, true)?,
        ..record(row, 10)?
    })
}

/// A row of `refusals`.
fn uncharged(row: &Row<'_>) -> Result<Record> {
    Ok(Record {
        count: row.get::<_, u32>(8)?.into(),
        refusal: refusal(row, 9, row.get(12)?)?,
        is_charged: false,
        is_refunded: added(row, 13)?.unwrap_or(false),
        ..record(row, 14)?
    })
}

/// The three columns from `error` on.
fn refusal(row: &Row<'_>, error: usize, is_enforced: bool) -> Result<Option<Box<Refused>>> {
    let (limit, wait) =
        (added(row, error + 1)?, added::<Amount>(row, error + 2)?.map(|wait| wait.0));
    let error = added::<String>(row, error)?.filter(|error| !error.is_empty());
    Ok(error.map(|error| Box::new(Refused { error, limit, wait, is_enforced })))
}

/// The columns that both tables have: their first seven, and three from `address` on.
fn record(row: &Row<'_>, address: usize) -> Result<Record> {
    let mut call = Call::new(row.get_ref(3)?.as_str()?).with_bytes(row.get::<_, Amount>(5)?.0);
    if let Some(ops) = row.get(4)? {
        call = call.with_ops(ops);
    }
    for (name, value) in row.get::<_, Object<String>>(6)?.0 {
        call = call.with_scope(name, Vec::from_iter(percent_decode_str(&value)));
    }
    for (name, ops) in row.get::<_, Object<u32>>(7)?.0 {
        call = call.with_collection(name, ops);
    }
    let account = match added::<String>(row, address)? {
        Some(_) => Account::from_address(parse(row, address)?),
        None => parse(row, 2)?,
    };
    let status = added(row, address + 1)?.map(StatusCode::from_u16).transpose();
    Ok(Record {
        status: status.map_err(FromSqlError::other)?,
        held: added::<Amount>(row, address + 2)?.map_or(0, |held| held.0),
        ..Record::new(moment(row, 1)?, account, call)
    })
}

/// A column that format 1 lacks.
fn added<T: FromSql>(row: &Row<'_>, column: usize) -> Result<Option<T>> {
    if column < row.as_ref().column_count() { row.get(column) } else { Ok(None) }
}

fn parse<T>(row: &Row<'_>, column: usize) -> Result<T>
where
    T: std::str::FromStr<Err: std::error::Error + Send + Sync + 'static>,
{
    Ok(row.get_ref(column)?.as_str()?.parse().map_err(FromSqlError::other)?)
}

fn moment(row: &Row<'_>, column: usize) -> Result<Micros> {
    match row.get::<_, Amount>(column)?.0 {
        moment @ ..=END_OF_TIME => Ok(moment),
        moment => Err(rusqlite::Error::IntegralValueOutOfRange(column, moment as i64)),
    }
}

/// An integer that is not negative.
struct Amount(u64);

impl FromSql for Amount {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let value = value.as_i64()?;
        value.try_into().map(Self).map_err(|_| FromSqlError::OutOfRange(value))
    }
}

/// A JSON object, or `NULL` for an empty one.
struct Object<T>(BTreeMap<String, T>);

impl<T: DeserializeOwned> FromSql for Object<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let object = value.as_str_or_null()?.map(serde_json::from_str).transpose();
        Ok(Self(object.map_err(FromSqlError::other)?.unwrap_or_default()))
    }
}
