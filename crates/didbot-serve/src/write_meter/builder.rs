use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::write_meter::config::{Config, ConfigError, Findings, Headers, Mode, Settings};

use super::{
    buffers::Buffers,
    calls::CallLimiter,
    clock::Clock,
    decide::Decider,
    meter::{Inner, WriteMeter},
    observe::{Decision, Hook, Observer},
    policy::Policy,
    store::Store,
};

static METERS_BUILT: AtomicU64 = AtomicU64::new(0);

impl WriteMeter {
    /// A meter whose buckets are all full. Fails if the config does not pass the startup checks.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        Self::builder(config).build()
    }

    /// Like [`new`](Self::new), for a meter with a clock or a hook of its own.
    pub fn builder(config: &Config) -> WriteMeterBuilder {
        WriteMeterBuilder { config: config.clone(), clock: None, hook: None }
    }
}

/// Builds a [`WriteMeter`] with what a config file cannot hold.
///
/// ```
/// # use didbot_serve::write_meter::{Config, WriteMeter};
/// let meter = WriteMeter::builder(&Config::default())
///     .on_decision(|decision| {
///         if let Some(refusal) = decision.refusal() {
///             eprintln!("{:?}: {refusal}", decision.account());
///         }
///     })
///     .build()?;
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
#[must_use]
pub struct WriteMeterBuilder {
    config: Config,
    clock: Option<Clock>,
    hook: Option<Hook>,
}

impl WriteMeterBuilder {
    /// Takes the time from a [`ManualClock`](super::ManualClock) or from [`Clock::tokio`].
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: Some(clock.into()), ..self }
    }

    /// Calls `hook` with each decision. It runs on the caller's task with no lock held, so it
    /// should be quick.
    pub fn on_decision(self, hook: impl Fn(&Decision<'_>) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Box::new(hook)), ..self }
    }

    /// Runs the startup checks, logs their warnings, and makes the meter.
    pub fn build(self) -> Result<WriteMeter, ConfigError> {
        let sections = self.config.sections();
        let mut findings = Findings::default();
        if sections.store.is_some() && !cfg!(feature = "redis") {
            findings.add("store", "it needs the cargo feature `redis` of didbot-serve");
        }
        let settings = Settings::with_findings(&self.config, findings)?;
        for warning in &settings.warnings.0 {
            tracing::warn!("{warning}");
        }
        let clock = self.clock.clone().unwrap_or_else(Clock::monotonic);
        let policy = Policy::new(&settings);
        let store = Store::in_memory(&policy, &clock);
        #[cfg(feature = "redis")]
        let store = match &sections.store {
            Some(section) => store.with_redis(section, &policy, self.clock)?,
            None => store,
        };
        let is_enforced = sections.meter.mode == Mode::Enforce;
        let calls = CallLimiter::new(&policy, &clock);
        let observer = Observer::new(&settings.rules, self.hook, is_enforced, clock);
        Ok(WriteMeter(Arc::new(Inner {
            id: METERS_BUILT.fetch_add(1, Relaxed),
            decider: Decider { policy, calls, store, observer, is_enforced },
            buffers: Buffers::new(settings.max_buffered_bytes),
            largest_body_bytes: settings.plan(&settings.writes).largest_request_bytes,
            body_timeout: settings.body_timeout,
            has_atproto_headers: is_enforced && sections.meter.headers == Headers::Atproto,
        })))
    }
}

impl fmt::Debug for WriteMeterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteMeterBuilder")
            .field("config", &self.config)
            .field("clock", &self.clock)
            .finish_non_exhaustive()
    }
}
