//! A bucket or a window: what it counts, and how much of it there is.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    bucket::{DAY, Micros, Rate},
    call::{Call, Cost},
};

/// The index of the ops bucket in a policy's limits.
pub const OPS: usize = 0;
/// The index of the bytes bucket.
pub const BYTES: usize = 1;
/// The index of the first named bucket or window.
pub const NAMED: usize = 2;

/// The names of the limits that are built in, as a refusal tells them.
pub mod name {
    /// An account's bucket of ops.
    pub const OPS: &str = "ops";
    /// An account's bucket of bytes.
    pub const BYTES: &str = "bytes";
    /// The bucket that every attempt spends.
    pub const CALLS: &str = "calls";
    /// The cap on calls, or on unread bytes, at once.
    pub const IN_FLIGHT: &str = "in_flight";
    /// The cap on an account's scope values.
    pub const SCOPES: &str = "scopes";
    /// All five.
    pub const ALL: [&str; 5] = [OPS, BYTES, CALLS, IN_FLIGHT, SCOPES];
}

/// What a limit measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    /// Records or uploads. A batch has one for each element.
    Ops,
    /// The bytes of request bodies.
    Bytes,
    /// Requests, each by its route's weight.
    Calls,
}

impl Unit {
    /// Its name in a config and in a budget.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ops => "ops",
            Self::Bytes => "bytes",
            Self::Calls => "calls",
        }
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// How an admitted call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It did its work, or may have. Over HTTP, that is any answer but a 4xx.
    Success,
    /// The server rejected it. Over HTTP, that is a 4xx.
    Failure,
}

/// The calls that stay charged to a limit. Any other gets its charge back when it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Counts {
    /// Every admitted call.
    All,
    /// Those that end in [`Outcome::Success`].
    Successes,
    /// Those that end in [`Outcome::Failure`].
    Failures,
}

impl Counts {
    /// What a limit counts unless it says otherwise. One caller's bad requests must not use up a
    /// bucket that all accounts share.
    pub fn usual(is_shared: bool) -> Self {
        if is_shared { Self::Successes } else { Self::All }
    }

    /// Whether a call that ends so stays charged.
    pub fn includes(self, outcome: Outcome) -> bool {
        match self {
            Self::All => true,
            Self::Successes => outcome == Outcome::Success,
            Self::Failures => outcome == Outcome::Failure,
        }
    }
}

/// How much a limit allows. This is the part of it that a plan or an account can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Figures {
    /// A token bucket.
    Bucket(Rate),
    /// A sliding window.
    Window {
        /// The most in any one period.
        limit: u64,
        /// The period, which is the same on every plan.
        period: Micros,
    },
}

impl Figures {
    /// A bucket's burst or a window's limit. A call that is larger can never pass, so 0 closes it.
    #[inline]
    pub fn capacity(&self) -> u64 {
        match *self {
            Self::Bucket(rate) => rate.burst,
            Self::Window { limit, .. } => limit,
        }
    }

    /// A bucket's rate.
    #[inline]
    pub fn rate(&self) -> Option<Rate> {
        match *self {
            Self::Bucket(rate) => Some(rate),
            Self::Window { .. } => None,
        }
    }

    /// What it admits in the long run: an amount, and the time in which it does.
    pub fn sustained(&self) -> (u64, Micros) {
        match *self {
            Self::Bucket(rate) => (rate.refill, rate.period),
            Self::Window { limit, period } => (limit, period),
        }
    }

    /// The time that it takes to recover from having nothing left.
    pub fn time_to_recover(&self) -> Micros {
        match *self {
            Self::Bucket(rate) => rate.time_to_fill(),
            Self::Window { period, .. } => period,
        }
    }

    /// The most that it admits in any `span` of time.
    pub fn most_in(&self, span: Micros) -> u64 {
        match *self {
            _ if self.capacity() == 0 => 0,
            Self::Bucket(rate) => {
                let refill = rate.refilled(span) / u128::from(rate.period);
                rate.burst.saturating_add(refill.try_into().unwrap_or(u64::MAX))
            }
            Self::Window { limit, period } => limit.saturating_mul(span.div_ceil(period)),
        }
    }

    /// What a config calls its capacity: `burst` or `limit`.
    pub fn capacity_key(&self) -> &'static str {
        if self.rate().is_some() { "burst" } else { "limit" }
    }

    /// What a config calls a bucket's refill: `per_day` or `per_hour`.
    pub fn refill_key(&self) -> &'static str {
        if self.sustained().1 == DAY { "per_day" } else { "per_hour" }
    }
}

