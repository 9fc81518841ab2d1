//! The journal's files: how they are opened, which format they have, and whether they are still
//! the ones that this process opened.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, Read},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};

pub(super) const NAME: &str = "journal.sqlite";
/// What SQLite adds to the name for the database, its write-ahead log, and that log's index.
const SUFFIXES: [&str; 3] = ["", "-wal", "-shm"];
const LOCK_NAME: &str = "journal.lock";
const RESERVE_NAME: &str = "journal.reserve";
/// Room for a full queue.
const RESERVE_BYTES: u64 = 12 << 20;
const FORMAT: i32 = 2;
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"didj");
const BUSY_TIMEOUT: Duration = Duration::from_millis(250);

/// Each message goes on from "the journal".
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("is damaged ({0})")]
    Damaged(String),
    #[error("is locked by another process")]
    Locked,
    #[error("has format {0}, and this version of didbot-meter knows formats up to {FORMAT}")]
    Newer(i32),
    #[error("cannot be used ({0})")]
    Unusable(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Unusable(error.to_string())
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DatabaseBusy | DatabaseLocked) => Self::Locked,
            // Our statements fit our schema, so if one fails, a table or a value is not ours.
            None | Some(Unknown | ConstraintViolation | TypeMismatch | TooBig) => {
                Self::Damaged(error.to_string())
            }
            Some(DatabaseCorrupt | NotADatabase) => Self::Damaged(error.to_string()),
            Some(SystemIoFailure) => Self::Unusable(format!("{error}; is the disk full?")),
            Some(_) => Self::Unusable(error.to_string()),
        }
    }
}

/// Makes this process the only writer in `dir`, until the result is dropped.
pub(super) fn lock(dir: &Path) -> Result<File, Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let file = create_private(&dir.join(LOCK_NAME))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::Locked),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Takes room on the disk, so that the last write before a stop finds some even if the disk is full.
pub(super) fn make_reserve(dir: &Path) -> io::Result<()> {
    let mut reserve = create_private(&dir.join(RESERVE_NAME))?;
    let lacking = RESERVE_BYTES.saturating_sub(reserve.metadata()?.len());
    io::copy(&mut io::repeat(0).take(lacking), &mut reserve)
        .map(drop)
        .or_else(|_| free_reserve(dir))
}

pub(super) fn free_reserve(dir: &Path) -> io::Result<()> {
    unless_absent(fs::remove_file(dir.join(RESERVE_NAME)))
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

/// Opens the journal at `path`. It is made if it does not exist, and brought to today's format.
pub(super) fn open_to_write(path: &Path) -> Result<Connection, Error> {
    // SQLite gives its other files the permissions of this one. We open it ourselves only if it is
    // new, because closing a file drops every lock that the process has on it.
    if !path.exists() {
        create_private(path)?;
    }
    fs::set_permissions(path, Permissions::from_mode(0o600))?;

    let mut connection = open(path, "mode=rw")?;
    let format = format_of(&connection)?;
    // With a write-ahead log, readers never hold up the writer. With NORMAL, a commit survives the
    // process, and a power cut can undo the last commits but cannot damage the file.
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0;
         PRAGMA secure_delete = ON",
    )?;
    let transaction = connection.transaction()?;
    match format {
        None => transaction.execute_batch(include_str!("schema.sql"))?,
        Some(1) => transaction.execute_batch(include_str!("from-1.sql"))?,
        Some(_) => {}
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", FORMAT)?;
    transaction.commit()?;
    Ok(connection)
}

/// Opens a snapshot of the journal at `path`, and tells whether a lock protects that snapshot. It
/// is `None` if there is no journal yet.
///
/// SQLite's ordinary reader makes files of its own. This one writes nothing, so it works on a full
/// disk and in a folder that is read-only.
pub(super) fn open_to_read(path: &Path) -> Result<Option<(Connection, bool)>, Error> {
    let snapshot = |options, locking, is_locked| {
        let connection = open(path, options)?;
        // Without this flag, SQLite reads nothing of a file that was cut short.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_WRITABLE_SCHEMA, true)?;
        connection.execute_batch(&format!("PRAGMA locking_mode = {locking}; BEGIN"))?;
        Ok(format_of(&connection)?.map(|_| (connection, is_locked)))
    };
    if !path.try_exists()? {
        return Ok(None);
    }
    if !with_suffix(path, "-wal").exists() {
        return snapshot("mode=ro&immutable=1", "NORMAL", false);
    }
    match snapshot("mode=ro&readonly_shm=1", "NORMAL", true) {
        // The log has no index, or none that can be used. This builds one in memory.
        Err(Error::Locked | Error::Unusable(_)) => {
            snapshot("mode=ro&vfs=unix-none", "EXCLUSIVE", false)
        }
        result => result,
    }
}

fn open(path: &Path, options: &str) -> Result<Connection, Error> {
    let path = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
    let flags = OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE;
    let connection = Connection::open_with_flags(format!("file:{path}?{options}"), flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    // By now, other files may have these names. Only `close` lets SQLite write to them or delete them.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(connection)
}

/// Folds the write-ahead log into the database, which can then be copied by itself.
pub(super) fn close(connection: Connection) -> Result<(), Error> {
    checkpoint(&connection)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    Ok(connection.close().map_err(|(_, error)| error)?)
}

/// Moves what the write-ahead log holds into the database, unless a reader is in the way.
pub(super) fn checkpoint(connection: &Connection) -> Result<(), Error> {
    Ok(connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
}

/// `None` if the database is empty.
fn format_of(connection: &Connection) -> Result<Option<i32>, Error> {
    // `sqlite3 .dump` leaves out the two numbers, and then the tables tell.
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema),
                        (SELECT count(*) FROM sqlite_schema WHERE name IN ('calls', 'refusals', 'clock')),
                        (SELECT count(*) FROM sqlite_schema WHERE name = 'stops')
                 FROM pragma_application_id, pragma_user_version";
    match connection.query_row(query, [], |row| row.try_into())? {
        (0, 0, 0, _, _) => Ok(None),
        (0, 0, _, 3, 0) => Ok(Some(1)),
        (0, 0, _, 3, 1) => Ok(Some(2)),
        (APPLICATION_ID, format @ 1..=FORMAT, ..) => Ok(Some(format)),
        (APPLICATION_ID, format, ..) if format > FORMAT => Err(Error::Newer(format)),
        _ => Err(Error::Damaged("it is another program's database".into())),
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Removes a database with its log.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    SUFFIXES.iter().try_for_each(|suffix| unless_absent(fs::remove_file(with_suffix(path, suffix))))
}

/// Renames the journal in `dir` with its log, and gives the new name if there was a journal.
pub(super) fn set_aside(dir: &Path, word: &str) -> io::Result<Option<String>> {
    let name = (1..)
        .map(|number| format!("{word}-{number}.sqlite"))
        .find(|name| !dir.join(name).exists())
        .expect("a folder has finitely many files");
    if !dir.join(NAME).exists() {
        return remove(&dir.join(NAME)).map(|()| None);
    }
    for suffix in SUFFIXES.iter().rev() {
        let [from, to] = [NAME, &name].map(|name| with_suffix(&dir.join(name), suffix));
        unless_absent(fs::rename(from, to))?;
    }
    Ok(Some(name))
}

/// What the file system tells of one file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    inode: (u64, u64),
    bytes: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(super) fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(|metadata| Self {
            inode: (metadata.dev(), metadata.ino()),
            bytes: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        })
    }
}

fn is_same_file(one: Option<Stamp>, other: Option<Stamp>) -> bool {
    one.map(|stamp| stamp.inode) == other.map(|stamp| stamp.inode)
}

/// The stamps of a journal's files. SQLite does not notice when they are replaced under it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamps {
    database: Option<Stamp>,
    log: Option<Stamp>,
    index: Option<Stamp>,
    lock: Option<Stamp>,
}

