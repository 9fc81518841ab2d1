//! Runs one Lua script on a Redis server or cluster, for many accounts at once.
//!
//! [`Client`] picks the node that has a request's key. The request waits in that node's queue, where
//! accounts take turns, and leaves in a batch over the node's one connection.
//!
//! The `redis` crate's cluster client does not fit a meter. It sends a command again after a broken
//! connection, which would charge twice, and it cannot tell which node is down.

mod cluster;
mod connect;
mod connection;
mod node;
mod queue;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use tokio::{
    runtime,
    sync::oneshot,
    time::{Instant, timeout},
};

use self::{
    cluster::{Cluster, Endpoint, hash_tag},
    node::{CHECK_INTERVAL, Node},
    queue::{Reply, Request},
};
use crate::write_meter::{
    config::{ConfigError, StoreSection},
    sync::lock,
};

/// Enough for a request to meet a moved slot, a moving key, and a flushed script on each node.
const MAX_ATTEMPTS: usize = 8;
/// How often a healthy cluster is asked for its slots, since nothing else tells us of a new replica.
const SLOTS_INTERVAL: Duration = Duration::from_secs(5);

/// Why a request has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Error {
    /// It did not run, because the store is sharded and the request's keys have different hash tags.
    CrossSlot,
    /// The store gave no answer. It may have run the request all the same.
    Failed,
}

/// The connections live on a thread of their own. So a meter can be built before its runtime, and
/// a runtime that is busy, paused or gone does not make the store look down.
pub(super) struct Client {
    nodes: Arc<Nodes>,
    hasher: RandomState,
    _stops_the_thread: oneshot::Sender<()>,
}

impl Client {
    /// Starts to connect, and does not wait for it.
    pub(super) fn start(section: &StoreSection, script: &'static str) -> Result<Self, ConfigError> {
        let no_thread =
            |error| ConfigError::new("store", format_args!("cannot start its thread: {error}"));
        let cluster = Arc::new(Cluster::new(section, script)?);
        let runtime =
            runtime::Builder::new_current_thread().enable_all().build().map_err(no_thread)?;
        let nodes = Arc::new(Nodes {
            cluster,
            runtime: runtime.handle().clone(),
            started: Mutex::default(),
        });
        runtime.spawn(nodes.clone().follow_slots());
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("didbot-store".into());
        thread.spawn(move || runtime.block_on(stopped)).map_err(no_thread)?;
        Ok(Self { nodes, hasher: RandomState::new(), _stops_the_thread: stop })
    }

    /// Whether every node that has slots is up.
    pub(super) fn is_up(&self) -> bool {
        self.nodes.is_up()
    }

    /// Runs `task` on the client's thread, until the client is dropped.
    pub(super) fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        self.nodes.runtime.spawn(task);
    }

    /// Runs the script on `request`, and returns its answer. `account_key` says whose turn the
    /// request takes. The first of `keys` picks the node. `cost` is about the most that it takes
    /// the server to run.
    ///
    /// Requests share a script call. It gets the keys of all of them in `KEYS`, in order, and one
    /// `ARGV` for each, after one that tells whether the store is sharded. It returns a list that has
    /// a string or an error for each request.
    ///
    /// A request is sent again only if the store says that it did not run. If this future is
    /// dropped while the request is queued, it is never sent.
    pub(super) async fn run(
        &self,
        account_key: &str,
        keys: &[&str],
        cost: Duration,
        request: impl Fn() -> Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        let account = self.hasher.hash_one(account_key);
        let (first_key, other_keys) = keys.split_first().ok_or(Error::Failed)?;
        let mut node = self.nodes.owner_of(first_key);
        let (mut is_asking, mut needs_script) = (false, false);
        for _ in 0..MAX_ATTEMPTS {
            if self.nodes.cluster.is_sharded()
                && other_keys.iter().any(|key| hash_tag(key) != hash_tag(first_key))
            {
                return Err(Error::CrossSlot);
            }
            let keys = keys.iter().map(|&key| key.to_owned()).collect();
            let argument = request();
            let request = Request { account, keys, argument, cost, is_asking, needs_script };
            match node.run(request).await.ok_or(Error::Failed)? {
                Reply::Answer(answer) => return Ok(answer),
                Reply::CrossSlot => {}
                Reply::NoScript => needs_script = true,
                Reply::Moved(endpoint) => (node, is_asking) = (self.nodes.at(&endpoint), false),
                Reply::Ask(endpoint) => (node, is_asking) = (self.nodes.at(&endpoint), true),
            }
        }
        Err(Error::Failed)
    }
}

/// The nodes that the client is connected to.
struct Nodes {
    cluster: Arc<Cluster>,
    runtime: runtime::Handle,
    started: Mutex<BTreeMap<Endpoint, Node>>,
}

impl Nodes {
    fn owner_of(&self, key: &str) -> Node {
        self.at(self.cluster.slots.borrow().node_for(key).unwrap_or(&self.cluster.seed))
    }

    /// The node at `endpoint`, which starts to connect if it is new.
    fn at(&self, endpoint: &Endpoint) -> Node {
        let start = || Node::start(self.cluster.clone(), endpoint.clone(), &self.runtime);
        self.started().entry(endpoint.clone()).or_insert_with(start).clone()
    }

    fn is_up(&self) -> bool {
        let (slots, nodes) = (self.cluster.slots.borrow(), self.started());
        let is_up = |endpoint| nodes.get(endpoint).is_some_and(Node::is_up);
        if slots.is_empty() { is_up(&self.cluster.seed) } else { slots.owners().all(is_up) }
    }

    /// Stays connected to the seed and to the owners of slots, and lets go of other nodes.
    async fn follow_slots(self: Arc<Self>) {
        let (mut slots, mut read_at) = (self.cluster.slots.subscribe(), Instant::now());
        let mut is_down = false;
        loop {
            let mut wanted = BTreeSet::from([self.cluster.seed.clone()]);
            wanted.extend(slots.borrow_and_update().owners().cloned());
            if is_down {
                // A node that is down cannot tell us that its replica has taken over.
                wanted.extend(slots.borrow().replicas().cloned());
            }
            self.started().retain(|endpoint, _| wanted.contains(endpoint));
            for endpoint in &wanted {
                self.at(endpoint);
            }
            if timeout(CHECK_INTERVAL, slots.changed()).await.is_err() {
                is_down = !self.is_up();
                if is_down || read_at.elapsed() > SLOTS_INTERVAL {
                    self.cluster.mark_slots_stale();
                    read_at = Instant::now();
                }
            }
        }
    }

    fn started(&self) -> MutexGuard<'_, BTreeMap<Endpoint, Node>> {
        lock(&self.started)
    }
}
