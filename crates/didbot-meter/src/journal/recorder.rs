//! Builds the proxy's meter, charges it what earlier runs spent, and records what it decides.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use axum_core::body::Body;
use didbot_budget::{Micros, Policy};
use didbot_serve::write_meter::{
    Account, Clock, Config, ConfigError, Decision, Refund, WriteMeter,
};
use http::{Request, Response, StatusCode};
use parking_lot::Mutex;

use super::{Journal, Reader, Reading, Record, Refused};
use crate::pds::identity::APP_SCOPE;

/// What the meter's clock is set to once it follows the journal's time.
const PRESENT: Micros = Micros::MAX;

/// Who hears of each call beside the journal.
pub(crate) trait Observer: Send + Sync {
    /// Tells of a call once, when it has ended.
    fn add(&self, record: &Record);

    /// Tells of a call of an earlier run.
    fn add_past(&self, record: &Record, now: Micros);

    /// Tells of writes that had no verified account.
    fn add_unidentified(&self, at: Micros, count: u64);
}

/// It lasts as long as the process, and so does its meter.
pub(crate) struct Recorder {
    pub(crate) meter: WriteMeter,
    records: Records,
}

/// Where records go.
#[derive(Clone)]
struct Records {
    journal: Arc<Journal>,
    observer: Option<Arc<dyn Observer>>,
}

/// A request's extension. The meter's hook and the request's future each add what they know, in
/// either order, and the call's record is complete when the last of them lets go.
struct InFlight {
    records: Records,
    record: Mutex<Option<Record>>,
    /// The answer's status, and whether it gives a refund.
    answer: OnceLock<(StatusCode, bool)>,
    /// Set if an address pays. Its paths are a stranger's text, so only scopes with a limit are kept.
    policy: Option<Arc<Policy>>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(record) = self.record.get_mut().take() {
            let (status, is_refunded) = self.answer.take().unzip();
            self.records.ended(Record { status, is_refunded: is_refunded == Some(true), ..record });
        }
    }
}

impl Recorder {
    /// It returns at once. The journal's thread then charges the meter each past call at its own
    /// time, and only [`run`](Self::run) waits for that.
    pub(crate) fn start(
        config: &Config,
        journal: Arc<Journal>,
        observer: Option<Arc<dyn Observer>>,
    ) -> anyhow::Result<Self> {
        let (recorder, restore) = Self::new(config, Arc::clone(&journal), observer)?;
        if config.store.is_none() {
            journal.meter.get_or_init(|| recorder.meter.clone());
        }
        journal.start(restore)?;
        Ok(recorder)
    }

    /// The meter's clock stands still until the function that comes with it has run.
    pub(super) fn new(
        config: &Config,
        journal: Arc<Journal>,
        observer: Option<Arc<dyn Observer>>,
    ) -> Result<(Self, impl FnOnce(Option<&Reader>) + Send + use<>), ConfigError> {
        let records = Records { journal, observer };
        let (timeline, now) = (records.journal.timeline, records.journal.timeline.read());
        let time = Arc::new(AtomicU64::new(0));
        let [for_clock, for_date] = [&time; 2].map(Arc::clone);
        let clock = Clock::from_fn(move || match for_clock.load(Relaxed) {
            PRESENT => Duration::from_micros(timeline.now()),
            past => Duration::from_micros(past),
        });
        let clock = clock.with_wall_time(move || match for_date.load(Relaxed) {
            PRESENT => SystemTime::now(),
            past => now.wall_of(past),
        });

        let mut builder = WriteMeter::builder(config).local_clock(clock);
        if records.are_read() {
            let records = records.clone();
            builder = builder.on_decision(move |decision| records.decided(decision));
        }
        let meter = builder.build()?;

        let recorder = Self { meter: meter.clone(), records: records.clone() };
        let restore = move |past: Option<&Reader>| {
            if let Some(past) = past {
                records.restore(past, now, &meter, &time);
            }
            time.store(PRESENT, Relaxed);
        };
        Ok((recorder, restore))
    }

    /// Waits until the meter knows what earlier runs spent.
    pub(crate) async fn restored(&self) {
        self.records.journal.restored().await;
    }

