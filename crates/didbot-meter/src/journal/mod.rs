//! The journal: every call of the last `keep`, in a SQLite file.
//!
//! A request only adds its call to a queue. A thread of its own writes the queue out each second,
//! so a slow or broken disk never holds up a request. Without a `state_dir` there is no file, and
//! the queue keeps the latest charges for a reload.

mod file;
mod queue;
mod read;
mod record;
pub(crate) mod recorder;
#[cfg(test)]
pub(crate) mod tests;
mod timeline;
mod write;
mod writer;

use std::{io, mem, path::PathBuf, sync::Arc, thread, time::Duration};

use didbot_budget::Micros;
use didbot_serve::write_meter::Account;
use parking_lot::{Condvar, Mutex};

pub(crate) use self::{
    file::Error,
    read::Reader,
    record::{Charge, Outcome, Record, Refused},
    timeline::{Reading, Timeline},
};
use self::{
    queue::{MINUTE, Queue},
    write::Bounds,
    writer::{Event, Problems, Writer},
};
use crate::figures::grouped;

const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// A queue that grows this long is written at once.
const FLUSH_CHARGES: usize = 8_192;
const MAX_QUEUED_CHARGES: usize = 100_000;
const CHARGES_KEPT_WITHOUT_FILE: usize = 16_384;
const MAX_CALL_BYTES: i64 = 1 << 30;
const MAX_REFUSAL_BYTES: i64 = 128 << 20;

pub(crate) struct Journal {
    pub(crate) timeline: Timeline,
    queue: Mutex<Queue>,
    queue_is_long: Condvar,
    /// `None` without a `state_dir`. The writer is locked before the queue, and never by a request.
    file: Option<(PathBuf, Mutex<Writer>)>,
    problems: Arc<Mutex<Problems>>,
}

impl Journal {
    /// Never fails: what is wrong with the file becomes one of the [`problems`](Self::problems).
    pub(crate) fn open(dir: Option<PathBuf>, keep: Micros) -> Self {
        let bounds = Bounds { keep, call_bytes: MAX_CALL_BYTES, refusal_bytes: MAX_REFUSAL_BYTES };
        let problems = Arc::default();
        let max_charges =
            if dir.is_some() { MAX_QUEUED_CHARGES } else { CHARGES_KEPT_WITHOUT_FILE };
        let writer =
            |dir: PathBuf| (dir.clone(), Writer::new(dir, bounds, Arc::clone(&problems)).into());
        let mut journal = Self {
            timeline: Timeline::resume(None),
            queue: Mutex::default(),
            queue_is_long: Condvar::new(),
            file: dir.map(writer),
            problems,
        };
        let last_write = journal.read(Reader::last_write).flatten();
        journal.timeline = Timeline::resume(last_write);
        journal.queue = Queue::new(max_charges, journal.timeline.now()).into();
        if let Some(((_, writer), last_write)) = journal.file.as_ref().zip(last_write) {
            writer.lock().resume(last_write, journal.timeline.read());
        }
        journal
    }

    /// Makes the first write, and starts the thread that makes the others.
    #[expect(clippy::disallowed_methods, reason = "a failed disk is tried again in real time")]
    pub(crate) fn start_writing(self: &Arc<Self>) -> io::Result<()> {
        if self.has_file() {
            self.flush();
            let journal = Arc::clone(self);
            thread::Builder::new().name("journal".into()).spawn(move || {
                loop {
                    journal.queue_is_long.wait_for(&mut journal.queue.lock(), FLUSH_INTERVAL);
                    // After a failure the queue stays long, and each new call would wake us.
                    while !journal.flush() {
                        thread::sleep(FLUSH_INTERVAL);
                    }
                }
            })?;
        }
        Ok(())
    }

    pub(crate) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    /// What is wrong now, or went wrong in the last hour.
    pub(crate) fn problems(&self) -> Vec<String> {
        self.problems.lock().list(self.timeline.now())
    }

    /// Gives the charge if the call was admitted.
    pub(crate) fn add(&self, record: Record) -> Option<Arc<Charge>> {
        if record.refused().is_some() {
            if self.has_file() {
                self.queue.lock().add_refusal(record);
            }
            return None;
        }
        let mut queue = self.queue.lock();
        if queue.charges >= FLUSH_CHARGES {
            self.queue_is_long.notify_one();
        }
        Some(queue.add_charge(record))
    }

    pub(crate) fn add_unidentified(&self, at: Micros) {
        if self.has_file() {
            *self.queue.lock().batch.unidentified.entry(at - at % MINUTE).or_default() += 1;
        }
    }

    pub(crate) fn add_handle(&self, account: Account, handle: String) {
        if self.has_file() {
            self.queue.lock().batch.handles.insert(account, handle);
        }
    }

    /// Writes all that is queued, and says whether that worked.
    fn flush(&self) -> bool {
        let Some((_, writer)) = &self.file else { return false };
        if !writer.lock().flush(|| self.queue.lock().take(), || self.timeline.read()) {
            return false;
        }
        let dropped = mem::take(&mut self.queue.lock().dropped);
        if dropped > 0 {
            let message = format!("the journal fell behind, and lacks {} calls", grouped(dropped));
            self.problems.lock().add(Event::LostCalls, self.timeline.now(), message);
        }
        true
    }

    /// Flushes, and folds the write-ahead log into the file, which can then be copied by itself.
    pub(crate) fn close(&self) {
        self.flush();
        if let Some((_, writer)) = &self.file {
            writer.lock().close();
        }
    }

    /// Runs `read` on the file, if there is one. If it fails, that becomes one of the problems.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Reader) -> Result<T, Error>) -> Option<T> {
        let (dir, writer) = self.file.as_ref()?;
        let error = match Reader::open(dir).and_then(|it| it.as_ref().map(read).transpose()) {
            Ok(value) => return value,
            Err(error) => error,
        };
        let now = self.timeline.now();
        if let Err(error) = writer.lock().set_aside_if_damaged(error, now) {
            let message = format!(
                "the journal in {} {error}, so what accounts spent before was not read from it",
                dir.display()
            );
            self.problems.lock().add(Event::NotRestored, now, message);
        }
        None
    }

    /// Starts to hand over everything up to now, for a new meter. Later charges are set aside for
    /// [`end_handover`](Self::end_handover). Only one handover may be under way.
    pub(crate) fn start_handover(&self) -> Handover {
        let writer = self.file.as_ref().map(|(_, writer)| writer.lock());
        let mut queue = self.queue.lock();
        queue.copies = Some(Vec::new());
        let with_writer =
            writer.iter().flat_map(|it| it.in_flight.iter().chain(&it.unwritten.charges));
        Handover {
            until: queue.last_at,
            charges: with_writer.chain(&queue.batch.charges).cloned().collect(),
            forgotten: queue.dropped,
        }
    }

    /// The charges since the handover started, or since this was last called.
    pub(crate) fn continue_handover(&self) -> Vec<Arc<Charge>> {
        self.queue.lock().copies.as_mut().map(mem::take).unwrap_or_default()
    }

    /// The last charges of the handover.
    pub(crate) fn end_handover(&self) -> Vec<Arc<Charge>> {
        self.queue.lock().copies.take().unwrap_or_default()
    }
}

/// All that was recorded up to one moment: the file's records until then, and `charges`.
pub(crate) struct Handover {
    pub(crate) until: Micros,
    /// Those whose rows may be missing or out of date, oldest first.
    pub(crate) charges: Vec<Arc<Charge>>,
    /// How many calls are in neither.
    pub(crate) forgotten: u64,
}
