//! All that a meter keeps, who pays for a call, and who hears of the decision.

use std::{
    borrow::Cow,
    net::IpAddr,
    ops::Deref,
    sync::{
        Arc, Once, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use didbot_budget::{Call, Findings, Limit, NAMED, Plan, Plans, Policy, Rate, Route};
use elsa::sync::FrozenMap;
use http::Extensions;

use super::{
    account::Account,
    buffers::{BufferLimits, Buffers},
    calls::CallLimiter,
    charge::{Charge, Identity, Payer},
    clock::Clock,
    config::{
        self, AddressesSection, Config, ConfigError, Headers, Mode, StoreSection, WritesSection,
    },
    held::HeldCalls,
    observe::{Decision, Hook, Metrics, Observer},
    permit::Permit,
    refusal::{Cause, Refusal},
    store::Store,
    table::{Key, Secret},
};

static METERS_BUILT: AtomicU64 = AtomicU64::new(0);

/// All of a meter. A reload replaces the config in force, and keeps the rest.
pub(super) struct Decider {
    /// No two meters of one process have the same.
    pub(super) id: u64,
    /// The config that it was built with. Reading this one takes no atomic write, which is a tenth
    /// of a decision.
    first: Arc<Active>,
    reloaded: OnceLock<ArcSwap<Active>>,
    pub(super) secret: Secret,
    clock: Clock,
    pub(super) calls: CallLimiter,
    pub(super) held: HeldCalls,
    pub(super) store: Store,
    pub(super) buffers: Buffers,
    pub(super) observer: Observer,
    /// The names that `WriteMeter::route` has lent out, which must outlive their config.
    pub(super) route_names: FrozenMap<Arc<str>, Arc<str>>,
}

/// What a meter needs of the config in force. A call is decided by one from start to end.
pub(super) struct Active {
    pub(super) policy: Arc<Policy>,
    pub(super) writes: WritesSection,
    store: Option<StoreSection>,
    mode: Mode,
    pub(super) headers: Headers,
    pub(super) body_timeout: Duration,
    /// `[addresses]`, set or not.
    pub(super) addresses: AddressesSection,
    pub(super) has_addresses: bool,
    pub(super) largest_body: u64,
    pub(super) buffer_limits: BufferLimits,
    /// The default rates of ops and bytes, unless `[calls]` must be asked first.
    pub(super) plain_rates: Option<[Rate; NAMED]>,
    metrics: Metrics,
    // Mistakes in the host's code, each of which is logged once.
    unknown_plan: Once,
    unknown_limit: Once,
    missing_scopes: Box<[Once]>,
}

pub(super) enum ActiveRef<'a> {
    First(&'a Arc<Active>),
    Reloaded(Guard<Arc<Active>>),
}

impl Deref for ActiveRef<'_> {
    type Target = Arc<Active>;

    #[inline]
    fn deref(&self) -> &Arc<Active> {
        match self {
            Self::First(active) => active,
            Self::Reloaded(active) => active,
        }
    }
}

impl Active {
    fn new(config: &Config) -> Result<Self, ConfigError> {
        let policy = config.policy()?;
        for warning in config.warnings(&policy).0 {
            tracing::warn!("{warning}");
        }
        let read_whole = policy.charged_routes().filter(|route| route.reads_body());
        let largest_read = read_whole.filter_map(|route| route.max_bytes).max().unwrap_or(0);
        Ok(Self {
            buffer_limits: BufferLimits::new(config.limits.max_buffered_bytes, largest_read),
            addresses: config.addresses.clone().unwrap_or_default(),
            has_addresses: config.addresses.is_some(),
            plain_rates: policy
                .plans()
                .defaults
                .rates()
                .filter(|_| !policy.options().calls.is_on()),
            largest_body: policy.largest_body(),
            metrics: Metrics::new(&policy, config.meter.mode == Mode::Enforce),
            unknown_plan: Once::new(),
            unknown_limit: Once::new(),
            missing_scopes: policy.limits().iter().map(|_| Once::new()).collect(),
            policy: policy.into(),
            writes: config.writes.clone(),
            store: config.store.clone(),
            mode: config.meter.mode,
            headers: config.meter.headers,
            body_timeout: config.limits.body_timeout.0,
        })
    }

    #[inline]
    pub(super) fn is_enforced(&self) -> bool {
        self.mode == Mode::Enforce
    }

    /// The figures of an account that has a plan, figures or an address from the host's code.
    fn plan_from_code<'a>(&'a self, account: &Account, clock: &Clock) -> Cow<'a, Plan> {
        let (plans, limits) = (self.policy.plans(), self.policy.limits());
        if let Some(plan) = account.plan().filter(|plan| !plans.named.contains_key(*plan)) {
            self.unknown_plan.call_once(|| {
                tracing::warn!(
                    plan,
                    "an account has a plan that is not in [plans], so the defaults apply to it. \
                     This is said once, for the first such plan"
                );
            });
        }
        let mut findings = Findings::default();
        let changes =
            account.limits().map(|own| config::changes("with_limits", own, limits, &mut findings));
        if let Some(finding) = findings.0.first() {
            self.unknown_limit.call_once(|| tracing::warn!("{finding}. This is said once"));
        }
        let changes = changes.unwrap_or_default();
        let (own, name) = match account.address() {
            Some(_) => (None, account.plan().or(Some(Plans::ANONYMOUS))),
            None => (plans.account(account.as_str(), || clock.wall_time()), account.plan()),
        };
        let mut plan = plans.resolve(own, name, &changes);
        if let Cow::Owned(plan) = &mut plan {
            for index in changes.iter().map(|change| change.limit) {
                plan.figures[index] =
                    plan.figures[index].map(|own| config::clamp(&limits[index], own));
            }
        }
        plan
    }

    /// A scope that comes from no path and from no account is most likely misspelt.
    pub(super) fn note_missing_scope(&self, limit: &Limit) {
        self.missing_scopes[limit.index].call_once(|| {
            let scope = limit.scope.as_deref().unwrap_or_default();
            let has_it = |route: &Route| route.scopes.iter().any(|parameter| parameter.name == scope);
            if !self.policy.routes().iter().any(|route| route.weight(limit).is_some() && has_it(route)) {
                tracing::warn!(
                    "{}.scope: a call did not spend this limit, as neither its route nor its account \
                     has the scope {scope:?}. If it should have, correct the name, or give the \
                     account that scope. This is said once",
                    limit.key()
                );
            }
        });
    }
}

