//! Which node of a cluster owns which hash slots.

use std::{collections::BTreeMap, fmt};

use compact_str::CompactString;
use redis::{Value, from_redis_value};

const SLOTS: u16 = 16_384;
/// Used as hash tags, the numbers below this reach every slot.
const TAGS_FOR_EVERY_SLOT: u32 = 110_000;

/// Where a node listens.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Endpoint {
    pub(super) host: CompactString,
    pub(super) port: u16,
}

impl Endpoint {
    /// An endpoint that this node has named. An empty host means its own.
    pub(super) fn resolve(&self, host: &str, port: u16) -> Self {
        Self { host: if host.is_empty() { self.host.clone() } else { host.into() }, port }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Ranges of slots, by their first slot. Slots between them are unassigned.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct SlotMap(BTreeMap<u16, Range>);

#[derive(Clone, PartialEq, Eq)]
struct Range {
    last: u16,
    owner: Endpoint,
}

impl SlotMap {
    /// Reads the reply that `node` gave to `CLUSTER SLOTS`.
    pub(super) fn parse(ranges: Vec<Value>, node: &Endpoint) -> Self {
        // A range lists its first slot, its last, its owner and then the replicas.
        let parse_range = |range: Value| {
            let mut range = range.into_sequence().ok()?.into_iter();
            let first = from_redis_value(range.next()?).ok()?;
            let last = from_redis_value(range.next()?).ok()?;
            let mut owner = range.next()?.into_sequence().ok()?.into_iter();
            let host: Option<String> = from_redis_value(owner.next()?).ok()?;
            let port = from_redis_value(owner.next()?).ok()?;
            Some((first, Range { last, owner: node.resolve(&host.unwrap_or_default(), port) }))
        };
        Self(ranges.into_iter().filter_map(parse_range).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &Endpoint> {
        self.0.values().map(|range| &range.owner)
    }

    /// The node to send `key` to. If its slot is unassigned, that is the owner of the next lower
    /// range, or else of the first, which will tell us if the slot has an owner by now.
    pub(super) fn node_for(&self, key: &str) -> Option<&Endpoint> {
        let (_, first) = self.0.first_key_value()?;
        Some(&self.range_up_to(slot_of(key)).unwrap_or(first).owner)
    }

    /// A hash tag in one of `node`'s slots, or any tag if it has none.
    pub(super) fn tag_owned_by(&self, node: &Endpoint) -> u32 {
        if !self.owners().any(|owner| owner == node) {
            return 0;
        }
        let is_owned = |tag: &u32| {
            let slot = slot_of(&tag.to_string());
            self.range_up_to(slot).is_some_and(|range| slot <= range.last && range.owner == *node)
        };
        (0..TAGS_FOR_EVERY_SLOT).find(is_owned).unwrap_or_default()
    }

    /// The last range that starts at or before `slot`.
    fn range_up_to(&self, slot: u16) -> Option<&Range> {
        self.0.range(..=slot).next_back().map(|(_, range)| range)
    }
}

fn slot_of(key: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(hash_tag(key).as_bytes()) % SLOTS
}

/// The part of `key` that decides its slot: what is in its first braces, or else all of it.
pub(super) fn hash_tag(key: &str) -> &str {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    tag.filter(|tag| !tag.is_empty()).unwrap_or(key)
}
