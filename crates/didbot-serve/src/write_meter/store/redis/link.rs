//! Finds the node that has a key. A single server is a cluster whose one node has every slot.
//!
//! The `redis` crate's cluster client does not fit a meter: it sends a command again after a
//! broken connection, which would charge twice, and cannot tell which node is down.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use didbot_config::internal::{StoreAddress, StoreSection};
use tokio::{runtime, sync::oneshot};

use super::node::{Endpoint, Node, Reply};

/// A request can meet a moved slot, a moving key and a flushed script, and still be answered.
const HOPS: usize = 5;
const SLOTS: u16 = 16_384;
/// Every slot is that of some number below this.
const TAGS_FOR_EVERY_SLOT: u32 = 110_000;

/// The connections live on a thread of their own. So a meter can be built before its runtime, and
/// a runtime that is busy, paused or gone does not make the store look down.
pub(super) struct Link {
    cluster: Arc<Cluster>,
    _stops_the_thread: oneshot::Sender<()>,
}

pub(super) struct Cluster {
    pub(super) address: StoreAddress,
    pub(super) timeout: Duration,
    prefix: String,
    pub(super) runtime: runtime::Handle,
    map: RwLock<Map>,
    has_moved: AtomicBool,
}

#[derive(Default)]
struct Map {
    nodes: BTreeMap<Endpoint, Node>,
    /// The owner of each range of slots, by its first slot. Empty unless the store is a cluster.
    owners: BTreeMap<u16, Endpoint>,
}

impl Map {
    fn owner_of(&self, tag: &str) -> Option<&Endpoint> {
        let slot = crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes()) % SLOTS;
        Some(self.owners.range(..=slot).next_back()?.1)
    }
}

impl Link {
    pub(super) fn start(address: StoreAddress, section: &StoreSection) -> io::Result<Self> {
        if address.is_tls {
            // rustls panics if it was built with two providers and the host has chosen neither.
            #[allow(deprecated, reason = "only a default, which a host overrides by going first")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let cluster = Arc::new(Cluster {
            address,
            timeout: section.timeout.0,
            prefix: section.prefix.clone(),
            runtime: runtime.handle().clone(),
            map: RwLock::default(),
            has_moved: AtomicBool::new(false),
        });
        cluster.learn(BTreeMap::new());
        let (stop, stopped) = oneshot::channel();
        thread::Builder::new()
            .name("didbot-store".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self { cluster, _stops_the_thread: stop })
    }

    pub(super) fn is_up(&self) -> bool {
        self.cluster.is_up()
    }

    /// The script's answer. A request is sent again only if the store says that it did not run.
    pub(super) async fn ask(&self, key: &str, request: impl Fn() -> Vec<u8>) -> Option<Vec<u8>> {
        let (mut node, mut is_asking) = (self.cluster.owner(key)?, false);
        for _ in 0..HOPS {
            match node.ask(key.into(), request(), is_asking).await? {
                Reply::Answer(answer) => return Some(answer),
                Reply::Again => {}
                Reply::Elsewhere { endpoint, is_for_good } => {
                    self.cluster.has_moved.fetch_or(is_for_good, Relaxed);
                    (node, is_asking) = (self.cluster.node(endpoint), !is_for_good);
                }
            }
        }
        None
    }
}

impl Cluster {
    fn map(&self) -> RwLockReadGuard<'_, Map> {
        self.map.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn seed(&self) -> Endpoint {
        (self.address.host.as_str().into(), self.address.port)
    }

    fn owner(&self, key: &str) -> Option<Node> {
        let map = self.map();
        if map.owners.is_empty() {
            return map.nodes.get(&self.seed()).cloned();
        }
        let (_, tag) = key.strip_suffix('}')?.split_once('{')?;
        map.nodes.get(map.owner_of(tag)?).cloned()
    }

    /// A key that is never stored, and is in one of the node's slots if it has any.
    pub(super) fn probe_key(&self, node: &Endpoint) -> String {
        let map = self.map();
        let has_slots = map.owners.values().any(|owner| owner == node);
        let mut tags = (0..TAGS_FOR_EVERY_SLOT).map(|number| number.to_string());
        let tag = tags.find(|tag| !has_slots || map.owner_of(tag) == Some(node));
        format!("{}:probe:{{{}}}", self.prefix, tag.unwrap_or_default())
    }

    fn node(self: &Arc<Self>, endpoint: Endpoint) -> Node {
        let mut map = self.map.write().unwrap_or_else(PoisonError::into_inner);
        map.nodes.entry(endpoint).or_insert_with_key(|it| Node::start(self, it.clone())).clone()
    }

    /// Whether every node that has slots is up.
    fn is_up(&self) -> bool {
        let map = self.map();
        let is_up = |endpoint| map.nodes.get(endpoint).is_some_and(Node::is_up);
        if map.owners.is_empty() { is_up(&self.seed()) } else { map.owners.values().all(is_up) }
    }

    /// Whether slots may have new owners: one has moved, or a replica may be taking over.
    pub(super) fn take_doubt(&self) -> bool {
        self.has_moved.swap(false, Relaxed) || !self.is_up()
    }

    /// Connects to the owners, and lets go of every other node but the one that the URL names.
    pub(super) fn learn(self: &Arc<Self>, owners: BTreeMap<u16, Endpoint>) {
        let mut map = self.map.write().unwrap_or_else(PoisonError::into_inner);
        let mut known = std::mem::take(&mut map.nodes);
        for endpoint in owners.values().cloned().chain([self.seed()]) {
            map.nodes.entry(endpoint).or_insert_with_key(|it| {
                known.remove(it).unwrap_or_else(|| Node::start(self, it.clone()))
            });
        }
        map.owners = owners;
    }
}
