//! Resolves a call into its charges: which limits it spends, for which scope values, and how much.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use didbot_budget::{
    Call, Cost, DAY, Figures, Limit, NAMED, Outcome, Oversize, Plan, Policy, Rate, Route, Unit,
};
use smallvec::SmallVec;

use super::{account::Account, refusal::Cause, table::Key};

/// Whose counters a call spends.
#[derive(Clone, Copy)]
pub(super) enum Identity<'a> {
    Account(&'a str),
    /// An IPv4 address, or the first of an IPv6 prefix. A store remembers at most `max` of them.
    Address {
        address: IpAddr,
        #[cfg_attr(
            not(feature = "redis"),
            expect(dead_code, reason = "memory needs only the key")
        )]
        max: usize,
    },
    /// The addresses that came when `addresses.max` were remembered already.
    FurtherAddresses,
}

impl<'a> Identity<'a> {
    /// Its bytes, to make a key from. No text has the byte 255, so none can stand for an address.
    #[inline]
    pub(super) fn bytes(self) -> Cow<'a, [u8]> {
        match self {
            Self::Account(text) => text.as_bytes().into(),
            Self::Address { address, .. } => match address {
                IpAddr::V4(address) => [&[255][..], &address.octets()].concat().into(),
                IpAddr::V6(address) => [&[255][..], &address.octets()].concat().into(),
            },
            Self::FurtherAddresses => [255][..].into(),
        }
    }
}

/// Who pays, and under which figures.
pub(super) struct Payer<'a> {
    pub(super) account: &'a Account,
    #[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "memory needs only the key"))]
    pub(super) identity: Identity<'a>,
    pub(super) key: Key,
    pub(super) policy: &'a Policy,
    pub(super) plan: Cow<'a, Plan>,
}

/// What a call spends of one limit.
#[derive(Clone, Copy)]
pub(super) struct Charge<'a> {
    pub(super) limit: &'a Arc<Limit>,
    /// The payer's figures. A named bucket's are by the day.
    pub(super) figures: Figures,
    /// The name and the value of the limit's scope, if it has one.
    pub(super) scope: Option<(&'a str, &'a [u8])>,
    pub(super) amount: u64,
}

/// All that a call spends, in the order of the policy's limits.
pub(super) type Charges<'a> = SmallVec<[Charge<'a>; 4]>;

impl<'a> Payer<'a> {
    /// The value of a scope. An account's beats a call's.
    pub(super) fn scope(&self, name: &str, call: &'a Call) -> Option<&'a [u8]> {
        self.account.scope(name).or_else(|| call.scope(name))
    }

    /// What bounds its bodies in memory: its key, and its bytes burst unless it is exempt.
    pub(super) fn reader(&self) -> (Key, Option<u64>) {
        (self.key, self.plan.rates().map(|[_, bytes]| bytes.burst))
    }

    /// The charges of a call. `lacks_scope` hears of each limit that is skipped for want of its scope.
    ///
    /// A charge of no ops or no bytes is kept, since settling may raise it. It waits only while its
    /// limit is in debt, or while a shared bucket holds less than the account must leave.
    pub(super) fn charges(
        &self,
        route: &Route,
        call: &'a Call,
        cost: Cost,
        lacks_scope: impl Fn(&Limit),
    ) -> Charges<'a> {
        let charge = |&(index, weight): &(usize, u32)| {
            let limit = &self.policy.limits()[index];
            let amount = limit.amount(weight, call, cost);
            if amount == 0 && !limit.collections.is_empty() {
                return None;
            }
            self.charge(limit, amount, |name| {
                self.scope(name, call).or_else(|| {
                    lacks_scope(limit);
                    None
                })
            })
        };
        route.limits.iter().filter_map(charge).collect()
    }

    /// A charge of nothing for each limit that needs no call's scope, to ask a store what is left.
    pub(super) fn own_limits(&self) -> Charges<'a> {
        let charge = |limit| self.charge(limit, 0, |name| self.account.scope(name));
        self.policy.limits().iter().filter_map(charge).collect()
    }

    fn charge(
        &self,
        limit: &'a Arc<Limit>,
        amount: u64,
        value_of: impl FnOnce(&str) -> Option<&'a [u8]>,
    ) -> Option<Charge<'a>> {
        let figures = match self.plan.figures[limit.index]? {
            // One plan may count by the hour and another by the day. With one period for all, a
            // scaled amount means the same in each.
            Figures::Bucket(rate) if limit.index >= NAMED => {
                Figures::Bucket(Rate::per_day(rate.refill * (DAY / rate.period), rate.burst))
            }
            figures => figures,
        };
        let scope = match limit.scope.as_deref() {
            Some(name) => Some((name, value_of(name)?)),
            None => None,
        };
        Some(Charge { limit, figures, scope, amount })
    }
}

