//! What the nodes of one client share: its settings, and which node owns which hash slots. A single
//! server is treated as a cluster of one.

use std::{
    collections::BTreeMap,
    fmt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use compact_str::CompactString;
use redis::{Value, from_redis_value};
use tokio::sync::watch;

use super::connect::Connector;
use crate::write_meter::config::{ConfigError, StoreSection};

const SLOTS: u16 = 16_384;
/// Used as hash tags, the numbers below this reach every slot.
const TAGS_FOR_EVERY_SLOT: u32 = 110_000;

pub(super) struct Cluster {
    pub(super) connector: Connector,
    /// The node that the URL names.
    pub(super) seed: Endpoint,
    pub(super) timeout: Duration,
    pub(super) prefix: String,
    pub(super) script: &'static str,
    pub(super) script_hash: String,
    /// Empty unless the store is a cluster.
    pub(super) slots: watch::Sender<SlotMap>,
    are_slots_stale: AtomicBool,
    is_sharded: AtomicBool,
}

impl Cluster {
    pub(super) fn new(section: &StoreSection, script: &'static str) -> Result<Self, ConfigError> {
        let connector = Connector::new(section)?;
        Ok(Self {
            seed: Endpoint {
                host: connector.address.host.as_str().into(),
                port: connector.address.port,
            },
            connector,
            timeout: section.timeout.0,
            prefix: section.prefix.clone(),
            script,
            script_hash: redis::Script::new(script).get_hash().into(),
            slots: watch::Sender::default(),
            are_slots_stale: AtomicBool::new(false),
            is_sharded: AtomicBool::new(false),
        })
    }

    /// Whether the store is known to be a cluster, or a proxy in front of shards.
    pub(super) fn is_sharded(&self) -> bool {
        self.is_sharded.load(Relaxed)
    }

    pub(super) fn mark_sharded(&self) {
        self.is_sharded.store(true, Relaxed);
    }

    /// Has the next node that is checked read the slots again.
    pub(super) fn mark_slots_stale(&self) {
        self.are_slots_stale.store(true, Relaxed);
    }

    /// Whether the slots should be read again. Only one caller is told so.
    pub(super) fn take_slots_stale(&self) -> bool {
        self.are_slots_stale.swap(false, Relaxed)
    }
}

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
    replicas: Vec<Endpoint>,
}

impl SlotMap {
    /// Reads the reply that `node` gave to `CLUSTER SLOTS`.
    pub(super) fn parse(ranges: Vec<Value>, node: &Endpoint) -> Self {
        let parse_endpoint = |endpoint: Value| {
            let mut endpoint = endpoint.into_sequence().ok()?.into_iter();
            let host: Option<String> = from_redis_value(endpoint.next()?).ok()?;
            let port = from_redis_value(endpoint.next()?).ok()?;
            Some(node.resolve(&host.unwrap_or_default(), port))
        };
        // A range lists its first slot, its last, its owner and then the replicas.
        let parse_range = |range: Value| {
            let mut range = range.into_sequence().ok()?.into_iter();
            let first = from_redis_value(range.next()?).ok()?;
            let last = from_redis_value(range.next()?).ok()?;
            let owner = parse_endpoint(range.next()?)?;
            Some((
                first,
                Range { last, owner, replicas: range.filter_map(parse_endpoint).collect() },
            ))
        };
        Self(ranges.into_iter().filter_map(parse_range).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &Endpoint> {
        self.0.values().map(|range| &range.owner)
    }

    pub(super) fn replicas(&self) -> impl Iterator<Item = &Endpoint> {
        self.0.values().flat_map(|range| &range.replicas)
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
