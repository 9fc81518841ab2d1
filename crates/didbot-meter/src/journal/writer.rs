//! Looks after the file: it retries what fails, repairs what is damaged or replaced, and says what
//! is wrong.

use std::{
    fs::{self, File},
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use didbot_budget::{HOUR, Micros, SECOND};
use parking_lot::Mutex;

use super::{
    database::{self, Bounds, Database},
    file::{self, Error, Stamps},
    queue::{Batch, Calls},
    reader::Reader,
    timeline::{MINUTE, Reading, Start, Stop},
};
use crate::figures::duration;

/// A smaller difference between the two clocks is not called a jump.
const LEAST_JUMP: Micros = 10 * SECOND;
/// How long `/health` tells of something that happened once.
const EVENT_LIFETIME: Micros = HOUR;
/// The calls that stay in memory once they are written. It is more than a relay takes in a day.
const RECENT_CALLS: usize = 25_000;
const REBUILT_NAME: &str = "rebuilt.sqlite";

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
    Repair,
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

/// What must be done before the next write.
enum State {
    Closed,
    Open(Box<Database>),
    /// Another process wrote into the files, as `cp` does.
    Overwritten,
    /// Our files were deleted, or others were put in their place, as `tar` does. This process can
    /// still read them.
    Replaced(Box<(Reader, Stamps)>),
    Damaged(String),
}

pub(super) struct Writer {
    dir: PathBuf,
    bounds: Bounds,
    start: Start,
    problems: Arc<Mutex<Problems>>,
    state: State,
    lock: Option<File>,
    /// What a failed write left to be tried again.
    unwritten: Batch,
    /// The latest calls that were written. After a repair they are written again.
    recent: Calls,
    /// `None` if a write is due whether or not there is anything new.
    last_write: Option<Micros>,
    /// Both clocks at the last flush, of this run or the one before.
    last_reading: Option<Reading>,
    /// Whether this run's time is known to go on from the file's.
    is_past_known: bool,
}

impl Writer {
    /// `last_write` is that of an earlier run.
    pub(super) fn new(
        dir: PathBuf,
        bounds: Bounds,
        start: Start,
        last_write: Option<Reading>,
        problems: Arc<Mutex<Problems>>,
    ) -> Self {
        Self {
            dir,
            bounds,
            start,
            problems,
            state: State::Closed,
            lock: None,
            unwritten: Batch::default(),
            recent: Calls::default(),
            last_write: None,
            last_reading: last_write,
            is_past_known: last_write.is_some(),
        }
    }

    /// Takes over from the runs that wrote `past`, once that has been read to its end.
    pub(super) fn resume(&mut self, past: &Reader) {
        if past.has_bad_pages() {
            self.state = State::Damaged("part of it could not be read".into());
        }
        for call in past.last_calls(RECENT_CALLS) {
            self.recent.insert(call);
            self.recent.trim(0, RECENT_CALLS);
        }
    }

    /// Writes what was left over, and then what `take` gives. It says whether that worked. While
    /// writes fail, `take` is not called, so new records stay in the bounded queue.
    pub(super) fn flush(
        &mut self,
        take: impl FnOnce() -> Batch,
        now: impl Fn() -> Reading,
    ) -> bool {
        self.watch_clock(now());
        let left_over = if self.unwritten.is_empty() { Ok(()) } else { self.write(&now) };
        let result = left_over.and_then(|()| {
            self.unwritten = take();
            self.write(&now)
        });
        let problem = result.as_ref().err().map(|error| {
            format!(
                "the journal in {} {error}. Writes are still metered, and wait in memory",
                self.dir.display()
            )
        });
        self.problems.lock().set_ongoing(problem);
        result.is_ok()
    }

    fn write(&mut self, now: &impl Fn() -> Reading) -> Result<(), Error> {
        self.watch_files();
        // An idle proxy still removes what has expired, and notices a fault.
        let is_due = self.last_write.is_none_or(|at| now().at >= at + MINUTE);
        if !is_due && self.unwritten.is_empty() {
            return Ok(());
        }
        self.last_write = None;
        if let Err(error) = self.try_write(now) {
            let Error::Damaged(reason) = error else { return Err(error) };
            self.state = State::Damaged(reason);
            self.try_write(now)?;
        }
        let (written, now) = (mem::take(&mut self.unwritten), now().at);
        self.recent.extend(written.calls);
        written.withdrawn.into_iter().for_each(|at| drop(self.recent.remove(at)));
        self.recent.trim(now.saturating_sub(self.bounds.keep), RECENT_CALLS);
        self.last_write = Some(now);
        Ok(())
    }

    fn watch_files(&mut self) {
        self.state = match mem::replace(&mut self.state, State::Closed) {
            State::Open(database) if !database.stamps.are_untouched(&Stamps::of(&self.dir)) => {
                (self.lock, self.last_write) = (None, None);
                let stamps = database.stamps;
                if stamps.are_in_place(&Stamps::once_still(&self.dir)) {
                    State::Overwritten
                } else {
                    State::Replaced(Box::new((database.into_reader(), stamps)))
                }
            }
            state => state,
        };
    }

    fn try_write(&mut self, now: &impl Fn() -> Reading) -> Result<(), Error> {
        if self.lock.is_none() {
            self.lock = Some(file::lock(&self.dir)?);
        }
        loop {
            let repair = match &mut self.state {
                State::Open(database) => {
                    return database.write(&self.unwritten, &self.start, now());
                }
                State::Closed => {
                    self.spare_an_unread_past();
                    self.state = State::Open(Box::new(Database::open(&self.dir, self.bounds)?));
                    continue;
                }
                State::Overwritten => {
                    let database = Database::open(&self.dir, self.bounds)?;
                    database.check()?;
                    // Such as a checkpoint by `sqlite3`.
                    if database.has_all(&self.recent)? {
                        self.state = State::Open(Box::new(database));
                        continue;
                    }
                    "was overwritten while in use. The latest calls were written again".into()
                }
                State::Replaced(own) => match rebuild(&self.dir, Some(own), "replaced")? {
                    Some(name) => format!(
                        "was replaced while in use. It now has the calls of both files, and the \
                         other was kept as {name}"
                    ),
                    None => "was deleted while in use. It was written again".into(),
                },
                State::Damaged(reason) => format!(
                    "was damaged ({reason}). It was rebuilt from all that could be read, and the \
                     old file was kept as {}",
                    rebuild(&self.dir, None, "damaged")?.unwrap_or_default()
                ),
            };
            let message = format!("the journal in {} {repair}", self.dir.display());
            self.problems.lock().add(Event::Repair, now().at, message);
            self.recent.extend(mem::take(&mut self.unwritten.calls));
            self.unwritten.calls = mem::take(&mut self.recent);
            self.state = State::Closed;
        }
    }

    /// If the file could not be read at the start, this run's time does not go on from the file's.
    /// The gap between them is then a stop like any other that only the wall clock told.
    fn spare_an_unread_past(&mut self) {
        if !self.is_past_known
            && let Ok(reader) = Reader::open(&self.dir)
        {
            let Reading { at, wall } = self.start.reading;
            let from = reader.and_then(|reader| reader.last_write(wall));
            let stop = |from: Reading| Some(Stop { from, length: at.checked_sub(from.at)? });
            (self.start.stop, self.is_past_known) = (from.and_then(stop), true);
        }
    }

    /// Keeps room on the disk for the last write, or frees it. The journal works without, too.
    pub(super) fn set_reserve(&self, is_kept: bool) {
        if self.lock.is_some() {
            let change = if is_kept { file::make_reserve } else { file::free_reserve };
            change(&self.dir).ok();
        }
    }

    /// The next write opens the file again.
    pub(super) fn close(&mut self) {
        if let State::Open(database) = mem::replace(&mut self.state, State::Closed)
            && let Err(error) = database.close()
        {
            tracing::warn!("the journal {error}, so its latest calls stay in its write-ahead log");
        }
        (self.lock, self.last_write) = (None, None);
    }

    fn watch_clock(&mut self, now: Reading) {
        let jump = self.last_reading.replace(now).map_or(0, |last| now.jump_since(last));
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

/// Makes a new journal of all that can be read of this process's `own` files and of the file in
/// `dir`. That file is set aside only once the new one is whole, and the result is its new name.
fn rebuild(
    dir: &Path,
    own: Option<&(Reader, Stamps)>,
    word: &str,
) -> Result<Option<String>, Error> {
    let rebuilt = dir.join(REBUILT_NAME);
    let fill = || {
        file::remove(&rebuilt)?;
        database::copy(own.map(|(reader, _)| reader), &rebuilt)?;
        if let Some((_, stamps)) = own {
            if stamps.is_database_in_place(&Stamps::of(dir)) {
                return Ok(());
            }
            stamps.remove_own_log(dir)?;
        }
        match Reader::open(dir) {
            Ok(reader) => database::copy(reader.as_ref(), &rebuilt),
            Err(Error::Damaged(_)) => Ok(()),
            Err(error) => own.map(drop).ok_or(error),
        }
    };
    fill().inspect_err(|_| drop(file::remove(&rebuilt)))?;
    let name = file::set_aside(dir, word)?;
    fs::rename(rebuilt, dir.join(file::NAME))?;
    Ok(name)
}
