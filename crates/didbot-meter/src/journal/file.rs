//! The SQLite file: its name, its format's version, and what can go wrong with it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, ErrorCode, OpenFlags};

pub(super) const NAME: &str = "journal.sqlite";
const VERSION: i32 = 1;
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"didj");
const BUSY_TIMEOUT: Duration = Duration::from_millis(250);

/// Each message goes on from "the journal".
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("is damaged ({0})")]
    Damaged(String),
    #[error("is locked by another process")]
    Locked,
    #[error("has format {0}, and this version of didbot-meter knows only format {VERSION}")]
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
    let file = create_private(&dir.join("journal.lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::Locked),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

/// Opens the journal in `dir`, which is made if it does not exist.
pub(super) fn open_to_write(dir: &Path) -> Result<Connection, Error> {
    // SQLite gives its other files the permissions of this one. We open it ourselves only if it is
    // new, because closing a file drops every lock that the process has on it.
    let path = dir.join(NAME);
    if !path.exists() {
        create_private(&path)?;
    }
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;

    let mut connection = open(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    let is_new = is_new(&connection)?;
    // With a write-ahead log, readers never hold up the writer. With NORMAL, a commit survives the
    // process, and a power cut can undo the last commits but cannot damage the file.
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    connection.pragma_update(None, "journal_size_limit", 16 << 20)?;
    if is_new {
        let transaction = connection.transaction()?;
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", VERSION)?;
        transaction.commit()?;
    }
    Ok(connection)
}

/// `None` if `dir` has no journal yet.
pub(super) fn open_to_read(dir: &Path) -> Result<Option<Connection>, Error> {
    let path = dir.join(NAME);
    if !path.try_exists()? {
        return Ok(None);
    }
    let connection = open(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    Ok((!is_new(&connection)?).then_some(connection))
}

fn open(path: &Path, access: OpenFlags) -> Result<Connection, Error> {
    let connection = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

/// Whether the database is empty. If it is not, it must be a journal in our format.
fn is_new(connection: &Connection) -> Result<bool, Error> {
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    match connection.query_row(query, [], |row| row.try_into())? {
        (0, 0, 0) => Ok(true),
        (APPLICATION_ID, VERSION, _) => Ok(false),
        (APPLICATION_ID, version, _) if version > VERSION => Err(Error::Newer(version)),
        _ => Err(Error::Damaged("it is another program's database".into())),
    }
}

/// Renames the journal and its write-ahead log, and gives the new name.
pub(super) fn set_aside(dir: &Path) -> io::Result<PathBuf> {
    let name = (1..)
        .map(|number| format!("damaged-{number}.sqlite"))
        .find(|name| !dir.join(name).exists())
        .expect("a folder has finitely many files");
    for suffix in ["-shm", "-wal", ""] {
        let [from, to] = [NAME, &name].map(|name| dir.join(format!("{name}{suffix}")));
        match fs::rename(from, to) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(dir.join(name))
}
