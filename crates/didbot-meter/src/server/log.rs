//! The log, on stderr.
//!
//! A thread of its own writes the lines, so a stderr that nobody reads never holds up a request.
//! While its queue is full, new lines are dropped and counted.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use anyhow::Context;
use tokio::{sync::oneshot, time::timeout};
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::counters;

const MAX_QUEUED_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

enum Message {
    Line(Vec<u8>),
    Flush(oneshot::Sender<()>),
}

/// The sending end of the log's queue.
pub(crate) struct Log {
    queue: SyncSender<Message>,
    /// The lines that were dropped since the log last said so.
    dropped: Arc<AtomicU64>,
}

impl Log {
    pub(crate) fn start() -> anyhow::Result<Arc<Self>> {
        let levels = std::env::var("RUST_LOG").ok().filter(|levels| !levels.is_empty());
        let levels: Targets = levels.as_deref().unwrap_or("info").parse().context("RUST_LOG")?;

        let (queue, messages) = mpsc::sync_channel(MAX_QUEUED_LINES);
        let log = Arc::new(Self { queue, dropped: Arc::default() });
        let dropped = Arc::clone(&log.dropped);
        thread::Builder::new().name("log".into()).spawn(move || write_out(messages, &dropped))?;

        let lines = tracing_subscriber::fmt::layer()
            .with_writer(Arc::clone(&log))
            .with_ansi(io::stderr().is_terminal());
        tracing_subscriber::registry().with(lines).with(levels).try_init()?;
        Ok(log)
    }

    /// Waits until the lines so far are written, and says whether they were. It gives up soon if
    /// stderr is blocked.
    pub(crate) async fn flush(&self) -> bool {
        let (done, flushed) = oneshot::channel();
        self.queue.try_send(Message::Flush(done)).is_ok()
            && timeout(FLUSH_TIMEOUT, flushed).await.is_ok()
    }
}

/// `tracing_subscriber` hands over one whole line in each call.
impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.queue.try_send(Message::Line(line.to_vec())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
            counters::dropped_log_lines().increment(1);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out(messages: Receiver<Message>, dropped: &AtomicU64) {
    for message in messages {
        match message {
            // If stderr is closed, there is nobody left to tell.
            Message::Line(line) => _ = io::stderr().write_all(&line),
            Message::Flush(done) => _ = done.send(()),
        }
        if let lines @ 1.. = dropped.swap(0, Relaxed) {
            writeln!(io::stderr(), "{lines} log lines were dropped: stderr was not read").ok();
        }
    }
}
