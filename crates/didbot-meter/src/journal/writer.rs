//! Looks after the file: it retries what fails, sets a damaged file aside, and says what is wrong.

use std::{fs::File, path::PathBuf, sync::Arc};

use didbot_budget::{HOUR, Micros, SECOND};
use parking_lot::Mutex;

use super::{
    file::{self, Error},
    queue::{Batch, MINUTE},
    record::Charge,
    timeline::Reading,
    write::{Bounds, Database},
};
use crate::figures::duration;

/// A smaller difference between the two clocks is not called a jump.
const LEAST_JUMP: Micros = 10 * SECOND;
/// How long `/health` tells of something that happened once.
const EVENT_LIFETIME: Micros = HOUR;

/// What is wrong with the journal. Each problem is logged once.
#[derive(Default)]
pub(super) struct Problems {
    /// Why the last write failed.
    ongoing: Option<String>,
    /// The latest of each kind, with its time.
    events: Vec<(Event, Micros, String)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Event {
    Damage,
    ClockJump,
    LostCalls,
    NotRestored,
}

impl Problems {
    pub(super) fn add(&mut self, kind: Event, now: Micros, message: String) {
        if !self.events.iter().any(|(_, at, said)| *said == message && now < at + EVENT_LIFETIME) {
            tracing::warn!("{message}");
        }
        self.events.retain(|(other, ..)| *other != kind);
        self.events.push((kind, now, message));
    }

    fn set_ongoing(&mut self, problem: Option<String>) {
        match &problem {
            _ if problem == self.ongoing => {}
            Some(problem) => tracing::warn!("{problem}"),
            None => tracing::info!("the journal is being written again"),
        }
        self.ongoing = problem;
    }

    pub(super) fn list(&self, now: Micros) -> Vec<String> {
        let recent = self.events.iter().filter(|(_, at, _)| now < at + EVENT_LIFETIME);
        self.ongoing.iter().chain(recent.map(|(.., message)| message)).cloned().collect()
    }
}

pub(super) struct Writer {
    dir: PathBuf,
    bounds: Bounds,
    problems: Arc<Mutex<Problems>>,
    database: Option<Database>,
    lock: Option<File>,
    /// What a failed write left to be tried again.
    pub(super) unwritten: Batch,
    /// Charges that have rows, and that may yet be refunded.
    pub(super) in_flight: Vec<Arc<Charge>>,
    /// `None` if a write is due whether or not there is anything new.
    last_write: Option<Reading>,
    last_tick: Option<Reading>,
}

impl Writer {
    pub(super) fn new(dir: PathBuf, bounds: Bounds, problems: Arc<Mutex<Problems>>) -> Self {
        let (database, lock, unwritten, in_flight, last_write, last_tick) = Default::default();
        Self { dir, bounds, problems, database, lock, unwritten, in_flight, last_write, last_tick }
    }

    /// Writes what was left over, and then what `take` gives. It says whether that worked. While
    /// writes fail, `take` is not called, so new records stay in the bounded queue.
    pub(super) fn flush(
        &mut self,
        take: impl FnOnce() -> Batch,
        now: impl Fn() -> Reading,
    ) -> bool {
        self.watch_clock(now());
        let left_over = if self.unwritten.is_empty() { Ok(()) } else { self.write(now()) };
        let result = left_over.and_then(|()| {
            self.unwritten = take();
            self.write(now())
        });
        let problem = result.as_ref().err().map(|error| {
            format!(
                "the journal in {} {error}. Writes are still metered, but a restart would forget them",
                self.dir.display()
            )
        });
        self.problems.lock().set_ongoing(problem);
        result.is_ok()
    }

    fn write(&mut self, now: Reading) -> Result<(), Error> {
        // SQLite would go on writing to a file that was deleted.
        if self.database.is_some() && !self.dir.join(file::NAME).exists() {
            self.close();
            let message =
                format!("the journal in {} was deleted; a new one starts now", self.dir.display());
            self.problems.lock().add(Event::Damage, now.at, message);
        }
        // An idle proxy still removes what has expired, and notices a fault.
        let is_recent = self.last_write.take().filter(|last| now.at < last.at + MINUTE);
        if is_recent.is_some() && self.unwritten.is_empty() && self.in_flight.is_empty() {
            self.last_write = is_recent;
            return Ok(());
        }
        if let Err(error) = self.try_write(now) {
            self.set_aside_if_damaged(error, now.at)?;
            self.try_write(now)?;
        }
        self.last_write = Some(now);
        Ok(())
    }

    fn try_write(&mut self, now: Reading) -> Result<(), Error> {
        self.take_lock()?;
        let database = match &mut self.database {
            Some(database) => database,
            none => none.insert(Database::open(&self.dir, self.bounds)?),
        };
        self.in_flight = database.write(&self.unwritten, &self.in_flight, now)?;
        self.unwritten = Batch::default();
        Ok(())
    }

    /// The next write opens the file again.
    pub(super) fn close(&mut self) {
        (self.database, self.lock, self.last_write) = (None, None, None);
    }

    fn take_lock(&mut self) -> Result<(), Error> {
        if self.lock.is_none() {
            self.lock = Some(file::lock(&self.dir)?);
        }
        Ok(())
    }

    /// Any other error is handed back.
    pub(super) fn set_aside_if_damaged(&mut self, error: Error, now: Micros) -> Result<(), Error> {
        let Error::Damaged(_) = error else { return Err(error) };
        self.take_lock()?;
        (self.database, self.last_write) = (None, None);
        let kept = file::set_aside(&self.dir)?;
        let message = format!(
            "the journal {error}. It was set aside as {}, and a new one starts now",
            kept.display()
        );
        self.problems.lock().add(Event::Damage, now, message);
        Ok(())
    }

    /// Compares the clocks with what they read at the last write of an earlier run.
    pub(super) fn resume(&mut self, last: Reading, now: Reading) {
        self.last_tick = Some(last);
        let stopped_for = now.wall.saturating_sub(last.wall);
        if stopped_for > self.bounds.keep.max(HOUR) {
            let message = format!(
                "the journal was last written {} ago, so all its calls have expired. Unless the \
                 proxy was stopped for that long, the wall clock has jumped",
                duration(stopped_for)
            );
            self.problems.lock().add(Event::ClockJump, now.at, message);
        }
    }

    fn watch_clock(&mut self, now: Reading) {
        let jump = self.last_tick.replace(now).map_or(0, |last| now.jump_since(last));
        if jump.unsigned_abs() >= LEAST_JUMP {
            let message = format!(
                "the wall clock jumped {} by {}. Budgets do not follow it",
                if jump < 0 { "back" } else { "forward" },
                duration(jump.unsigned_abs())
            );
            self.problems.lock().add(Event::ClockJump, now.at, message);
            self.last_write = None;
        }
    }
}