/// Checks that some wait could make a call fit its route and all its limits.
pub(super) fn check_size(route: &Route, call: &Call, charges: &[Charge<'_>]) -> Result<(), Cause> {
    let too_large = || charges.iter().filter(|charge| charge.amount > charge.figures.capacity());
    if let Some(closed) = too_large().find(|charge| charge.figures.capacity() == 0) {
        return Err(Cause::Closed { name: closed.limit.name.clone() });
    }
    route.price(call).map_err(|oversize @ Oversize { unit, cost, max }| match unit {
        Unit::Ops => {
            let [writes, max] = [cost, max].map(|ops| ops.div_ceil(route.ops.into()));
            Cause::TooManyWrites { writes, max }
        }
        _ => Cause::Oversize(oversize),
    })?;
    too_large().next().map_or(Ok(()), |&Charge { limit, figures, amount, .. }| {
        let (name, unit, size) = (limit.name.clone(), limit.unit, figures.capacity());
        Err(Cause::LargerThanLimit { name, unit, amount, size })
    })
}

/// What a call really cost, once that is known. What is not named stays as it was charged.
///
/// Hand it to [`Permit::settle`](super::Permit::settle), or put it into a response's extensions.
///
/// ```
/// # use didbot_serve::write_meter::Spent;
/// use axum::{Extension, response::IntoResponse};
///
/// # fn delete_old_rows() -> usize { 11 }
/// async fn clean_up() -> impl IntoResponse {
///     let rows = delete_old_rows();
///     (Extension(Spent::ops(rows)), format!("{rows} rows deleted"))
/// }
/// ```
///
/// If a caller hangs up, the server drops the handler, and the first charge stands. To settle
/// regardless, add a layer after the meter that runs each request with `tokio::spawn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Spent {
    pub(super) ops: Option<u64>,
    pub(super) bytes: Option<u64>,
    pub(super) outcome: Option<Outcome>,
}

impl Spent {
    /// The call cost so many ops.
    ///
    /// It takes any integer type, since databases count rows in several. A negative count, which
    /// some give for "unknown", leaves the ops as they were charged.
    pub fn ops(ops: impl TryInto<u64>) -> Self {
        Self { ops: ops.try_into().ok(), bytes: None, outcome: None }
    }

    /// The call cost so many bytes.
    pub fn bytes(bytes: u64) -> Self {
        Self { ops: None, bytes: Some(bytes), outcome: None }
    }

    /// It also cost so many bytes.
    pub fn with_bytes(self, bytes: u64) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// It also ended so. See [`Permit::finish`](super::Permit::finish).
    pub fn with_outcome(self, outcome: Outcome) -> Self {
        Self { outcome: Some(outcome), ..self }
    }
}

impl From<Outcome> for Spent {
    fn from(outcome: Outcome) -> Self {
        Self { ops: None, bytes: None, outcome: Some(outcome) }
    }
}

/// What became of a call that was charged.
#[derive(Clone, Copy)]
pub(super) enum Settlement {
    /// It did nothing, so it does not even count as a call.
    Refund,
    Spent(Spent),
}

impl Settlement {
    /// It leaves every charge as it is.
    pub(super) const UNCHANGED: Self = Self::Spent(Spent { ops: None, bytes: None, outcome: None });

    /// What a call that was charged `charged` of `limit` should have been charged.
    pub(super) fn amount(self, limit: &Limit, charged: u64) -> u64 {
        let Self::Spent(spent) = self else { return 0 };
        let actual = match limit.unit {
            _ if spent.outcome.is_some_and(|outcome| !limit.counts.includes(outcome)) => Some(0),
            Unit::Calls => None,
            Unit::Bytes => spent.bytes,
            Unit::Ops if limit.collections.is_empty() => spent.ops,
            // Nothing says that further ops were in its collections.
            Unit::Ops => spent.ops.map(|ops| ops.min(charged)),
        };
        // One account's absurd amount must not close the host to all others.
        let most = if limit.is_shared { charged + limit.figures.capacity() } else { u64::MAX };
        actual.unwrap_or(charged).min(most)
    }
}