impl Decider {
    /// With no `store_clock`, a remote store keeps its own time.
    pub(super) fn new(
        config: &Config,
        clock: Clock,
        store_clock: Option<Clock>,
        hook: Option<Hook>,
    ) -> Result<Self, ConfigError> {
        let (active, secret) = (Active::new(config)?, Secret::random());
        let store =
            Store::new(&active.policy, config.store.as_ref(), secret, clock.clone(), store_clock)?;
        Ok(Self {
            id: METERS_BUILT.fetch_add(1, Relaxed),
            first: active.into(),
            reloaded: OnceLock::new(),
            secret,
            calls: CallLimiter::new(secret, clock.clone()),
            held: HeldCalls::default(),
            store,
            buffers: Buffers::default(),
            observer: Observer::new(hook, clock.clone()),
            route_names: FrozenMap::new(),
            clock,
        })
    }

    /// The config in force. Take it once for each call.
    #[inline]
    pub(super) fn active(&self) -> ActiveRef<'_> {
        self.reloaded
            .get()
            .map_or(ActiveRef::First(&self.first), |latest| ActiveRef::Reloaded(latest.load()))
    }

    pub(super) fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        if config.store != self.active().store {
            let message = "a change of this section needs a restart; restart, or change it back";
            return Err(ConfigError::new("store", message));
        }
        let active = Arc::new(Active::new(config)?);
        self.reloaded.get_or_init(|| ArcSwap::new(active.clone())).store(active);
        Ok(())
    }

    #[inline]
    pub(super) fn payer<'a>(&self, active: &'a Active, account: &'a Account) -> Payer<'a> {
        let (policy, text) = (&*active.policy, account.as_str());
        let plan = if account.is_plain() {
            let own = policy.plans().account(text, || self.clock.wall_time());
            Cow::Borrowed(own.map_or(&policy.plans().defaults, |own| &own.plan))
        } else {
            active.plan_from_code(account, &self.clock)
        };
        let (identity, key) = match account.address() {
            None => (Identity::Account(text), self.secret.payer(text.as_bytes())),
            Some(address) => self.address_payer(&active.addresses, address),
        };
        Payer { account, identity, key, policy, plan }
    }

    /// No address is ever evicted, since that would give it a fresh burst. New ones share a budget.
    fn address_payer(
        &self,
        addresses: &AddressesSection,
        address: IpAddr,
    ) -> (Identity<'static>, Key) {
        let identity = Identity::Address { address: addresses.payer(address), max: addresses.max };
        let key = self.secret.payer(&identity.bytes()).of_address();
        if self.store.has_room_for_address(key, addresses.max) {
            return (identity, key);
        }
        // A remote store has room of its own, so it is still told the address.
        (identity, self.secret.payer(&Identity::FurtherAddresses.bytes()))
    }

    /// Reports a decision to the hook, the log and the metrics. In shadow mode a refusal then
    /// becomes a permit.
    #[inline]
    pub(super) fn conclude(
        &self,
        active: &Active,
        account: Option<&Account>,
        route: &Route,
        call: &Call,
        extensions: Option<&Extensions>,
        outcome: Result<Permit, Cause>,
    ) -> Result<Permit, Refusal> {
        let (outcome, is_enforced) = (outcome.map_err(Refusal), active.is_enforced());
        let (refusal, held) =
            (outcome.as_ref().err(), outcome.as_ref().ok().and_then(Permit::held));
        let decision = self.decision(active, account, call);
        self.report(active, route, Decision { refusal, held, extensions, ..decision });
        if outcome.is_err() && !is_enforced { Ok(Permit::free()) } else { outcome }
    }

    /// The decision that a call was admitted at once.
    #[inline]
    pub(super) fn decision<'a>(
        &self,
        active: &Active,
        account: Option<&'a Account>,
        call: &'a Call,
    ) -> Decision<'a> {
        let is_exempt = self.observer.has_hook()
            && account.filter(|account| account.address().is_none()).is_some_and(|account| {
                let own =
                    active.policy.plans().account(account.as_str(), || self.clock.wall_time());
                own.is_some_and(|own| own.plan.is_exempt)
            });
        let is_enforced = active.is_enforced();
        let (refusal, held, extensions) = (None, None, None);
        Decision {
            account,
            call,
            refusal,
            held,
            is_enforced,
            is_exempt,
            is_cut_off: false,
            extensions,
        }
    }

    #[inline]
    pub(super) fn report(&self, active: &Active, route: &Route, decision: Decision<'_>) {
        self.observer.observe(decision, route, &active.metrics);
    }

    /// The payer of something that was spent earlier.
    fn past_payer<'a>(
        &self,
        active: &'a Active,
        account: &'a Account,
        was_exempt: Option<bool>,
    ) -> Payer<'a> {
        let mut payer = self.payer(active, account);
        if was_exempt == Some(true) {
            payer.plan = Cow::Owned(Plan::exempt(active.policy.limits()));
        }
        // What was spent before an exemption or a block must still be spent when that ends.
        for (index, default) in active.policy.plans().defaults.figures.iter().enumerate() {
            let own = payer.plan.figures[index];
            if own.map_or(was_exempt == Some(false), |own| own.capacity() == 0) {
                payer.plan.to_mut().figures[index] = *default;
            }
        }
        payer
    }

    /// Spends of one of an account's limits until it lacks `spent`.
    pub(super) fn restore_spent(&self, account: &Account, limit: &str, spent: u64) {
        let active = self.active();
        let payer = self.past_payer(&active, account, Some(false));
        if let Some(charge) = payer.own_limits().iter().find(|charge| *charge.limit.name == *limit)
        {
            self.store.raise(&payer, Charge { amount: spent, ..*charge });
        }
    }

    /// Charges a call that was admitted earlier. Nothing can refuse it, and nobody hears of it.
    pub(super) fn restore(
        &self,
        account: &Account,
        call: &Call,
        was_exempt: Option<bool>,
    ) -> Permit {
        let active = self.active();
        let (payer, route) =
            (self.past_payer(&active, account, was_exempt), active.policy.route(call.name()));
        let mut charges = payer.charges(route, call, route.cost(call), |_| ());
        for charge in &mut charges {
            charge.amount = charge.amount.min(charge.figures.capacity());
        }
        let receipt = (!charges.is_empty()).then(|| self.store.restore(&payer, &charges));
        receipt.flatten().map_or_else(Permit::free, Permit::new)
    }
}
