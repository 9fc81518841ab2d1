//! The nodes of the store. A single server is treated as a cluster of one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::{runtime, time::timeout};

use super::{
    context::Context,
    node::{CHECK_INTERVAL, Node},
    slots::Endpoint,
};

pub(super) struct Cluster {
    context: Arc<Context>,
    runtime: runtime::Handle,
    /// The node that the URL names.
    seed: Endpoint,
    nodes: Mutex<BTreeMap<Endpoint, Node>>,
}

impl Cluster {
    pub(super) fn start(context: Arc<Context>, runtime: runtime::Handle) -> Arc<Self> {
        let seed =
            Endpoint { host: context.address.host.as_str().into(), port: context.address.port };
        let cluster = Arc::new(Self { context, runtime, seed, nodes: Mutex::default() });
        cluster.runtime.spawn(cluster.clone().follow_slots());
        cluster
    }

    pub(super) fn owner_of(&self, key: &str) -> Node {
        self.node(self.context.slots.borrow().node_for(key).unwrap_or(&self.seed))
    }

    /// The node at `endpoint`, which starts to connect if it is new.
    pub(super) fn node(&self, endpoint: &Endpoint) -> Node {
        let start = || Node::start(self.context.clone(), endpoint.clone(), &self.runtime);
        self.nodes().entry(endpoint.clone()).or_insert_with(start).clone()
    }

    /// Whether every node that has slots is up.
    pub(super) fn is_up(&self) -> bool {
        let (slots, nodes) = (self.context.slots.borrow(), self.nodes());
        let is_up = |endpoint| nodes.get(endpoint).is_some_and(Node::is_up);
        if slots.is_empty() { is_up(&self.seed) } else { slots.owners().all(is_up) }
    }

    /// Stays connected to the seed and to the owners of slots, and lets go of other nodes.
    async fn follow_slots(self: Arc<Self>) {
        let mut slots = self.context.slots.subscribe();
        loop {
            let mut wanted: BTreeSet<_> = slots.borrow_and_update().owners().cloned().collect();
            wanted.insert(self.seed.clone());
            self.nodes().retain(|endpoint, _| wanted.contains(endpoint));
            for endpoint in &wanted {
                self.node(endpoint);
            }
            while timeout(CHECK_INTERVAL, slots.changed()).await.is_err() {
                // A node that is down cannot tell us that its replica has taken over.
                if !self.is_up() {
                    self.context.mark_slots_stale();
                }
            }
        }
    }

    fn nodes(&self) -> MutexGuard<'_, BTreeMap<Endpoint, Node>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
