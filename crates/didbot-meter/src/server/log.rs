//! The log, on stderr.
//!
//! A thread of its own writes the lines, so a stderr that nobody reads never holds up a request.
//! While its queue is full, new lines are dropped and counted.

use std::{
    io::{self, IsTerminal},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::Context;
use tokio::time::sleep;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::counters;

const MAX_QUEUED_LINES: usize = 4096;

pub(super) fn start() -> anyhow::Result<WorkerGuard> {
    let levels = std::env::var("RUST_LOG").ok().filter(|levels| !levels.is_empty());
    let levels: Targets = levels.as_deref().unwrap_or("info").parse().context("RUST_LOG")?;

    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).finish(io::stderr());
    tokio::spawn(report_dropped_lines(writer.error_counter()));
    let lines =
        tracing_subscriber::fmt::layer().with_writer(writer).with_ansi(io::stderr().is_terminal());
    tracing_subscriber::registry().with(lines).with(levels).try_init()?;
    Ok(guard)
}

/// Writes out the lines that are left, and then the error. It gives up if stderr is blocked.
pub(super) fn finish(guard: WorkerGuard, error: Option<anyhow::Error>) {
    let patience = Duration::from_millis(if error.is_some() { 5_000 } else { 500 });
    let (writing, written) = mpsc::channel::<()>();
    thread::spawn(move || {
        drop(guard);
        if let Some(error) = error {
            eprintln!("error: {error:#}");
        }
        drop(writing);
    });
    written.recv_timeout(patience).ok();
}

async fn report_dropped_lines(counter: ErrorCounter) {
    let mut reported = 0;
    loop {
        sleep(Duration::from_secs(1)).await;
        let dropped = counter.dropped_lines();
        if dropped > reported {
            counters::dropped_log_lines().absolute(dropped as u64);
            // If this line is dropped too, the next round says it again.
            tracing::warn!("{dropped} log lines have been dropped, because stderr was not read");
            reported = dropped;
        }
    }
}
