//! `didbot-meter replay`: what would this config have done to the calls in the journal?

mod least;
mod report;
mod text;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use didbot_budget::Micros;
use didbot_budget::Policy;
use didbot_serve::write_meter::config::Mode;
use didbot_serve::write_meter::{Account, Call, Config, ManualClock, RefusalKind, WriteMeter};
use futures_util::FutureExt;

use self::{
    least::Least,
    report::{AccountReport, Report, Uncertain},
};
use crate::{
    cli::output::print,
    journal::{Outcome, Reader, Record, Refused},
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
    let last_write = reader.last_write().map_err(explain)?.with_context(missing)?;

    let mut replay = Replay::new(setup)?;
    reader.records(last_write.at, |record| replay.add(record)).map_err(explain)?;
    let Replay { mut accounts, span, least, uncertain, .. } = replay;
    for (account, handle, _) in reader.handles().map_err(explain)? {
        accounts.entry(account).and_modify(|it| it.handle = Some(handle));
    }
    let span = span.map(|span| span.map(|at| last_write.rfc3339_of(at)));
    Ok(Report::new(span, accounts.into_values(), least.finish(), &uncertain))
}

struct Replay<'a> {
    policy: &'a Policy,
    meter: WriteMeter,
    clock: ManualClock,
    /// The times of the first call and the latest.
    span: Option<[Micros; 2]>,
    accounts: HashMap<Account, AccountReport>,
    least: Least<'a>,
    uncertain: Uncertain,
}

impl<'a> Replay<'a> {
    fn new(Setup { config, policy, .. }: &'a Setup) -> anyhow::Result<Self> {
        // In memory, so that the live budgets are not touched, and enforcing, so that we see refusals.
        let mut config = config.clone();
        config.store = None;
        config.meter.mode = Mode::Enforce;
        let clock = ManualClock::new();
        let uncertain = Uncertain {
            has_in_flight_cap: policy.options().calls.in_flight.is_some(),
            counts_collections: policy.limits().iter().any(|it| !it.collections.is_empty()),
            ..Uncertain::default()
        };
        Ok(Self {
            policy,
            meter: WriteMeter::builder(&config).clock(clock.clone()).build()?,
            clock,
            span: None,
            accounts: HashMap::new(),
            least: Least::new(policy),
            uncertain,
        })
    }

    fn add(&mut self, record: &Record) {
        let Record { at, account, call, outcome } = record;
        let before = self.span.map_or(0, |[_, last]| last);
        self.clock.advance(Duration::from_micros(at - before));
        self.span = Some([self.span.map_or(*at, |[first, _]| first), *at]);

        if record.is_cut_short() || record.refused().is_some_and(|it| is_malformed(call, it)) {
            self.uncertain.malformed += record.count();
            return;
        }
        let report =
            self.accounts.entry(account.clone()).or_insert_with(|| AccountReport::new(account));
        report.calls += record.count();
        if let Some(refused) = record.refused() {
            report.actual.add(refused, refused.count);
            self.uncertain.refused += if refused.is_enforced { refused.count } else { 0 };
            self.uncertain.merged += refused.count.saturating_sub(1);
        }

        let route = self.policy.route(call.name());
        if *route.name != *call.name() {
            self.uncertain.unrouted += record.count();
            return;
        }
        // A batch's ops were counted from its body. Any other call costs what this config says.
        let repriced;
        let call = if route.max_batch_writes.is_some() || call.ops() == Some(route.ops) {
            call
        } else {
            repriced = call.clone().with_ops(route.ops);
            &repriced
        };
        let is_refunded = *outcome == Outcome::Refunded;
        match route.price(call) {
            Ok(cost) => self.least.add(record, route, call, cost),
            Err(_) => self.uncertain.oversize += record.count(),
        }

        for left in (1..=record.count()).rev() {
            match self.meter.charge(account, call).now_or_never().expect("memory does not wait") {
                Ok(permit) if is_refunded => _ = permit.refund().now_or_never(),
                Ok(_) => {}
                // No time passes, so the rest of the record's calls would be refused alike.
                Err(refusal) => return report.replayed.add(&Refused::new(&refusal, true), left),
            }
        }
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