    /// Counts a write that never reaches the meter, because it has no verified account.
    pub(crate) fn record_unidentified(&self) {
        self.records.add_unidentified();
    }

    /// Sends `request` through `metered`, which has the meter's layer, and records how it ends.
    pub(crate) async fn run<E, F: Future<Output = Result<Response<Body>, E>>>(
        &self,
        mut request: Request<Body>,
        metered: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>, E> {
        self.restored().await;
        let in_flight = self.records.are_read().then(|| {
            let (records, record) = (self.records.clone(), Mutex::new(None));
            let policy =
                request.extensions().get::<Account>().is_none().then(|| self.meter.policy());
            let in_flight = Arc::new(InFlight { records, record, answer: OnceLock::new(), policy });
            request.extensions_mut().insert(Arc::clone(&in_flight));
            in_flight
        });
        let response = metered(request).await?;
        if let Some(in_flight) = in_flight {
            let is_refunded = response.extensions().get::<Refund>().is_some();
            in_flight.answer.get_or_init(|| (response.status(), is_refunded));
        }
        Ok(response)
    }
}

impl Records {
    fn are_read(&self) -> bool {
        self.journal.has_file() || self.observer.is_some()
    }

    fn restore(&self, past: &Reader, now: Reading, meter: &WriteMeter, time: &AtomicU64) {
        if let Some(observer) = &self.observer {
            past.unidentified(now).for_each(|(at, count)| observer.add_unidentified(at, count));
        }
        let mut levels = past.levels(now).into_iter().peekable();
        let mut restore_levels = |until| {
            while let Some(level) = levels.next_if(|level| level.at < until) {
                time.fetch_max(level.at, Relaxed);
                meter.restore_spent(&level.account, &level.limit, level.spent);
            }
        };
        for record in past.records(now) {
            restore_levels(record.at);
            if let Some(observer) = &self.observer {
                observer.add_past(&record, now.at);
            }
            if record.is_charged && !record.is_refunded {
                time.store(record.at, Relaxed);
                record.finish(match record.was_exempt {
                    Some(was_exempt) => meter.restore_as(&record.account, &record.call, was_exempt),
                    None => meter.restore(&record.account, &record.call),
                });
            }
        }
        restore_levels(Micros::MAX);
    }

    fn decided(&self, decision: &Decision<'_>) {
        let Some(account) = decision.account() else { return self.add_unidentified() };
        let mut call = decision.call().clone();
        if let Some(app) = account.scope(APP_SCOPE) {
            call = call.with_scope(APP_SCOPE, app);
        }
        let in_flight =
            decision.extensions().and_then(|extensions| extensions.get::<Arc<InFlight>>());
        if let Some(policy) = in_flight.and_then(|in_flight| in_flight.policy.as_ref()) {
            call.retain_scopes(|name| {
                policy.limits().iter().any(|limit| limit.scope.as_deref() == Some(name))
            });
        }
        let refused = |refusal| Box::new(Refused::new(refusal, decision.is_enforced()));
        let would_be_held = decision.held().is_some() && !decision.is_enforced();
        let record = Record {
            refusal: decision.refusal().map(refused),
            held: decision.held().map_or(0, |held| held.as_micros() as Micros),
            is_charged: decision.is_cut_off() || (decision.refusal().is_none() && !would_be_held),
            was_exempt: Some(decision.is_exempt()),
            ..Record::new(self.journal.next_at(), account.clone(), call)
        };
        match in_flight {
            Some(in_flight) if record.is_charged || !decision.is_enforced() => {
                // The process may not live to see the answer.
                if record.is_charged {
                    self.journal.add(record.clone());
                }
                *in_flight.record.lock() = Some(record);
            }
            _ => self.ended(record),
        }
    }

    fn ended(&self, record: Record) {
        if let Some(observer) = &self.observer {
            observer.add(&record);
        }
        self.journal.add(record);
    }

    fn add_unidentified(&self) {
        let now = self.journal.timeline.now();
        self.journal.add_unidentified(now);
        if let Some(observer) = &self.observer {
            observer.add_unidentified(now, 1);
        }
    }
}
