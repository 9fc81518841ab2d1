//! The smallest budget that would have refused nobody.
//!
//! A faster refill needs a smaller burst, so there is no one smallest. We keep the config's rates
//! and periods, and find each limit's least capacity. When nobody is refused the limits do not
//! affect each other, so each is found by itself.

use std::collections::{BTreeMap, HashMap};

use didbot_budget::Policy;
use didbot_budget::{
    Bucket, Cost, Figures, Limit, Micros, Rate, Route, Share, Unit, Usage, WindowLog, name,
};
use didbot_serve::write_meter::{Account, Call};
use serde::Serialize;

use crate::{
    journal::{Outcome, Record},
    limits::{self, Setting},
};

const MAX_SHARED_BURST: u64 = 1 << 40;

#[derive(Serialize)]
pub(super) struct Need {
    #[serde(flatten)]
    pub(super) setting: Setting,
    /// What the config has for it.
    pub(super) configured: u64,
}

pub(super) struct Least<'a> {
    policy: &'a Policy,
    accounts: HashMap<Account, AccountUse>,
    /// All that was taken from each shared bucket, by its place in the list of limits.
    shared: BTreeMap<usize, Vec<Spend>>,
}

struct AccountUse {
    number: u32,
    /// In the order of [`limits::of`], and then the bucket of `[calls]`.
    limits: Vec<Option<LimitUse>>,
}

/// One account's use of one limit, if that had no ceiling.
struct LimitUse {
    limit: Limit,
    unscoped: Counter,
    scoped: HashMap<Vec<u8>, Counter>,
    /// The most that it ever held.
    peak: u64,
}

#[derive(Default)]
struct Counter {
    bucket: Bucket,
    window: WindowLog,
}

struct Spend {
    at: Micros,
    amount: u64,
    account: u32,
    is_refunded: bool,
}

impl<'a> Least<'a> {
    pub(super) fn new(policy: &'a Policy) -> Self {
        Self { policy, accounts: HashMap::new(), shared: BTreeMap::new() }
    }

    /// Counts `record`, whose call this config prices as `call` and `cost`.
    pub(super) fn add(&mut self, record: &Record, route: &Route, call: &Call, cost: Cost) {
        let number = self.accounts.len() as u32;
        let account = self.accounts.entry(record.account.clone()).or_insert_with(|| {
            let mut limits = limits::of(self.policy, Some(record.account.as_str()));
            let is_exempt = limits[0].is_none();
            limits.push(limits::calls(self.policy).filter(|_| !is_exempt));
            AccountUse {
                number,
                limits: limits.into_iter().map(|it| it.map(LimitUse::new)).collect(),
            }
        });
        let calls = account.limits.len() - 1;
        for (index, weight) in route.limits.iter().copied().chain([(calls, 1)]) {
            let Some(used) = &mut account.limits[index] else { continue };
            let spend = Spend {
                at: record.at,
                amount: used.limit.amount(weight, call, cost).saturating_mul(record.count()),
                account: account.number,
                is_refunded: record.outcome == Outcome::Refunded && index != calls,
            };
            match (spend.amount, used.limit.is_shared) {
                (0, _) => {}
                (_, true) => self.shared.entry(index).or_default().push(spend),
                (_, false) => used.add(&spend, call),
            }
        }
    }

    /// The defaults first, and then the accounts that the config names.
    pub(super) fn finish(self) -> Vec<Need> {
        let mut needs = BTreeMap::<(Option<&str>, usize), (&Limit, u64)>::new();
        for (account, used) in &self.accounts {
            let own =
                Some(account.as_str()).filter(|it| self.policy.plans().accounts.contains_key(*it));
            for (index, used) in used.limits.iter().enumerate() {
                let Some(LimitUse { limit, peak: peak @ 1.., .. }) = used else { continue };
                let owner = own.filter(|_| &*limit.name != name::CALLS);
                let (_, need) = needs.entry((owner, index)).or_insert((limit, self.floor(limit)));
                *need = (*peak).max(*need);
            }
        }
        for (&index, spends) in &self.shared {
            let limit = &self.policy.limits()[index];
            if let Figures::Bucket(rate) = limit.figures {
                needs.insert(
                    (None, index),
                    (&**limit, least_shared_burst(rate, spends, self.accounts.len())),
                );
            }
        }
        let need = |((owner, _), (limit, value)): ((_, _), (&Limit, _))| Need {
            setting: Setting::capacity(limit, owner, value),
            configured: limit.figures.capacity(),
        };
        needs.into_iter().map(need).collect()
    }

    /// The startup checks want the two bursts to hold the largest request.
    fn floor(&self, limit: &Limit) -> u64 {
        let largest = self.policy.named_routes().iter().map(Route::max_cost);
        match &*limit.name {
            name::OPS => largest.map(|it| it.ops).max().unwrap_or(0),
            name::BYTES => largest.map(|it| it.bytes).max().unwrap_or(0),
            _ => 0,
        }
    }
}

impl LimitUse {
    fn new(limit: Limit) -> Self {
        Self { limit, unscoped: Counter::default(), scoped: HashMap::new(), peak: 0 }
    }

    fn add(&mut self, &Spend { at, amount, is_refunded, .. }: &Spend, call: &Call) {
        let counter = match self.limit.scope.as_ref().map(|scope| call.scope(scope)) {
            Some(Some(value)) => self.scoped.entry(value.into()).or_default(),
            // Of all limits, only `[calls]` counts the calls that lack its scope.
            Some(None) if &*self.limit.name != name::CALLS => return,
            _ => &mut self.unscoped,
        };
        let kept = if is_refunded { 0 } else { amount };
        let before = match self.limit.figures {
            Figures::Bucket(rate) => {
                let deficit = counter.bucket.deficit(&rate, at).div_ceil(rate.period.into());
                counter.bucket.charge(&rate, at, kept);
                deficit.try_into().unwrap_or(u64::MAX)
            }
            Figures::Window { period, .. } => {
                let used = u64::MAX - counter.window.remaining(u64::MAX, at);
                let expiry = match self.limit.unit {
                    Unit::Calls => at.saturating_add(period),
                    Unit::Ops | Unit::Bytes => WindowLog::rounded_expiry(period, at),
                };
                counter.window.add(kept, expiry, at);
                used
            }
        };
        self.peak = self.peak.max(before.saturating_add(amount));
    }
}

/// What an account must leave for others depends on the burst, so the burst is found by bisection.
fn least_shared_burst(rate: Rate, spends: &[Spend], accounts: usize) -> u64 {
    let is_enough = |burst| admits_all(Rate { burst, ..rate }, spends, accounts);
    let (mut too_small, mut enough) = (0, rate.burst);
    while enough < MAX_SHARED_BURST && !is_enough(enough) {
        (too_small, enough) = (enough, MAX_SHARED_BURST.min(enough * 2));
    }
    while enough - too_small > 1 {
        let middle = too_small.midpoint(enough);
        if is_enough(middle) { enough = middle } else { too_small = middle }
    }
    enough
}

fn admits_all(rate: Rate, spends: &[Spend], accounts: usize) -> bool {
    let (share, mut bucket) = (Share::new(rate), Bucket::default());
    let mut usages = vec![Usage::default(); accounts];
    spends.iter().all(|&Spend { at, amount, account, is_refunded }| {
        let usage = &mut usages[account as usize];
        *usage = share.decayed(*usage, at);
        let is_admitted = amount <= share.remaining(bucket.deficit(&rate, at), *usage);
        if is_admitted && !is_refunded {
            bucket.charge(&rate, at, amount);
            share.add(usage, amount, at);
        }
        is_admitted
    })
}
