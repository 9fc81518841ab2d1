//! What a replay found. Its JSON is this struct's.

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr};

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
    #[serde(flatten)]
    pub(super) payers: Payers,
    pub(super) replayed: Total,
    pub(super) actual: Total,
    /// Those that were refused in the replay or in fact, the most refused first.
    pub(super) refused_accounts: Vec<PayerReport>,
    pub(super) refused_addresses: Vec<PayerReport>,
    pub(super) smallest_budget: Vec<Need>,
    pub(super) caveats: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Payers {
    pub(super) accounts: u64,
    pub(super) addresses: u64,
}

#[derive(Serialize)]
pub(super) struct Total {
    pub(super) refused: u64,
    /// Those who were refused.
    #[serde(flatten)]
    pub(super) payers: Payers,
    pub(super) held: u64,
}

#[derive(Serialize)]
pub(super) struct PayerReport {
    #[serde(flatten)]
    pub(super) name: Name,
    pub(super) handle: Option<String>,
    pub(super) calls: u64,
    pub(super) replayed: Decisions,
    pub(super) actual: Decisions,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Name {
    Did(String),
    Address(IpAddr),
}

/// The calls that did not pass at once.
#[derive(Default, Serialize)]
pub(super) struct Decisions {
    pub(super) refused: u64,
    pub(super) by_limit: BTreeMap<String, u64>,
    pub(super) longest_wait_ms: Option<u64>,
    /// These passed after a wait.
    pub(super) held: u64,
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
    pub(super) is_damaged: bool,
}

impl Report {
    pub(super) fn new(
        span: Option<[String; 2]>,
        payers: impl Iterator<Item = PayerReport>,
        smallest_budget: Vec<Need>,
        uncertain: &Uncertain,
    ) -> Self {
        let mut all = Vec::from_iter(payers);
        let total = |decisions: fn(&PayerReport) -> &Decisions| Total {
            refused: all.iter().map(|payer| decisions(payer).refused).sum(),
            payers: Payers::count(all.iter().filter(|payer| decisions(payer).refused > 0)),
            held: all.iter().map(|payer| decisions(payer).held).sum(),
        };
        let (replayed, actual) = (total(|payer| &payer.replayed), total(|payer| &payer.actual));
        let (calls, payers) =
            (all.iter().map(|payer| payer.calls).sum(), Payers::count(all.iter()));

        all.retain(|payer| payer.replayed.refused + payer.actual.refused > 0);
        all.sort_by_cached_key(|payer| {
            (Reverse((payer.replayed.refused, payer.actual.refused)), payer.name.clone())
        });
        let (refused_addresses, refused_accounts) =
            all.into_iter().partition(PayerReport::is_address);
        let (from, to) = span.map(|[from, to]| (from, to)).unzip();
        Self {
            from,
            to,
            calls,
            payers,
            caveats: uncertain.caveats(replayed.held > 0),
            replayed,
            actual,
            refused_accounts,
            refused_addresses,
            smallest_budget,
        }
    }
}

impl Payers {
    fn count<'a>(payers: impl Iterator<Item = &'a PayerReport>) -> Self {
        let mut count = Self { accounts: 0, addresses: 0 };
        for payer in payers {
            *if payer.is_address() { &mut count.addresses } else { &mut count.accounts } += 1;
        }
        count
    }
}

impl PayerReport {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            name: account.address().map_or_else(|| Name::Did(account.to_string()), Name::Address),
            handle: None,
            calls: 0,
            replayed: Decisions::default(),
            actual: Decisions::default(),
        }
    }

    fn is_address(&self) -> bool {
        matches!(self.name, Name::Address(_))
    }
}

impl Decisions {
    pub(super) fn refuse(&mut self, refused: &Refused, count: u64) {
        self.refused += count;
        *self.by_limit.entry(refused.reason().into()).or_default() += count;
        self.longest_wait_ms =
            self.longest_wait_ms.max(refused.wait.map(|wait| wait.div_ceil(1_000)));
    }
}

impl Uncertain {
    fn caveats(&self, has_held: bool) -> Vec<String> {
        let mut caveats = vec![
            "How a refused client would have gone on. It might have waited, retried or given up. \
             Here each call comes when it really did.",
            "What was spent before the first call, and the calls of routes that were not metered.",
        ];
        if self.is_damaged {
            caveats.push("The calls in the rows of the journal that are damaged.");
        }
        if has_held {
            caveats.push(
                "Whether a held client would have waited for each answer, as it does here. One that \
                 sends many calls at once would have had some refused.",
            );
        }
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
        add(
            self.merged,
            "The exact time and size of refused or refunded calls that came in a flood",
        );
        add(
            self.malformed,
            "The cost of malformed, slow or unfinished requests. They are left out",
        );
        add(self.unrouted, "The cost of calls whose route this config lacks. They pass unmetered");
        add(self.oversize, "A budget for requests too large for their route. They stay refused");
        caveats
    }
}
