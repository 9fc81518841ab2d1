//! How far an import has come.
//!
//! Each record's key is fixed before anything is sent, and a PDS will not create a key twice, so
//! no record can be repeated. A batch is written whole or not at all, and one at a time, so what
//! the PDS holds is always the start of the file.

use std::{
    fs,
    io::{ErrorKind, Write},
    path::PathBuf,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    input::Input,
    pds::Pds,
    records::{self, Record},
};

const CLOCK_BITS: u32 = 10;

#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    #[serde(skip)]
    path: PathBuf,
    did: String,
    keys: Keys,
    /// How many are known to be written, and their digest.
    records: u64,
    digest: u64,
}

/// The first record's TID: the microsecond at which the import began, and a clock's number. Each
/// record's key is a microsecond later than the last's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Keys(u64);

impl Keys {
    /// The clock's number is random, to keep apart imports that begin together.
    fn from_now() -> Result<Self> {
        let now: u64 = SystemTime::UNIX_EPOCH.elapsed()?.as_micros().try_into()?;
        Ok(Self(now << CLOCK_BITS | rand::random_range(0..1 << CLOCK_BITS)))
    }

    /// A record's key, in sortable base 32.
    pub(crate) fn of(self, record: &Record) -> String {
        let tid = self.0.wrapping_add(record.index << CLOCK_BITS);
        let digit =
            |place: u32| b"234567abcdefghijklmnopqrstuvwxyz"[(tid >> (5 * place)) as usize % 32];
        (0..13).rev().map(|place| char::from(digit(place))).collect()
    }
}

impl Progress {
    /// Reads what an earlier run noted, or begins.
    pub(crate) fn load(path: PathBuf, did: &str) -> Result<Self> {
        let unreadable = || format!("cannot read the progress in {}", path.display());
        let noted: Self = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let keys = Keys::from_now()?;
                return Ok(Self { path, did: did.into(), keys, records: 0, digest: 0 });
            }
            read => {
                serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?
            }
        };
        let (name, other) = (path.display(), &noted.did);
        ensure!(other == did, "{name} is of an import into {other}; give another with --progress");
        Ok(Self { path, ..noted })
    }

    /// Checks that `input` still starts with what was imported, then passes the records that an
    /// earlier run wrote but was stopped before it could note.
    pub(crate) async fn catch_up(&mut self, input: &Input, pds: &Pds) -> Result<()> {
        let mut records = records::read(input)?;
        let last = records.by_ref().take(self.records.try_into()?).last().transpose()?;
        ensure!(
            last.map_or(0, |record| record.digest) == self.digest,
            "the first {} records of {} have changed since they were imported; put them back, or \
             remove {} to import the whole file again",
            self.records,
            input.name.display(),
            self.path.display(),
        );
        while let Some(record) = records.next().transpose()?
            && self.finds(&record, pds).await?
        {
            self.pass(&record);
        }
        Ok(())
    }

    /// Whether the PDS has `record`.
    pub(crate) async fn finds(&self, record: &Record, pds: &Pds) -> Result<bool> {
        let key = self.keys.of(record);
        let Some(held) = pds.record(&record.collection, &key).await? else { return Ok(false) };
        // Only strings are compared, since a PDS may spell blobs, bytes and numbers in its own way.
        let mut fields = record.value.as_object().into_iter().flatten();
        ensure!(
            fields.all(|(name, value)| !value.is_string() || held[name] == *value),
            "line {}: the PDS holds another record under its key, {key}. If that is not this line \
             from before an edit, move the lines from here on to a new file and import that",
            record.line,
        );
        Ok(true)
    }

    /// Notes that all up to `record` are written.
    pub(crate) fn pass(&mut self, record: &Record) {
        (self.records, self.digest) = (record.index + 1, record.digest);
    }

    /// Replaces the file in one step, so that no crash leaves half of it.
    pub(crate) fn save(&self) -> Result<()> {
        let draft = self.path.with_added_extension("new");
        let save = || {
            let mut file = fs::File::create(&draft)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)
        };
        save().with_context(|| format!("cannot note the progress in {}", self.path.display()))
    }

    pub(crate) fn did(&self) -> &str {
        &self.did
    }

    pub(crate) fn keys(&self) -> Keys {
        self.keys
    }

    pub(crate) fn records(&self) -> u64 {
        self.records
    }
}