/// A bucket or a window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The name that its refusals carry.
    pub name: Arc<str>,
    /// What it measures.
    pub unit: Unit,
    /// The figures of an account with no plan.
    pub figures: Figures,
    /// Whether it is one bucket for all accounts.
    pub is_shared: bool,
    /// The calls that stay charged.
    pub counts: Counts,
    /// The scope for whose values it is counted, or `None` for the whole account.
    pub scope: Option<String>,
    /// The routes that spend it, or none if every route does.
    pub routes: Vec<String>,
    /// The collections whose records it counts, or none if it counts every op.
    pub collections: Vec<String>,
    /// What one call of a route counts, where that is not 1.
    pub weights: BTreeMap<String, u32>,
    /// Its place in [`Policy::limits`](crate::Policy::limits). The policy sets it.
    pub index: usize,
    /// Equal in any two policies of one process for limits of one name, unit and kind, so that what
    /// was spent outlives a reload. The policy sets it.
    pub id: u64,
}

impl Limit {
    /// A limit that each account has, and that every call spends.
    pub fn new(name: &str, unit: Unit, figures: Figures) -> Self {
        Self {
            name: name.into(),
            unit,
            figures,
            is_shared: false,
            counts: Counts::All,
            scope: None,
            routes: Vec::new(),
            collections: Vec::new(),
            weights: BTreeMap::new(),
            index: 0,
            id: 0,
        }
    }

    /// What `call` spends of it, given its route's `weight` and its `cost`. 0 means that it is not
    /// spent. Whether the call has the limit's scope is for the caller to find out.
    #[inline]
    pub fn amount(&self, weight: u32, call: &Call, cost: Cost) -> u64 {
        match self.unit {
            Unit::Calls => weight.into(),
            Unit::Bytes => cost.bytes,
            Unit::Ops if self.collections.is_empty() => cost.ops,
            Unit::Ops => {
                let counted = call.collections().filter(|(name, _)| self.has_collection(name));
                counted.map(|(_, ops)| u64::from(ops)).sum()
            }
        }
    }

    fn has_collection(&self, collection: &str) -> bool {
        self.collections.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => {
                collection.get(..prefix.len()).is_some_and(|head| head.eq_ignore_ascii_case(prefix))
            }
            None => collection.eq_ignore_ascii_case(pattern),
        })
    }

    /// Whether it counts a route's calls together, whatever their scopes and collections.
    pub fn is_unconditional(&self) -> bool {
        self.scope.is_none() && self.collections.is_empty()
    }

    /// Its section in a config file, such as `buckets.follows`.
    pub fn key(&self) -> String {
        match self.figures {
            _ if self.index < NAMED => "writes".into(),
            Figures::Bucket(_) => format!("buckets.{}", self.name.escape_debug()),
            Figures::Window { .. } => format!("windows.{}", self.name.escape_debug()),
        }
    }

    /// The key with which the section `owner`, such as `plans.pro`, sets one of its figures. No
    /// owner means the defaults.
    pub fn figure_key(&self, owner: Option<&str>, figure: &str) -> String {
        match owner {
            _ if self.index < NAMED => {
                format!("{}.{}_{figure}", owner.unwrap_or("writes"), self.name)
            }
            Some(owner) => format!("{owner}.{}.{figure}", self.key()),
            None => format!("{}.{figure}", self.key()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bucket::HOUR;

    const BUCKET: Figures = Figures::Bucket(Rate::per_hour(750, 1_500));
    const WINDOW: Figures = Figures::Window { limit: 100, period: 5 * HOUR };

    #[test]
    fn a_day_admits_a_burst_and_its_refill_or_every_period_that_begins() {
        let summary = |of: Figures| (of.capacity(), of.sustained(), of.most_in(DAY));
        assert_eq!(summary(BUCKET), (1_500, (750, HOUR), 19_500));
        assert_eq!(summary(WINDOW), (100, (100, 5 * HOUR), 500));
        assert_eq!(Figures::Bucket(Rate::per_hour(750, 0)).most_in(DAY), 0);
    }

    #[test]
    fn a_figure_is_named_as_in_a_config() {
        let key = |name, index, figures: Figures, owner| {
            let limit = Limit { index, ..Limit::new(name, Unit::Ops, figures) };
            limit.figure_key(owner, figures.capacity_key())
        };
        assert_eq!(key("ops", OPS, BUCKET, None), "writes.ops_burst");
        assert_eq!(key("bytes", BYTES, BUCKET, Some("plans.a")), "plans.a.bytes_burst");
        assert_eq!(key("daily", NAMED, BUCKET, None), "buckets.daily.burst");
        assert_eq!(key("daily", NAMED, WINDOW, Some("plans.a")), "plans.a.windows.daily.limit");
    }
}
