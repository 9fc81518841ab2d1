use std::{collections::BTreeMap, fmt};

use compact_str::CompactString;
use smallvec::SmallVec;

/// One request or action to be charged: the name of its route, its cost, and its scopes.
///
/// A scope is a named value, such as a channel or an API key. A limit with that scope keeps a
/// separate count for each value.
///
/// ```
/// # use didbot_budget::Call;
/// let call = Call::new("send").with_bytes(120).with_scope("channel", "42");
/// assert_eq!(call.scope("channel"), Some("42".as_bytes()));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    name: CompactString,
    ops: Option<u32>,
    bytes: u64,
    scopes: SmallVec<[Scope; 1]>,
    // Boxed, because every decision builds a call and few have collections.
    collections: Option<Box<Collections>>,
}

/// What a call takes from an account's two buckets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Its records or uploads.
    pub ops: u64,
    /// The length of its body.
    pub bytes: u64,
}

/// The ops that a call has in each collection.
pub(crate) type Collections = BTreeMap<CompactString, u32>;

#[derive(Clone, PartialEq, Eq)]
struct Scope {
    name: CompactString,
    // Not text, because a percent-decoded path segment need not be UTF-8.
    value: SmallVec<[u8; 24]>,
}

impl Call {
    /// A call of the route `name`.
    ///
    /// By default it costs that route's ops and no bytes. If no route has that name, it costs one
    /// op. A name of up to 24 bytes does not allocate.
    #[inline]
    pub fn new(name: impl AsRef<str>) -> Self {
        Self {
            name: CompactString::new(name),
            ops: None,
            bytes: 0,
            scopes: SmallVec::new(),
            collections: None,
        }
    }

    /// Sets the ops that it costs.
    #[inline]
    #[must_use]
    pub fn with_ops(mut self, ops: u32) -> Self {
        self.ops = Some(ops);
        self
    }

    /// Sets the bytes that it costs.
    #[inline]
    #[must_use]
    pub fn with_bytes(mut self, bytes: u64) -> Self {
        self.bytes = bytes;
        self
    }

    /// Sets its value for the scope `name`. Values are compared exactly.
    #[must_use]
    pub fn with_scope(mut self, name: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        self.set_scope(name.as_ref(), value.as_ref());
        self
    }

    /// Drops the scopes whose names `is_kept` rejects.
    pub fn retain_scopes(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.scopes.retain(|scope| is_kept(&scope.name));
    }

    pub(crate) fn set_scope(&mut self, name: &str, value: &[u8]) {
        let value = SmallVec::from_slice(value);
        match self.scopes.iter_mut().find(|scope| scope.name == name) {
            Some(scope) => scope.value = value,
            None => self.scopes.push(Scope { name: name.into(), value }),
        }
    }

    /// Says how many of its ops write records in the collection `name`. A limit on that collection
    /// counts only those.
    ///
    /// Calling it again for the same collection adds to the count. It does not change the call's
    /// total [`ops`](Self::ops).
    ///
    /// ```
    /// # use didbot_budget::Call;
    /// let call = Call::new("applyWrites").with_ops(5).with_collection("app.bsky.graph.follow", 3);
    /// assert!(call.collections().eq([("app.bsky.graph.follow", 3)]));
    /// ```
    #[must_use]
    pub fn with_collection(mut self, name: impl AsRef<str>, ops: u32) -> Self {
        let collections = self.collections.get_or_insert_default();
        let counted = collections.entry(name.as_ref().into()).or_default();
        *counted = counted.saturating_add(ops);
        self
    }

    pub(crate) fn set_collections(&mut self, collections: Collections) {
        self.collections = (!collections.is_empty()).then(|| Box::new(collections));
    }

    /// The name of its route.
    #[inline]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its ops, or `None` if it costs those of its route.
    #[inline]
    pub fn ops(&self) -> Option<u32> {
        self.ops
    }

    /// Its bytes.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its value for the scope `name`.
    pub fn scope(&self, name: &str) -> Option<&[u8]> {
        self.scopes.iter().find(|scope| scope.name == name).map(|scope| &*scope.value)
    }

    /// Each scope's name and value.
    pub fn scopes(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.scopes.iter().map(|scope| (&*scope.name, &*scope.value))
    }

    /// The name of each collection that it writes to, with its ops in that collection.
    pub fn collections(&self) -> impl Iterator<Item = (&str, u32)> {
        self.collections.iter().flat_map(|all| all.iter()).map(|(name, ops)| (&**name, *ops))
    }

    /// Prices it in place, once its body is known.
    #[inline]
    pub fn set_cost(&mut self, ops: u32, bytes: u64) {
        (self.ops, self.bytes) = (Some(ops), bytes);
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: \"{}\"", self.name, self.value.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_set_twice_keeps_its_last_value() {
        let call = Call::new("send").with_scope("a", "1").with_scope("b", "2").with_scope("a", "3");
        assert_eq!(call.scope("a"), Some(&b"3"[..]));
        assert_eq!(call.scope("b"), Some(&b"2"[..]));
        assert_eq!(call.scope("c"), None);
    }

    #[test]
    fn debug_output_escapes_scope_values() {
        let call = Call::new("send").with_scope("channel", b"a\n\xff");
        assert!(format!("{call:?}").contains(r#""channel": "a\n\xff""#));
    }
}
