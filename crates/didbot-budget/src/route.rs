//! One route: what its calls cost, who pays, and which limits they spend.

use std::{ops::RangeInclusive, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    batch::{BatchError, BodyFormat},
    call::{Call, Cost},
    limit::{Limit, Unit},
    pattern::Parameter,
};

/// The methods that write records, which a limit with `collections` reads without being told to.
const RECORD_METHODS: [&str; 4] = ["createRecord", "putRecord", "deleteRecord", "applyWrites"];

/// A call that no wait can make fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call is {cost} {unit}, and the most that can be admitted is {max}")]
pub struct Oversize {
    /// Ops or bytes.
    pub unit: Unit,
    /// What the call has of them.
    pub cost: u64,
    /// The most that its route takes.
    pub max: u64,
}

/// Who pays for a route's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PaidBy {
    /// The caller's account. A call with none is refused.
    #[default]
    Account,
    /// The caller's address, even if it has an account.
    Address,
    /// The caller's account if it has one, and else its address.
    AccountOrAddress,
    /// The route is free.
    Nobody,
}

/// A kind of request, or of call without HTTP.
///
/// Make one with [`Route::new`], and set the fields down to `payer`. The policy sets the rest.
#[derive(Clone, Debug)]
pub struct Route {
    /// The name by which calls and limits know it.
    pub name: Arc<str>,
    /// Its HTTP method, or `ANY`. `None` means `POST`.
    pub method: Option<String>,
    /// Its path, in axum's syntax. No request matches a declared route that has none.
    pub path: Option<String>,
    /// What a call costs, or each element if it is a batch.
    pub ops: u32,
    /// The largest body, or `None` if its bodies are neither limited nor charged.
    pub max_bytes: Option<u64>,
    /// A JSON pointer to the array in its body, if it is a batch.
    pub batch: Option<String>,
    /// The most elements in that array.
    pub max_batch_writes: Option<u32>,
    /// Who pays.
    pub payer: PaidBy,

    /// Its place in [`Policy::routes`](crate::Policy::routes).
    pub index: usize,
    /// The index of each limit that it spends, in order, with its weight in that limit.
    pub limits: Vec<(usize, u32)>,
    /// The parameters of its path.
    pub scopes: Vec<Parameter>,
    /// The last segment of its path. For an XRPC method, that is the method's full name.
    pub last_segment: Option<String>,
    pub(crate) body: BodyFormat,
}

impl Route {
    /// The name of the route that unlisted writes are charged as.
    pub(crate) const UNLISTED: &str = "(unlisted)";

    /// A route with no path, whose calls cost their account one op and any number of bytes.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            method: None,
            path: None,
            ops: 1,
            max_bytes: Some(u64::MAX),
            batch: None,
            max_batch_writes: None,
            payer: PaidBy::Account,
            index: 0,
            limits: Vec::new(),
            scopes: Vec::new(),
            last_segment: None,
            body: BodyFormat::default(),
        }
    }

    /// Its HTTP method, stated or not.
    pub fn method(&self) -> &str {
        self.method.as_deref().unwrap_or("POST")
    }

    /// Whether it stands for the writes that match no other route.
    pub fn is_unlisted(&self) -> bool {
        *self.name == *Self::UNLISTED
    }

    /// Whether its body must be read to price a call: for a batch's length, or for collections.
    #[inline]
    pub fn reads_body(&self) -> bool {
        self.batch.is_some() || self.body.has_collections
    }

    /// Whether the collections of its records are read from its body.
    pub(crate) fn reads_collections(&self) -> bool {
        self.body.has_collections
    }

    /// Which of `createRecord`, `putRecord`, `deleteRecord` and `applyWrites` it is, in any namespace.
    pub fn record_method(&self) -> Option<&'static str> {
        let (_, name) = self.last_segment.as_ref()?.rsplit_once('.')?;
        RECORD_METHODS.into_iter().find(|method| method.eq_ignore_ascii_case(name))
    }

    /// Sets the ops, bytes and collections of `call` from its whole body.
    pub fn read(&self, body: &[u8], call: &mut Call) -> Result<(), BatchError> {
        let mut ops = self.ops;
        if self.reads_body() {
            let mut records = self.body.read(body, self.most_records())?;
            ops = ops.saturating_mul(records.count.max(1));
            for count in records.collections.values_mut() {
                *count = count.saturating_mul(self.ops);
            }
            call.set_collections(records.collections);
        }
        call.set_cost(ops, if self.max_bytes.is_some() { body.len() as u64 } else { 0 });
        Ok(())
    }

    #[inline]
    fn most_records(&self) -> u32 {
        if self.batch.is_some() { self.max_batch_writes.unwrap_or(u32::MAX) } else { 1 }
    }

    /// The most that one request can cost.
    #[inline]
    pub fn max_cost(&self) -> Cost {
        let ops = u64::from(self.ops) * u64::from(self.most_records());
        Cost { ops, bytes: self.max_bytes.unwrap_or(0) }
    }

    /// Whether a request with no account is refused. An unlisted one is not, since it may be a login.
    pub fn needs_account(&self) -> bool {
        self.payer == PaidBy::Account && !self.is_unlisted()
    }

    /// What a call of this route costs, whether or not that is within the route's limits.
    #[inline]
    pub fn cost(&self, call: &Call) -> Cost {
        let bytes = if self.max_bytes.is_some() { call.bytes() } else { 0 };
        Cost { ops: call.ops().unwrap_or(self.ops).into(), bytes }
    }

    /// What a call of this route costs, if that is within the route's limits.
    #[inline]
    pub fn price(&self, call: &Call) -> Result<Cost, Oversize> {
        let (cost, max) = (self.cost(call), self.max_cost());
        if cost.ops > max.ops && self.batch.is_some() {
            Err(Oversize { unit: Unit::Ops, cost: cost.ops, max: max.ops })
        } else if cost.bytes > max.bytes {
            Err(Oversize { unit: Unit::Bytes, cost: cost.bytes, max: max.bytes })
        } else {
            Ok(cost)
        }
    }

    /// The call that a request for `path` makes, before its body is known.
    #[inline]
    pub fn call(&self, path: &str) -> Call {
        let mut call = Call::new(&self.name).with_ops(self.ops);
        for scope in &self.scopes {
            scope.with_value(path, |value| call.set_scope(&scope.name, value));
        }
        call
    }

    /// Its weight in `limit`, or `None` if it does not spend that limit.
    pub fn weight(&self, limit: &Limit) -> Option<u32> {
        let found = self.limits.binary_search_by_key(&limit.index, |&(index, _)| index);
        found.ok().map(|at| self.limits[at].1)
    }

    /// The least and the most that one request spends of `limit`, if the request is in its scope
    /// and its collections.
    pub fn amounts(&self, limit: &Limit) -> RangeInclusive<u64> {
        let Some(weight) = self.weight(limit).map(u64::from) else { return 0..=0 };
        match limit.unit {
            Unit::Calls => weight..=weight,
            Unit::Bytes => 0..=self.max_cost().bytes,
            Unit::Ops if !limit.collections.is_empty() && !self.reads_collections() => 0..=0,
            Unit::Ops => self.ops.into()..=self.max_cost().ops,
        }
    }
}
