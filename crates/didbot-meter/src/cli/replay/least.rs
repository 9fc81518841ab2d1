//! The smallest budget that would have refused and held nobody.
//!
//! A faster refill needs a smaller burst, so there is no one smallest. We keep the config's rates
//! and periods, and find each limit's least capacity. When nobody is refused the limits do not
//! affect each other, so each is found by itself.

use std::collections::{BTreeMap, HashMap};

use didbot_budget::{
    BYTES, Bucket, Cost, Figures, Limit, Micros, OPS, Plan, Plans, Policy, Rate, Route, Share,
    Unit, Usage, WindowLog,
};
use didbot_serve::write_meter::Account;
use serde::Serialize;

use crate::{
    journal::{Reading, Record},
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

/// Whose figures a call is under.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner<'a> {
    Defaults,
    Addresses,
    Account(&'a str),
}

pub(super) struct Least<'a> {
    policy: &'a Policy,
    last_write: Reading,
    /// The bucket of `[calls]`. Its index follows those of the policy's limits.
    calls: Option<Limit>,
    payers: HashMap<Account, PayerUse>,
    /// The most that any counter held, and the capacity that it has, by owner and limit.
    peaks: BTreeMap<(Owner<'a>, usize), (u64, u64)>,
    /// All that was taken from each shared bucket, by its index.
    shared: BTreeMap<usize, Vec<Spend>>,
}

/// One payer's use of its limits, if they had no ceiling.
struct PayerUse {
    number: u32,
    /// By the limit's index and the scope's value.
    counters: BTreeMap<(usize, Option<Vec<u8>>), Counter>,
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
    /// It needs room all the same, since it is charged first.
    is_refunded: bool,
}

impl<'a> Least<'a> {
    pub(super) fn new(policy: &'a Policy, last_write: Reading) -> Self {
        Self {
            policy,
            last_write,
            calls: limits::calls(policy)
                .map(|calls| Limit { index: policy.limits().len(), ..calls }),
            payers: HashMap::new(),
            peaks: BTreeMap::new(),
            shared: BTreeMap::new(),
        }
    }

    /// Counts `record`, which costs `cost` under this config.
    pub(super) fn add(&mut self, record: &Record, route: &Route, cost: Cost) {
        let ((owner, plan), number) = (self.plan_of(record), self.payers.len() as u32);
        let payer = self.payers.entry(record.account.clone());
        let payer = payer.or_insert_with(|| PayerUse { number, counters: BTreeMap::new() });

        let of_route = route.limits.iter().filter_map(|&(index, weight)| {
            let limit = &*self.policy.limits()[index];
            let scope = match &limit.scope {
                Some(scope) => Some(record.call.scope(scope)?),
                None => None,
            };
            let is_uncounted =
                record.outcome().is_some_and(|outcome| !limit.counts.includes(outcome));
            Some((
                owner,
                limit,
                plan.figures[index]?,
                weight,
                scope,
                record.is_refunded || is_uncounted,
            ))
        });
        // `[calls]` is the same for all, counts calls that lack its scope, and is never refunded.
        let of_calls = self.calls.iter().filter(|_| !plan.is_exempt).map(|limit| {
            let scope = limit.scope.as_ref().and_then(|scope| record.call.scope(scope));
            (Owner::Defaults, limit, limit.figures, 1, scope, false)
        });
        for (owner, limit, figures, weight, scope, is_refunded) in of_route.chain(of_calls) {
            let amount = limit.amount(weight, &record.call, cost).saturating_mul(record.count);
            let spend = Spend { at: record.at, amount, account: payer.number, is_refunded };
            if amount > 0 && limit.is_shared {
                self.shared.entry(limit.index).or_default().push(spend);
            } else if amount > 0 {
                let counter =
                    payer.counters.entry((limit.index, scope.map(Vec::from))).or_default();
                let (peak, _) =
                    self.peaks.entry((owner, limit.index)).or_insert((0, figures.capacity()));
                *peak = counter.add(&spend, figures, limit.unit).max(*peak);
            }
        }
    }

    /// The figures that the payer had at the time of its call.
    fn plan_of(&self, record: &Record) -> (Owner<'a>, &'a Plan) {
        let (plans, account) = (self.policy.plans(), record.account.as_str());
        let own = match record.account.address() {
            Some(_) => plans.named.get(Plans::ANONYMOUS).map(|plan| (Owner::Addresses, plan)),
            None => plans
                .account(account, || self.last_write.wall_of(record.at))
                .and(plans.accounts.get_key_value(account))
                .map(|(account, own)| (Owner::Account(account), &own.plan)),
        };
        own.unwrap_or((Owner::Defaults, &plans.defaults))
    }

    /// The defaults first, and then those who have figures of their own.
    pub(super) fn finish(mut self) -> Vec<Need> {
        for (&index, spends) in &self.shared {
            if let Some(rate) = self.policy.limits()[index].figures.rate() {
                let burst = least_shared_burst(rate, spends, self.payers.len());
                self.peaks.insert((Owner::Defaults, index), (burst, rate.burst));
            }
        }
        let limits =
            Vec::from_iter(self.policy.limits().iter().map(|limit| &**limit).chain(&self.calls));
        let need = |(&(owner, index), &(peak, configured))| {
            let limit = limits[index];
            let setting = match owner {
                Owner::Defaults => Setting::capacity(limit, None, self.floor(index).max(peak)),
                Owner::Account(account) => Setting::capacity(limit, Some(account), peak),
                // A plan has the keys of an account.
                Owner::Addresses => Setting {
                    section: format!("plans.{}", Plans::ANONYMOUS),
                    ..Setting::capacity(limit, Some(Plans::ANONYMOUS), peak)
                },
            };
            Need { setting, configured }
        };
        self.peaks.iter().map(need).collect()
    }

    /// The startup checks want the two bursts of `[writes]` to hold the largest request.
    fn floor(&self, index: usize) -> u64 {
        let amount = |route: &Route| match index {
            OPS => route.max_cost().ops,
            BYTES => route.max_cost().bytes,
            _ => 0,
        };
        self.policy.charged_routes().map(amount).max().unwrap_or(0)
    }
}

impl Counter {
    /// Gives the capacity that it needs for `spend`.
    fn add(
        &mut self,
        &Spend { at, amount, is_refunded, .. }: &Spend,
        figures: Figures,
        unit: Unit,
    ) -> u64 {
        let kept = if is_refunded { 0 } else { amount };
        let before = match figures {
            Figures::Bucket(rate) => {
                let deficit = self.bucket.deficit(&rate, at).div_ceil(rate.period.into());
                self.bucket.charge(&rate, at, kept);
                deficit.try_into().unwrap_or(u64::MAX)
            }
            Figures::Window { period, .. } => {
                let used = u64::MAX - self.window.remaining(u64::MAX, at);
                let expiry = match unit {
                    Unit::Calls => at.saturating_add(period),
                    Unit::Ops | Unit::Bytes => WindowLog::rounded_expiry(period, at),
                };
                self.window.add(kept, expiry, at);
                used
            }
        };
        before.saturating_add(amount)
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
        let is_admitted = amount <= share.remaining(bucket.deficit(&rate, at), *usage, at);
        if is_admitted && !is_refunded {
            bucket.charge(&rate, at, amount);
            share.add(usage, amount, at);
        }
        is_admitted
    })
}
