//! The SQLite database, and the folder of uploaded files.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use rusqlite::Connection;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE orgs (id INTEGER PRIMARY KEY, name TEXT NOT NULL, plan TEXT NOT NULL, ops_burst INTEGER);
    CREATE TABLE api_keys (id INTEGER PRIMARY KEY, org INTEGER REFERENCES orgs, hash BLOB UNIQUE);
    CREATE TABLE items (org INTEGER REFERENCES orgs, project TEXT, name TEXT, UNIQUE (org, project, name));";

#[derive(Clone)]
pub(crate) struct Db {
    connection: Arc<Mutex<Connection>>,
    pub(crate) files: PathBuf,
}

impl Db {
    pub(crate) fn create(path: &Path) -> anyhow::Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch(SCHEMA)?;
        let files = path.with_file_name("files");
        std::fs::create_dir(&files)?;
        Ok(Self { connection: Arc::new(Mutex::new(connection)), files })
    }

    /// Runs `work` in one transaction, on a thread that may block.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let connection = self.connection.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut connection = connection.lock().unwrap_or_else(PoisonError::into_inner);
            let transaction = connection.transaction()?;
            let value = work(&transaction)?;
            transaction.commit().map(|()| value)
        });
        Ok(task.await??)
    }

    /// Returns the new organisation's id.
    pub(crate) async fn add_org(
        &self,
        name: &'static str,
        plan: &'static str,
        ops_burst: Option<u32>,
    ) -> anyhow::Result<i64> {
        let insert = "INSERT INTO orgs (name, plan, ops_burst) VALUES (?, ?, ?) RETURNING id";
        self.run(move |db| db.query_row(insert, (name, plan, ops_burst), |row| row.get(0))).await
    }
}
