//! What a replay found. Its JSON is this struct's.

use std::{cmp::Reverse, collections::BTreeMap};

use didbot_serve::write_meter::Account;
use serde::Serialize;

use super::least::Need;
use crate::{figures::grouped, journal::Refused};

#[derive(Serialize)]
pub(crate) struct Report {
    /// The times of the first call and the last, if there are any.
    pub(super) from: Option<String>,
    pub(super) to: Option<String>,
    pub(super) calls: u64,
    pub(super) accounts: usize,
    pub(super) replayed: Total,
    pub(super) actual: Total,
    /// Those that were refused in the replay or in fact, the most refused first.
    pub(super) refused_accounts: Vec<AccountReport>,
    pub(super) smallest_budget: Vec<Need>,
    pub(super) caveats: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Total {
    pub(super) refused: u64,
    pub(super) accounts: usize,
}

#[derive(Serialize)]
pub(super) struct AccountReport {
    pub(super) did: String,
    pub(super) handle: Option<String>,
    pub(super) calls: u64,
    pub(super) replayed: Refusals,
    pub(super) actual: Refusals,
}

#[derive(Default, Serialize)]
pub(super) struct Refusals {
    pub(super) refused: u64,
    pub(super) by_limit: BTreeMap<String, u64>,
    pub(super) longest_wait_ms: Option<u64>,
}

/// What the replay could not know for certain. The numbers are calls.
#[derive(Default)]
pub(super) struct Uncertain {
    /// Refused in fact, and not only in shadow mode.
    pub(super) refused: u64,
    pub(super) merged: u64,
    pub(super) malformed: u64,
    pub(super) unrouted: u64,
    pub(super) oversize: u64,
    pub(super) has_in_flight_cap: bool,
    pub(super) counts_collections: bool,
}

impl Report {
    pub(super) fn new(
        span: Option<[String; 2]>,
        accounts: impl Iterator<Item = AccountReport>,
        smallest_budget: Vec<Need>,
        uncertain: &Uncertain,
    ) -> Self {
        let mut all = Vec::from_iter(accounts);
        let (calls, accounts) = (all.iter().map(|it| it.calls).sum(), all.len());
        all.retain(|it| it.replayed.refused + it.actual.refused > 0);
        all.sort_by_cached_key(|it| {
            (Reverse((it.replayed.refused, it.actual.refused)), it.did.clone())
        });
        let total = |refused: fn(&AccountReport) -> u64| Total {
            refused: all.iter().map(refused).sum(),
            accounts: all.iter().filter(|it| refused(it) > 0).count(),
        };
        let (replayed, actual) = (total(|it| it.replayed.refused), total(|it| it.actual.refused));
        let (from, to) = span.map(|[from, to]| (from, to)).unzip();
        let caveats = uncertain.caveats();
        Self {
            from,
            to,
            calls,
            accounts,
            replayed,
            actual,
            refused_accounts: all,
            smallest_budget,
            caveats,
        }
    }
}

impl AccountReport {
    pub(super) fn new(account: &Account) -> Self {
        let (replayed, actual) = Default::default();
        Self { did: account.to_string(), handle: None, calls: 0, replayed, actual }
    }
}

impl Refusals {
    pub(super) fn add(&mut self, refused: &Refused, count: u64) {
        self.refused += count;
        *self.by_limit.entry(refused.reason().into()).or_default() += count;
        self.longest_wait_ms = self.longest_wait_ms.max(refused.wait.map(|it| it.div_ceil(1_000)));
    }
}

impl Uncertain {
    fn caveats(&self) -> Vec<String> {
        let mut caveats = vec![
            "How a refused client would have gone on. It might have waited, retried or given up. \
             Here each call comes when it really did.",
            "What was spent before the first call, and the calls of routes that were not metered.",
        ];
        if self.has_in_flight_cap {
            caveats.push("How long each call took. The replay does not apply `calls.in_flight`.");
        }
        if self.counts_collections {
            caveats.push(
                "The collection of a write that the proxy did not read. It reads them only while a \
                 limit in its own config names `collections`.",
            );
        }
        let mut caveats = Vec::from_iter(caveats.into_iter().map(String::from));
        let mut add = |calls, caveat: &str| {
            if calls > 0 {
                caveats.push(format!("{caveat} (calls: {}).", grouped(calls)));
            }
        };
        add(self.refused, "Which refused calls were retries, or their full cost. All are replayed");
        add(self.merged, "The exact time and size of refusals that came in a flood");
        add(
            self.malformed,
            "The cost of malformed, slow or unfinished requests. They are left out",
        );
        add(self.unrouted, "The cost of calls whose route this config lacks. They pass unmetered");
        add(self.oversize, "A budget for requests too large for their route. They stay refused");
        caveats
    }
}
