//! `didbot-meter replay`: what would this config have done to the calls in the journal?

mod least;
mod report;
mod text;
mod trial;

use std::{
    collections::{BTreeMap, HashMap},
    iter,
    path::{Path, PathBuf},
};

use anyhow::Context;
use didbot_budget::{Micros, PaidBy, Policy};
use didbot_serve::write_meter::{Account, Call, Config, RefusalKind};

use self::{
    least::Least,
    report::{PayerReport, Report, Uncertain},
    trial::Trial,
};
use crate::{
    cli::output::print,
    journal::{Reader, Reading, Record, Refused, wall_clock},
    setup::{Flags, Setup},
};

pub(crate) fn run(file: &Path, state_dir: Option<PathBuf>, as_json: bool) -> anyhow::Result<()> {
    let setup = Setup::new(Config::load(file)?, Flags::default())?;
    let dir = state_dir.or_else(|| setup.config.proxy.state_dir.clone());
    let dir = dir.context("set proxy.state_dir in the config, or give --state-dir")?;
    let report = replay(&setup, &dir)?;
    let text = match as_json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => text::render(&file.to_string_lossy(), &report),
    };
    Ok(print(&text)?)
}

pub(crate) fn replay(setup: &Setup, dir: &Path) -> anyhow::Result<Report> {
    let explain = |error| anyhow::anyhow!("the journal in {} {error}", dir.display());
    let missing = || format!("there is no journal in {}; `serve` writes it", dir.display());
    let reader = Reader::open(dir).map_err(explain)?.with_context(missing)?;
    let last_write = reader.last_write(wall_clock()).with_context(missing)?;

    let mut replay = Replay::new(setup, last_write)?;
    for record in by_arrival(reader.records(last_write), reader.longest_hold()) {
        replay.add(record);
    }
    replay.trial.run_until(Micros::MAX, &mut replay.payers);
    let Replay { mut payers, span, least, mut uncertain, .. } = replay;
    for (account, handle, _) in reader.handles() {
        payers.entry(account).and_modify(|payer| payer.handle = Some(handle));
    }
    anyhow::ensure!(!reader.is_outdated(), "the journal changed while it was read; try again");
    uncertain.is_damaged = reader.has_bad_pages() || reader.bad_rows() > 0;
    let span = span.map(|span| span.map(|at| last_write.rfc3339_of(at)));
    Ok(Report::new(span, payers.into_values(), least.finish(), &uncertain))
}

/// A record's time is that of its decision. This moves a held call back to when it came.
fn by_arrival(
    records: impl Iterator<Item = Record>,
    longest_hold: Micros,
) -> impl Iterator<Item = Record> {
    let (mut records, mut sorted) = (records.enumerate().peekable(), BTreeMap::new());
    let mut last_at = 0;
    iter::from_fn(move || {
        while let Some((number, record)) = records.next_if(|(_, next)| {
            let earliest = sorted.first_key_value();
            earliest.is_none_or(|(&(at, _), _)| next.at.saturating_sub(longest_hold) < at)
        }) {
            sorted.insert((record.arrival(), number), record);
        }
        let ((at, _), record) = sorted.pop_first()?;
        last_at = at.max(last_at);
        Some(Record { at: last_at, ..record })
    })
}

struct Replay<'a> {
    policy: &'a Policy,
    trial: Trial,
    /// The times of the first call and the latest.
    span: Option<[Micros; 2]>,
    payers: HashMap<Account, PayerReport>,
    least: Least<'a>,
    uncertain: Uncertain,
}

impl<'a> Replay<'a> {
    fn new(Setup { config, policy, .. }: &'a Setup, last_write: Reading) -> anyhow::Result<Self> {
        let uncertain = Uncertain {
            has_in_flight_cap: policy.options().calls.in_flight.is_some(),
            counts_collections: policy.limits().iter().any(|limit| !limit.collections.is_empty()),
            ..Uncertain::default()
        };
        Ok(Self {
            policy,
            trial: Trial::new(config, last_write)?,
            span: None,
            payers: HashMap::new(),
            least: Least::new(policy, last_write),
            uncertain,
        })
    }

    fn add(&mut self, mut record: Record) {
        self.span = Some([self.span.map_or(record.at, |[first, _]| first), record.at]);
        let is_malformed = |refused| is_malformed(&record.call, refused);
        if !record.is_charged
            && (record.is_cut_short() || record.refused().is_some_and(is_malformed))
        {
            self.uncertain.malformed += record.count;
            return;
        }
        let payer = self.payers.entry(record.account.clone());
        let payer = payer.or_insert_with_key(PayerReport::new);
        payer.calls += record.count;
        self.uncertain.merged += record.count.saturating_sub(1);
        if let Some(refused) = record.refused() {
            payer.actual.refuse(refused, record.count);
            self.uncertain.refused += if refused.is_enforced { record.count } else { 0 };
        } else {
            payer.actual.held += if record.held > 0 { record.count } else { 0 };
        }
        if record.is_charged {
            // The others were refunded too, at some time within a minute.
            record.count = 1;
        }

        let route = self.policy.route(record.call.name());
        if *route.name != *record.call.name() || route.payer == PaidBy::Nobody {
            self.uncertain.unrouted += record.count;
            return;
        }
        // A batch's ops were counted from its body. Any other call costs what this config says.
        if route.max_batch_writes.is_none() {
            record.call = record.call.with_ops(route.ops);
        }
        match route.price(&record.call) {
            Ok(cost) => self.least.add(&record, route, cost),
            Err(_) => self.uncertain.oversize += record.count,
        }
        self.trial.add(record, &mut self.payers);
    }
}

/// Whether a request was refused for its form, which no config changes. A batch that is too long is
/// also an `InvalidRequest`, but its writes were counted.
fn is_malformed(call: &Call, refused: &Refused) -> bool {
    use RefusalKind::{InvalidRequest, RequestTimeout, UnsupportedMediaType};
    let is = |kind: RefusalKind| refused.error == kind.as_str();
    let is_counted = refused.limit.is_some() || call.ops().is_some_and(|ops| ops > 1);
    is(RequestTimeout) || is(UnsupportedMediaType) || (is(InvalidRequest) && !is_counted)
}
