//! The meter and its layer, inside an app.
//!
//! `store::alike` runs all of these again, with the meters of `harness::app` on Redis. A test that
//! is about memory itself opts out: its name ends in `_in_memory`.

mod addresses;
mod auth;
mod axum_paths;
mod bodies;
mod buckets;
mod budget;
mod charge;
mod cors;
mod extractor;
mod grpc;
mod headers;
mod hold;
mod limits;
mod nested;
mod plans;
mod refunds;
mod reload;
mod restore;
mod routes;
mod settle;
mod shadow;
mod shared;
mod sockets;
mod stacks;
mod unlisted;
mod uploads;

use std::fs;

use tempfile::NamedTempFile;
use tracing::{Dispatch, subscriber::DefaultGuard};

/// What this thread logs, until this is dropped.
struct Log {
    file: NamedTempFile,
    _logging: DefaultGuard,
    /// With one subscriber, tracing would cache the lack of interest of other tests' threads.
    _second: Dispatch,
}

impl Log {
    fn start() -> Self {
        let (file, _second) =
            (NamedTempFile::new().unwrap(), Dispatch::new(tracing_subscriber::registry()));
        let log = tracing_subscriber::fmt().with_ansi(false).with_writer(file.reopen().unwrap());
        Self { file, _logging: tracing::subscriber::set_default(log.finish()), _second }
    }

    fn text(&self) -> String {
        fs::read_to_string(self.file.path()).unwrap()
    }

    fn count(&self, words: &str) -> usize {
        self.text().matches(words).count()
    }
}
