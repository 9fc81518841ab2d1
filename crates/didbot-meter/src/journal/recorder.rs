//! Builds the proxy's meters, records their decisions, and carries what was spent from one to the
//! next.
//!
//! A new meter is charged every call in the journal, each at its own time. After a reload the old
//! meter still decides the requests that had already begun. For as long as both are in use,
//! decisions take turns, and each charge is copied to the other meter. So the two together admit no
//! more than one would.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum_core::body::Body;
use didbot_budget::Micros;
use didbot_serve::write_meter::{Clock, Config, ConfigError, Decision, Refund, WriteMeter};
use http::Response;
use parking_lot::RwLock;

use crate::{
    admin::history::History,
    figures::grouped,
    journal::{Charge, Journal, Outcome, Record, Refused},
    pds::identity::APP_SCOPE,
};

/// What a meter's clock is set to once it follows the journal's time.
const PRESENT: Micros = Micros::MAX;

thread_local! {
    /// The hook runs inside the poll of a request's future, and leaves the request's charge here.
    static CHARGED: Cell<Option<Arc<Charge>>> = const { Cell::new(None) };
}

/// It lasts as long as the process.
pub(crate) struct Recorder {
    pub(crate) journal: Arc<Journal>,
    /// `None` if nothing reads it.
    pub(crate) history: Option<Arc<History>>,
    /// The meters that keep their budgets in memory. With a `[store]`, Redis has every charge.
    meters: RwLock<Vec<Weak<WriteMeter>>>,
}

/// The meter of one config.
pub(crate) struct RecordedMeter {
    pub(crate) meter: Arc<WriteMeter>,
    recorder: Arc<Recorder>,
}

impl Recorder {
    pub(crate) fn new(journal: Arc<Journal>, history: Option<Arc<History>>) -> Arc<Self> {
        Arc::new(Self { journal, history, meters: RwLock::default() })
    }

    /// The first meter. The history is filled from the same pass over the journal.
    pub(crate) fn start(self: &Arc<Self>, config: &Config) -> Result<RecordedMeter, ConfigError> {
        let Some(history) = &self.history else { return self.build(config, None) };
        let now = self.journal.timeline.now();
        let minutes = self.journal.read(|reader| reader.unidentified()).unwrap_or_default();
        for (at, count) in minutes.into_iter().filter(|(at, _)| *at <= now) {
            history.add_unidentified(at, count);
        }
        self.build(config, Some(&|record| history.add_past(record, now)))
    }

    /// A meter to take over from the current one. It reads the whole journal, so it blocks.
    pub(crate) fn reload(self: &Arc<Self>, config: &Config) -> Result<RecordedMeter, ConfigError> {
        self.build(config, None)
    }

    fn build(
        self: &Arc<Self>,
        config: &Config,
        visit: Option<&dyn Fn(&Record)>,
    ) -> Result<RecordedMeter, ConfigError> {
        let recorder = Arc::clone(self);
        let builder = WriteMeter::builder(config).on_decision(move |it| recorder.record(it));
        let timeline = self.journal.timeline;

        let meter = if config.store.is_some() {
            if let Some(visit) = visit {
                self.journal.read(|reader| reader.records(timeline.now(), visit));
            }
            Arc::new(builder.build()?)
        } else {
            let time = Arc::new(AtomicU64::new(0));
            let clock = Clock::from_fn({
                let time = Arc::clone(&time);
                move || match time.load(Relaxed) {
                    PRESENT => Duration::from_micros(timeline.now()),
                    past => Duration::from_micros(past),
                }
            });
            let meter = Arc::new(builder.clock(clock).build()?);
            self.catch_up(&meter, &time, visit);
            meter
        };
        Ok(RecordedMeter { meter, recorder: Arc::clone(self) })
    }

