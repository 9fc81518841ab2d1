//! The journal: every call of the last `keep`, in a SQLite file.
//!
//! A request only adds its call to a queue. A thread of its own reads the file once, and from then
//! on writes the queue out each second. So a slow or broken disk never holds up a request.

mod database;
mod file;
mod level;
mod queue;
mod reader;
mod record;
pub(crate) mod recorder;
#[cfg(test)]
pub(crate) mod tests;
mod timeline;
mod writer;

use std::{
    io, mem,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use didbot_budget::Micros;
use didbot_serve::write_meter::{Account, WriteMeter};
use parking_lot::{Condvar, Mutex};
use tokio::{sync::watch, time::Instant};

use self::{
    database::Bounds,
    level::StoredLevel,
    queue::Queue,
    timeline::{MINUTE, Start, Uptime},
    writer::{Event, Problems, Writer},
};
pub(crate) use self::{
    reader::Reader,
    record::{Record, Refused},
    timeline::{Reading, Timeline, wall_clock},
};
use crate::figures::{duration, grouped};

const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CALL_BYTES: i64 = 1 << 30;
const MAX_REFUSAL_BYTES: i64 = 128 << 20;

pub(crate) struct Journal {
    pub(crate) timeline: Timeline,
    /// The time of the latest record.
    last_at: AtomicU64,
    queue: Mutex<Queue>,
    queue_is_long: Condvar,
    /// `None` without a `state_dir`. It is locked before the queue, and never by a request.
    writer: Option<Mutex<Writer>>,
    /// What earlier runs wrote, until it is restored.
    past: Mutex<Option<Reader>>,
    handles: Mutex<Vec<(Account, String, Micros)>>,
    is_restored: watch::Sender<bool>,
    /// The meter whose levels are written. It is not set if a store keeps those.
    meter: OnceLock<WriteMeter>,
    problems: Arc<Mutex<Problems>>,
}

impl Journal {
    /// It reads no call yet, and never fails: what is wrong with the file becomes one of the
    /// [`problems`](Self::problems). Without `dir` it only tells the time.
    pub(crate) fn open(dir: Option<PathBuf>, keep: Micros) -> Self {
        let (past, error) = match dir.as_deref().map_or(Ok(None), Reader::open) {
            Ok(past) => (past, None),
            Err(error) => (None, dir.as_ref().map(|dir| format!("{} {error}", dir.display()))),
        };
        let last_write = past.as_ref().and_then(|past| past.last_write(wall_clock()));
        let last_boot = past.as_ref().and_then(Reader::last_boot);
        let start =
            Start::new(last_write, last_boot.as_ref(), wall_clock(), Uptime::of_this_machine());
        let now = start.reading.at;

        let mut problems = Problems::default();
        if let Some(error) = error {
            let message = format!("what was spent before is not restored: the journal in {error}");
            problems.add(Event::NotRestored, now, message);
        }
        if let Some(stop) = start.stop.filter(|stop| stop.length > keep) {
            let message = format!(
                "the journal was last written {} ago, so budgets have refilled. If the wall clock \
                 is wrong, set it and restart the proxy, and what was spent counts again",
                duration(stop.length)
            );
            problems.add(Event::ClockJump, now, message);
        }
        let problems = Arc::new(Mutex::new(problems));

        let bounds = Bounds { keep, call_bytes: MAX_CALL_BYTES, refusal_bytes: MAX_REFUSAL_BYTES };
        let writer =
            |dir| Writer::new(dir, bounds, start, last_write, Arc::clone(&problems)).into();
        Self {
            timeline: Timeline::starting_at(now),
            last_at: now.into(),
            queue: Mutex::default(),
            queue_is_long: Condvar::new(),
            writer: dir.map(writer),
            handles: Mutex::new(past.iter().flat_map(Reader::handles).collect()),
            past: Mutex::new(past),
            is_restored: watch::Sender::new(false),
            meter: OnceLock::new(),
            problems,
        }
    }

    /// Starts the journal's thread. It first hands `restore` what earlier runs wrote, if anything.
    #[expect(clippy::disallowed_methods, reason = "a failed disk is tried again in real time")]
    fn start(
        self: &Arc<Self>,
        restore: impl FnOnce(Option<&Reader>) + Send + 'static,
    ) -> io::Result<()> {
        if !self.has_file() {
            self.restore(restore);
            return Ok(());
        }
        let journal = Arc::clone(self);
        let run = move || {
            journal.restore(restore);
            let mut is_working = false;
            loop {
                let began = Instant::now();
                let was_working = mem::replace(&mut is_working, journal.flush());
                if !is_working {
                    // A rebuild that fails for lack of room must not keep the disk busy.
                    thread::sleep(FLUSH_INTERVAL.max(began.elapsed() * 4));
                } else if was_working {
                    journal.queue_is_long.wait_for(&mut journal.queue.lock(), FLUSH_INTERVAL);
                } else if let Some(writer) = &journal.writer {
                    writer.lock().set_reserve(true);
                }
            }
        };
        thread::Builder::new().name("journal".into()).spawn(run).map(drop)
    }

    fn restore(&self, restore: impl FnOnce(Option<&Reader>)) {
        let past = self.past.lock().take();
        restore(past.as_ref());
        if let Some((past, writer)) = past.zip(self.writer.as_ref()) {
            if let count @ 1.. = past.bad_rows() {
                let message = format!("bad rows in the journal were left out: {}", grouped(count));
                self.problems.lock().add(Event::NotRestored, self.timeline.now(), message);
            }
            writer.lock().resume(&past);
        }
        self.is_restored.send_replace(true);
    }

    /// Waits until what earlier runs spent has been charged again.
    pub(crate) async fn restored(&self) {
        if !*self.is_restored.borrow() {
            self.is_restored.subscribe().wait_for(|is_restored| *is_restored).await.ok();
        }
    }

    pub(crate) fn has_file(&self) -> bool {
        self.writer.is_some()
    }

    /// What is wrong now, or went wrong in the last hour.
    pub(crate) fn problems(&self) -> Vec<String> {
        self.problems.lock().list(self.timeline.now())
    }

    /// The handles that earlier runs knew, each with the time at which the PDS last gave it.
    pub(crate) fn take_handles(&self) -> Vec<(Account, String, Micros)> {
        mem::take(&mut self.handles.lock())
    }

    /// The time for a new record. It is that record's key, so it is never given twice.
    fn next_at(&self) -> Micros {
        let now = self.timeline.now();
        self.last_at.fetch_max(now - 1, Relaxed);
        self.last_at.fetch_add(1, Relaxed) + 1
    }

    /// An admitted call is added when it is decided, and again when it has ended.
    fn add(&self, record: Record) {
        self.enqueue(|queue| queue.add(record));
    }

    fn add_unidentified(&self, at: Micros) {
        self.enqueue(|queue| *queue.batch.unidentified.entry(at - at % MINUTE).or_default() += 1);
    }

    pub(crate) fn add_handle(&self, account: Account, handle: String) {
        self.enqueue(|queue| drop(queue.batch.handles.insert(account, handle)));
    }

    fn enqueue(&self, add: impl FnOnce(&mut Queue)) {
        if self.has_file() {
            let mut queue = self.queue.lock();
            add(&mut queue);
            if queue.is_long() {
                self.queue_is_long.notify_one();
            }
        }
    }

    /// Writes all that is queued, and says whether that worked.
    fn flush(&self) -> bool {
        let Some(writer) = &self.writer else { return false };
        let take = || {
            let mut batch = self.queue.lock().take();
            if let Some(meter) = self.meter.get() {
                batch.levels = StoredLevel::of(batch.payers(), meter, &self.timeline);
            }
            batch
        };
        if !writer.lock().flush(take, || self.timeline.read()) {
            return false;
        }
        let dropped = mem::take(&mut self.queue.lock().dropped);
        if dropped > 0 {
            let message = format!("the journal fell behind, and lacks {} calls", grouped(dropped));
            self.problems.lock().add(Event::LostCalls, self.timeline.now(), message);
        }
        true
    }

    /// Makes room on a full disk for the last writes. SIGKILL may come before [`close`](Self::close).
    pub(crate) fn free_reserve(&self) {
        if let Some(writer) = &self.writer {
            writer.lock().set_reserve(false);
        }
    }

    /// Flushes, and folds the write-ahead log into the file, which can then be copied by itself.
    pub(crate) fn close(&self) {
        // Until the past is restored no call is decided, so there is none to write.
        if let Some(writer) = self.writer.as_ref().filter(|_| *self.is_restored.borrow()) {
            writer.lock().set_reserve(false);
            self.flush();
            writer.lock().close();
        }
    }
}
