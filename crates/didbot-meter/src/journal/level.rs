//! How the buckets stood after their latest calls.
//!
//! Calls expire, and a bucket that has not been full since then cannot be restored from the rest.

use std::{collections::HashSet, time::SystemTime};

use didbot_budget::Micros;
use didbot_serve::write_meter::{Account, WriteMeter};
use futures_util::FutureExt;

use super::timeline::Timeline;

/// The account under which shared buckets are kept. It is no DID, so it has never used them.
const HOST: &str = "host";

pub(super) struct StoredLevel {
    pub(super) at: Micros,
    pub(super) account: Account,
    pub(super) limit: String,
    pub(super) spent: u64,
}

impl StoredLevel {
    /// The unscoped buckets of the accounts among `payers`, and the shared ones. No address is kept.
    pub(super) fn of<'a>(
        payers: impl Iterator<Item = &'a Account>,
        meter: &WriteMeter,
        timeline: &Timeline,
    ) -> Vec<Self> {
        let name_of = |payer: &'a Account| {
            [HOST, if payer.address().is_some() { HOST } else { payer.as_str() }]
        };
        let names: HashSet<_> = payers.flat_map(name_of).collect();
        let (policy, mut levels) = (meter.policy(), Vec::new());
        for account in names.into_iter().flat_map(str::parse::<Account>) {
            let Some(budget) = meter.budget(&account).now_or_never() else { continue };
            // Read afterwards, so that no call of the level is restored on top of it.
            let at = timeline.now();
            let own = policy.plans().account(account.as_str(), SystemTime::now);
            let plan = own.map_or(&policy.plans().defaults, |own| &own.plan);
            let limits = policy
                .limits()
                .iter()
                .filter(|limit| limit.is_shared == (account.as_str() == HOST));
            levels.extend(limits.filter_map(|limit| {
                let burst = plan.figures[limit.index]?.rate()?.burst;
                // A part of a token may be left, and calls that are kept restore that exactly.
                let spent = burst.saturating_sub(budget.remaining(limit)?.saturating_add(1));
                (burst > 0).then(|| Self {
                    at,
                    account: account.clone(),
                    limit: limit.name.to_string(),
                    spent,
                })
            }));
        }
        levels
    }
}