    /// Charges `meter` all that was spent so far, and has it sent each later charge.
    fn catch_up(&self, meter: &Arc<WriteMeter>, time: &AtomicU64, visit: Option<&dyn Fn(&Record)>) {
        let copy = |charge: Arc<Charge>| {
            time.fetch_max(charge.record.at, Relaxed);
            charge.copy_to(meter);
        };
        let handover = self.journal.start_handover();
        if handover.forgotten > 0 && !self.journal.has_file() {
            tracing::warn!(
                "without proxy.state_dir, a reload carries over only the last {} writes",
                grouped(handover.charges.len() as u64)
            );
        }
        let mut charges = handover.charges.into_iter().peekable();
        self.journal.read(|reader| {
            reader.records(handover.until, |record| {
                visit.inspect(|visit| visit(record));
                let mut is_copied = false;
                while let Some(charge) = charges.next_if(|it| it.record.at <= record.at) {
                    is_copied = charge.record.at == record.at;
                    copy(charge);
                }
                // A refunded call is left out, as if it had not come.
                if !is_copied && record.outcome == Outcome::Admitted {
                    time.fetch_max(record.at, Relaxed);
                    drop(meter.restore(&record.account, &record.call));
                }
            })
        });
        charges.for_each(copy);
        self.journal.continue_handover().into_iter().for_each(copy);

        // Decisions wait only for the few that were made during the line above.
        let mut meters = self.meters.write();
        self.journal.end_handover().into_iter().for_each(copy);
        time.store(PRESENT, Relaxed);
        meters.push(Arc::downgrade(meter));
    }

    fn record(&self, decision: &Decision<'_>) {
        let Some(account) = decision.account() else { return self.record_unidentified() };
        let mut call = decision.call().clone();
        if let Some(app) = account.scope(APP_SCOPE) {
            call = call.with_scope(APP_SCOPE, app);
        }
        let outcome = decision.refusal().map_or(Outcome::Admitted, |refusal| {
            Outcome::Refused(Box::new(Refused::new(refusal, decision.is_enforced())))
        });
        let at = self.journal.timeline.now();
        let record = Record { at, account: account.clone(), call, outcome };
        if let Some(history) = &self.history {
            history.add(&record);
        }
        CHARGED.set(self.journal.add(record));
    }

    fn record_unidentified(&self) {
        let now = self.journal.timeline.now();
        self.journal.add_unidentified(now);
        if let Some(history) = &self.history {
            history.add_unidentified(now, 1);
        }
    }
}

impl RecordedMeter {
    /// Counts a write that never reaches the meter, because it has no verified account.
    pub(crate) fn record_unidentified(&self) {
        self.recorder.record_unidentified();
    }

    /// Runs a write's way through this meter's layer, and records whether it is refunded.
    pub(crate) async fn run<E>(
        &self,
        mut write: Pin<&mut impl Future<Output = Result<Response<Body>, E>>>,
    ) -> Result<Response<Body>, E> {
        let mut in_flight = InFlight { charge: None, is_refunded: false };
        let response = poll_fn(|context| match in_flight.charge {
            Some(_) => write.as_mut().poll(context),
            None => self.decide(&mut in_flight.charge, || write.as_mut().poll(context)),
        });
        let response = response.await?;
        in_flight.is_refunded = response.extensions().get::<Refund>().is_some();
        Ok(response)
    }

    /// Runs `poll`, in which the meter may decide. If it charges, so do all other meters.
    fn decide<T>(&self, charge: &mut Option<Arc<Charge>>, poll: impl FnOnce() -> T) -> T {
        let is_other = |it: &&Weak<WriteMeter>| it.as_ptr() != Arc::as_ptr(&self.meter);
        let meters = self.recorder.meters.read();
        if !meters.iter().any(|it| is_other(&it)) {
            let polled = poll();
            *charge = CHARGED.take();
            return polled;
        }
        drop(meters);

        let mut meters = self.recorder.meters.write();
        meters.retain(|meter| meter.strong_count() > 0);
        let polled = poll();
        *charge = CHARGED.take();
        if let Some(charge) = charge {
            let others = meters.iter().filter(is_other).filter_map(Weak::upgrade);
            others.for_each(|other| charge.copy_to(&other));
        }
        polled
    }
}

/// Finishes a charge when it is dropped, which is also when the caller hangs up.
struct InFlight {
    charge: Option<Arc<Charge>>,
    is_refunded: bool,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(charge) = &self.charge {
            charge.finish(self.is_refunded);
        }
    }
}
