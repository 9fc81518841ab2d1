//! One route: what its calls cost, and which limits they spend.

use std::sync::Arc;

use crate::{
    batch::{BatchError, BodyFormat},
    call::Call,
    limit::Unit,
    pattern::Parameter,
};

/// The methods that write records, which a limit with `collections` reads without being told to.
const RECORD_METHODS: [&str; 4] = ["createRecord", "putRecord", "deleteRecord", "applyWrites"];

/// What a call takes from an account's two buckets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub ops: u64,
    pub bytes: u64,
}

/// A call that no wait can make fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call is {cost} {unit}, and the most that can be admitted is {max}")]
pub struct Oversize {
    /// `"ops"` or `"bytes"`.
    pub unit: &'static str,
    pub cost: u64,
    pub max: u64,
}

impl Cost {
    /// Checks that neither part is over its maximum.
    #[inline]
    pub fn within(self, max_ops: u64, max_bytes: u64) -> Result<Self, Oversize> {
        if self.ops > max_ops {
            Err(Oversize { unit: Unit::Ops.as_str(), cost: self.ops, max: max_ops })
        } else if self.bytes > max_bytes {
            Err(Oversize { unit: Unit::Bytes.as_str(), cost: self.bytes, max: max_bytes })
        } else {
            Ok(self)
        }
    }
}

/// A built-in or declared route.
#[derive(Debug)]
pub struct Route {
    /// Its place in `Rules::routes`.
    pub index: usize,
    pub name: Arc<str>,
    /// What a call costs, or each element if it is a batch.
    pub ops: u32,
    /// `None` if its bodies are neither limited nor charged.
    pub max_bytes: Option<u64>,
    /// The most elements in a batch. Set for the routes whose ops are counted from their bodies.
    pub max_batch_writes: Option<u32>,
    /// The named limits that it spends, as places in `Rules::limits`, each with its weight.
    pub limits: Vec<(usize, u32)>,
    /// The parameters of its path.
    pub scopes: Vec<Parameter>,
    pub(crate) body: BodyFormat,
    /// The last segment of its path. For an XRPC method, that is the method's full name.
    pub last_segment: Option<String>,
}

impl Route {
    /// Whether its body must be read to price a call: for a batch's length, or for collections.
    #[inline]
    pub fn reads_body(&self) -> bool {
        self.max_batch_writes.is_some() || self.body.has_collections
    }

    /// Whether the collections of its records are read from its body.
    pub fn reads_collections(&self) -> bool {
        self.body.has_collections
    }

    /// Which of `createRecord`, `putRecord`, `deleteRecord` and `applyWrites` it is, in any namespace.
    pub fn record_method(&self) -> Option<&'static str> {
        let (_, name) = self.last_segment.as_ref()?.rsplit_once('.')?;
        RECORD_METHODS.into_iter().find(|it| it.eq_ignore_ascii_case(name))
    }

    /// Sets the ops, bytes and collections of `call` from its whole body.
    pub fn read(&self, body: &[u8], call: &mut Call) -> Result<(), BatchError> {
        let mut ops = self.ops;
        if self.reads_body() {
            let mut records = self.body.read(body, self.max_batch_writes.unwrap_or(1))?;
            ops = ops.saturating_mul(records.count.max(1));
            records.collections.values_mut().for_each(|it| *it = it.saturating_mul(self.ops));
            call.set_collections(records.collections);
        }
        call.set_cost(ops, if self.max_bytes.is_some() { body.len() as u64 } else { 0 });
        Ok(())
    }

    /// The most that one request can cost.
    pub fn max_cost(&self) -> Cost {
        let ops = u64::from(self.ops) * u64::from(self.max_batch_writes.unwrap_or(1));
        Cost { ops, bytes: self.max_bytes.unwrap_or(0) }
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
        let max = self.max_cost();
        let max_ops = if self.max_batch_writes.is_some() { max.ops } else { u64::MAX };
        self.cost(call).within(max_ops, max.bytes)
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
}
