//! The SQLite database.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use rusqlite::Connection;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE orgs (id INTEGER PRIMARY KEY, name TEXT NOT NULL, plan TEXT NOT NULL);
    CREATE TABLE api_keys (id INTEGER PRIMARY KEY, org INTEGER REFERENCES orgs, hash BLOB UNIQUE);
    CREATE TABLE items (org INTEGER REFERENCES orgs, project TEXT, name TEXT, UNIQUE (org, project, name));
    CREATE TABLE files (
        org INTEGER REFERENCES orgs, project TEXT, name TEXT, content BLOB, UNIQUE (org, project, name)
    );";

#[derive(Clone)]
pub(crate) struct Db(Arc<Mutex<Connection>>);

impl Db {
    pub(crate) fn create(path: &Path) -> rusqlite::Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch(SCHEMA)?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Runs `work` in one transaction, on a thread that may block.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let db = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut connection = db.0.lock().unwrap_or_else(PoisonError::into_inner);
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
    ) -> anyhow::Result<i64> {
        let insert = "INSERT INTO orgs (name, plan) VALUES (?, ?) RETURNING id";
        self.run(move |db| db.query_row(insert, (name, plan), |row| row.get(0))).await
    }
}