impl Stamps {
    pub(super) fn of(dir: &Path) -> Self {
        let [database, log, index] =
            SUFFIXES.map(|suffix| Stamp::of(&with_suffix(&dir.join(NAME), suffix)));
        Self { database, log, index, lock: Stamp::of(&dir.join(LOCK_NAME)) }
    }

    /// Waits for whatever is changing the files to finish, but for no more than half a minute.
    #[expect(clippy::disallowed_methods, reason = "it waits for another process")]
    pub(super) fn once_still(dir: &Path) -> Self {
        let mut stamps = Self::of(dir);
        for _ in 0..120 {
            thread::sleep(Duration::from_millis(250));
            if std::mem::replace(&mut stamps, Self::of(dir)) == stamps {
                break;
            }
        }
        stamps
    }

    /// Whether no other process has written to the files, or put others in their place.
    pub(super) fn are_untouched(&self, now: &Self) -> bool {
        (self.database, self.log) == (now.database, now.log)
            && self.are_in_place(now)
            && is_same_file(self.lock, now.lock)
    }

    /// Whether SQLite's files still have their names.
    pub(super) fn are_in_place(&self, now: &Self) -> bool {
        self.is_database_in_place(now)
            && is_same_file(self.log, now.log)
            && is_same_file(self.index, now.index)
    }

    pub(super) fn is_database_in_place(&self, now: &Self) -> bool {
        is_same_file(self.database, now.database)
    }

    pub(super) fn log_bytes(&self) -> u64 {
        self.log.map_or(0, |stamp| stamp.bytes)
    }

    /// Notes this process's own write to the log, and to the database if it made a checkpoint.
    pub(super) fn note_write(&mut self, now: &Self, is_checkpoint: bool) {
        if self.are_in_place(now) {
            self.log = now.log;
            self.database = if is_checkpoint { now.database } else { self.database };
        }
    }

    /// Takes this process's log out of `dir`, so that SQLite does not apply it to another database.
    pub(super) fn remove_own_log(&self, dir: &Path) -> io::Result<()> {
        for (own, suffix) in [(self.log, "-wal"), (self.index, "-shm")] {
            let path = with_suffix(&dir.join(NAME), suffix);
            if is_same_file(own, Stamp::of(&path)) {
                unless_absent(fs::remove_file(path))?;
            }
        }
        Ok(())
    }
}
