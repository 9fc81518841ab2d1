//! Named buckets and windows: what each counts, and how much of it there is.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    bucket::{Micros, Rate},
    call::Call,
    route::Cost,
    spec::Counts,
};

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Ops,
    Bytes,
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

/// How much a limit allows. This is the part of it that a plan or an account can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Figures {
    Bucket(Rate),
    Window { limit: u64, period: Micros },
}

impl Figures {
    /// A bucket's burst or a window's limit. A call that is larger can never pass.
    #[inline]
    pub fn capacity(&self) -> u64 {
        match *self {
            Self::Bucket(rate) => rate.burst,
            Self::Window { limit, .. } => limit,
        }
    }

    /// What it admits in the long run: an amount, and the time in which it does.
    pub fn sustained(&self) -> (u64, Micros) {
        match *self {
            Self::Bucket(rate) => (rate.refill, rate.period),
            Self::Window { limit, period } => (limit, period),
        }
    }

    /// The most that it admits in any `span` of time.
    pub fn most_in(&self, span: Micros) -> u64 {
        match *self {
            Self::Bucket(rate) => {
                let refill = rate.refilled(span) / u128::from(rate.period);
                rate.burst.saturating_add(refill.try_into().unwrap_or(u64::MAX))
            }
            Self::Window { limit, period } => limit.saturating_mul(span.div_ceil(period)),
        }
    }
}

/// A named bucket or a window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The name that its refusals carry.
    pub name: Arc<str>,
    pub unit: Unit,
    /// The scope for whose values it is counted, or `None` for the whole account.
    pub scope: Option<Box<str>>,
    /// Whether it is one bucket for all accounts.
    pub is_shared: bool,
    pub figures: Figures,
    /// The collections whose records it counts, or none if it counts every op.
    pub collections: Vec<String>,
}

impl Limit {
    pub(crate) fn new(name: &str, unit: Unit, counts: &Counts, figures: Figures) -> Self {
        Self {
            name: name.into(),
            unit,
            scope: counts.scope.as_deref().map(Into::into),
            is_shared: false,
            figures,
            collections: counts.collections.clone(),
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
                let counted = call.collections().filter(|(name, _)| self.counts(name));
                counted.map(|(_, ops)| u64::from(ops)).sum()
            }
        }
    }

    fn counts(&self, collection: &str) -> bool {
        self.collections.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => {
                collection.get(..prefix.len()).is_some_and(|it| it.eq_ignore_ascii_case(prefix))
            }
            None => collection.eq_ignore_ascii_case(pattern),
        })
    }

    /// Its section in a config file, such as `buckets.follows`.
    pub fn key(&self) -> String {
        match self.figures {
            Figures::Bucket(_) => format!("buckets.{}", self.name.escape_debug()),
            Figures::Window { .. } => format!("windows.{}", self.name.escape_debug()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bucket::{DAY, HOUR};

    const BUCKET: Figures = Figures::Bucket(Rate::per_hour(750, 1_500));
    const WINDOW: Figures = Figures::Window { limit: 100, period: 5 * HOUR };

    #[test]
    fn a_day_admits_a_burst_and_its_refill_or_every_period_that_begins() {
        let figures = |it: Figures| (it.capacity(), it.sustained(), it.most_in(DAY));
        assert_eq!(figures(BUCKET), (1_500, (750, HOUR), 19_500));
        assert_eq!(figures(WINDOW), (100, (100, 5 * HOUR), 500));
    }

    #[test]
    fn a_limit_and_its_unit_are_named_as_in_a_config() {
        let key = |figures| Limit::new("daily", Unit::Ops, &Counts::default(), figures).key();
        assert_eq!([BUCKET, WINDOW].map(key), ["buckets.daily", "windows.daily"]);
        assert_eq!(Unit::Bytes.to_string(), "bytes");
    }
}
