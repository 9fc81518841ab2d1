//! The real meter under the config that is tried, on a clock that follows the journal.
//!
//! It holds calls in that time too. A held payer is taken to wait for each answer, as a script
//! does, so its later calls queue up and each one's wait starts when the one before has passed.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use didbot_budget::Micros;
use didbot_serve::write_meter::{
    Account, Clock, Config, ConfigError, ManualClock, WriteMeter, config::Mode,
};
use futures_util::FutureExt;

use super::report::PayerReport;
use crate::journal::{Reading, Record, Refused};

/// The most calls of one record that are let pass. Only a damaged row stands for more.
const MAX_PASSED: u64 = 100_000;

type Payers = HashMap<Account, PayerReport>;

pub(super) struct Trial {
    meter: WriteMeter,
    clock: ManualClock,
    hold: Micros,
    lines: HashMap<Account, Line>,
    /// Who is held, by when they are tried again. Ties go to the call that has waited longest.
    retries: BTreeMap<(Micros, Reverse<Micros>, u64), Account>,
    /// How many retries there have been. It keeps their keys apart.
    holds: u64,
}

/// One payer's calls that have not been decided.
#[derive(Default)]
struct Line {
    records: VecDeque<Record>,
    /// How long the first call has been held, and how many of its record have passed.
    held: Micros,
    passed: u64,
}

impl Trial {
    pub(super) fn new(config: &Config, last_write: Reading) -> Result<Self, ConfigError> {
        // In memory, so that the live budgets are not touched, and enforcing, so that we see refusals.
        let mut config = config.clone();
        config.store = None;
        config.meter.mode = Mode::Enforce;
        let hold = config.meter.hold.take().map_or(0, |hold| micros(hold.0));
        let clock = ManualClock::new();
        let date = {
            let clock = clock.clone();
            move || last_write.wall_of(micros(clock.elapsed()))
        };
        let meter =
            WriteMeter::builder(&config).clock(Clock::from(clock.clone()).with_wall_time(date));
        let (retries, lines) = (BTreeMap::new(), HashMap::new());
        Ok(Self { meter: meter.build()?, clock, hold, retries, lines, holds: 0 })
    }

    /// Records must come in the order of their times.
    pub(super) fn add(&mut self, record: Record, payers: &mut Payers) {
        self.run_until(record.at, payers);
        match self.lines.get_mut(&record.account) {
            Some(line) => line.records.push_back(record),
            None => {
                self.decide(record.at, Line { records: [record].into(), ..Line::default() }, payers)
            }
        }
    }

    /// Tries the held calls that are due by `now`.
    pub(super) fn run_until(&mut self, now: Micros, payers: &mut Payers) {
        while let Some(retry) = self.retries.first_entry().filter(|retry| retry.key().0 <= now) {
            let ((due, ..), account) = retry.remove_entry();
            let line = self.lines.remove(&account).unwrap_or_default();
            self.decide(due, line, payers);
        }
    }

    /// Decides the calls of `line` until one is held.
    fn decide(&mut self, now: Micros, mut line: Line, payers: &mut Payers) {
        self.clock.advance(Duration::from_micros(now).saturating_sub(self.clock.elapsed()));
        while let Some(record) = line.records.front() {
            let Some(PayerReport { replayed, .. }) = payers.get_mut(&record.account) else {
                return;
            };
            let charge = self.meter.charge(&record.account, &record.call).now_or_never();
            match charge.expect("memory does not wait") {
                Ok(permit) => {
                    record.finish(permit);
                    replayed.held += u64::from(line.held > 0);
                    (line.held, line.passed) = (0, line.passed + 1);
                    if line.passed < record.count.min(MAX_PASSED) {
                        continue;
                    }
                }
                Err(refusal) => {
                    let refused = Refused::new(&refusal, true);
                    let is_short = |wait: &Micros| (1..=self.hold - line.held).contains(wait);
                    if let Some(wait) = refused.wait.filter(is_short) {
                        (line.held, self.holds) = (line.held + wait, self.holds + 1);
                        let retry = (now.saturating_add(wait), Reverse(line.held), self.holds);
                        self.retries.insert(retry, record.account.clone());
                        self.lines.insert(record.account.clone(), line);
                        return;
                    }
                    // No time passes, so the rest of the record's calls would be refused alike.
                    replayed.refuse(&refused, record.count.saturating_sub(line.passed));
                }
            }
            line.records.pop_front();
            (line.held, line.passed) = (0, 0);
        }
    }
}

fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}
