//! Reads a journal, which a proxy may be writing at the same time.

use std::{collections::BTreeMap, path::Path};

use didbot_budget::Micros;
use didbot_serve::write_meter::{Account, Call};
use percent_encoding::percent_decode_str;
use rusqlite::{
    Connection, OptionalExtension, Row,
    types::{FromSql, FromSqlError, FromSqlResult, ValueRef},
};
use serde::de::DeserializeOwned;

use super::{
    file::{self, Error},
    record::{Outcome, Record, Refused},
    timeline::{END_OF_TIME, Reading},
};

/// Both tables are in the order of `at`, so SQLite merges them without sorting.
const RECORDS: &str = "
    SELECT at, account, route, ops, bytes, scopes, collections, refunded, NULL, NULL, NULL, NULL
    FROM calls WHERE at <= ?1
    UNION ALL
    SELECT at, account, route, ops, bytes, scopes, collections, enforced, error, limit_name, wait, count
    FROM refusals WHERE at <= ?1
    ORDER BY at";

/// Time goes on from here, so it must not be before any row: a new row could get that row's key.
const LAST_WRITE: &str = "
    SELECT max(at, coalesce((SELECT max(at) FROM calls), 0), coalesce((SELECT max(at) FROM refusals), 0)),
           wall
    FROM clock";

pub(crate) struct Reader(Connection);

impl Reader {
    /// `None` if `dir` has no journal yet.
    pub(crate) fn open(dir: &Path) -> Result<Option<Self>, Error> {
        Ok(file::open_to_read(dir)?.map(Self))
    }

    /// When the journal was last written.
    pub(crate) fn last_write(&self) -> Result<Option<Reading>, Error> {
        let reading = |row: &Row<'_>| Ok(Reading { at: moment(row, 0)?, wall: moment(row, 1)? });
        match self.0.query_row(LAST_WRITE, [], reading).optional()? {
            // Time goes on from this reading, so it must leave room.
            Some(it) if it.at > END_OF_TIME / 2 => {
                Err(Error::Damaged("its clock is absurd".into()))
            }
            reading => Ok(reading),
        }
    }

    /// Hands `visit` each record up to the moment `until`, oldest first.
    pub(crate) fn records(
        &self,
        until: Micros,
        mut visit: impl FnMut(&Record),
    ) -> Result<(), Error> {
        let mut statement = self.0.prepare(RECORDS)?;
        let mut rows = statement.query([until as i64])?;
        let mut last_at = 0;
        while let Some(row) = rows.next()? {
            let record = record(row)?;
            if !(last_at..=until).contains(&record.at) {
                return Err(Error::Damaged("its calls are out of order".into()));
            }
            last_at = record.at;
            visit(&record);
        }
        Ok(())
    }

    /// The writes with no verified account, by the start of their minute.
    pub(crate) fn unidentified(&self) -> Result<Vec<(Micros, u64)>, Error> {
        let mut statement = self.0.prepare("SELECT at, count FROM unidentified")?;
        let rows = statement.query_map([], |row| Ok((moment(row, 0)?, count(row, 1)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Each account's handle, with the time at which the PDS last gave it.
    pub(crate) fn handles(&self) -> Result<Vec<(Account, String, Micros)>, Error> {
        let mut statement = self.0.prepare("SELECT account, handle, at FROM handles")?;
        let rows =
            statement.query_map([], |row| Ok((account(row, 0)?, row.get(1)?, moment(row, 2)?)))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

fn record(row: &Row<'_>) -> rusqlite::Result<Record> {
    let mut call = Call::new(row.get_ref(2)?.as_str()?).with_bytes(row.get::<_, Amount>(4)?.0);
    if let Some(ops) = row.get(3)? {
        call = call.with_ops(ops);
    }
    for (name, value) in row.get::<_, Object<String>>(5)?.0 {
        call = call.with_scope(name, Vec::from_iter(percent_decode_str(&value)));
    }
    for (name, ops) in row.get::<_, Object<u32>>(6)?.0 {
        call = call.with_collection(name, ops);
    }
    let outcome = match (row.get(8)?, row.get(7)?) {
        (None, false) => Outcome::Admitted,
        (None, true) => Outcome::Refunded,
        (Some(error), is_enforced) => Outcome::Refused(Box::new(Refused {
            error,
            limit: row.get(9)?,
            wait: row.get::<_, Option<Amount>>(10)?.map(|wait| wait.0),
            is_enforced,
            count: count(row, 11)?,
        })),
    };
    Ok(Record { at: moment(row, 0)?, account: account(row, 1)?, call, outcome })
}

fn account(row: &Row<'_>, column: usize) -> rusqlite::Result<Account> {
    Ok(row.get_ref(column)?.as_str()?.parse().map_err(FromSqlError::other)?)
}

fn moment(row: &Row<'_>, column: usize) -> rusqlite::Result<Micros> {
    match row.get::<_, Amount>(column)?.0 {
        moment @ ..=END_OF_TIME => Ok(moment),
        moment => Err(rusqlite::Error::IntegralValueOutOfRange(column, moment as i64)),
    }
}

fn count(row: &Row<'_>, column: usize) -> rusqlite::Result<u64> {
    row.get::<_, u32>(column).map(u64::from)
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
