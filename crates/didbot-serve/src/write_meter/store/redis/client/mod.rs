//! Runs one Lua script on a Redis server or cluster, for many accounts at once.
//!
//! A request goes from [`Client`] to the [`Cluster`], which picks the node that has its key. It
//! waits in that node's queue, where accounts take turns, and leaves in a batch over the node's one
//! connection.
//!
//! The `redis` crate's cluster client does not fit a meter. It sends a command again after a broken
//! connection, which would charge twice, and it cannot tell which node is down.

mod cluster;
mod connect;
mod connection;
mod context;
mod job;
mod node;
mod queue;
mod slots;
mod timer;

use std::{
    hash::{BuildHasher, RandomState},
    io,
    sync::Arc,
    thread,
    time::Duration,
};

use crate::write_meter::config::{StoreAddress, StoreSection};
use tokio::{runtime, sync::oneshot};

use self::{
    cluster::Cluster,
    context::Context,
    job::{Reply, Request},
    slots::hash_tag,
};

/// Enough for a request to meet a moved slot, a moving key, and a flushed script on each node.
const MAX_ATTEMPTS: usize = 8;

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
    context: Arc<Context>,
    cluster: Arc<Cluster>,
    hasher: RandomState,
    _stops_the_thread: oneshot::Sender<()>,
}

impl Client {
    /// Starts to connect, and does not wait for it.
    pub(super) fn start(
        address: StoreAddress,
        section: &StoreSection,
        script: &'static str,
    ) -> io::Result<Self> {
        if address.is_tls {
            // rustls panics if it was built with two providers and the host has chosen neither.
            #[allow(deprecated, reason = "only a default, which a host overrides by going first")]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let context = Arc::new(Context::new(address, section, script));
        let cluster = Cluster::start(context.clone(), runtime.handle().clone());
        let (stop, stopped) = oneshot::channel();
        thread::Builder::new()
            .name("didbot-store".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self { context, cluster, hasher: RandomState::new(), _stops_the_thread: stop })
    }

    /// Whether every node that has slots is up.
    pub(super) fn is_up(&self) -> bool {
        self.cluster.is_up()
    }

    /// Whether the store is known to be a cluster, or a proxy in front of shards.
    pub(super) fn is_sharded(&self) -> bool {
        self.context.is_sharded()
    }

    /// Runs the script on `request`, and returns its answer. `account_key` says whose turn the
    /// request takes. The first of `keys` picks the node. `cost` is about the most that it takes
    /// the server to run.
    ///
    /// Requests share a script call. It gets the keys of all of them in `KEYS`, in order, and one
    /// `ARGV` for each. It returns a list that has a string or an error for each.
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
        let mut node = self.cluster.owner_of(first_key);
        let (mut is_asking, mut needs_script) = (false, false);
        for _ in 0..MAX_ATTEMPTS {
            if self.is_sharded()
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
                Reply::Moved(endpoint) => (node, is_asking) = (self.cluster.node(&endpoint), false),
                Reply::Ask(endpoint) => (node, is_asking) = (self.cluster.node(&endpoint), true),
            }
        }
        Err(Error::Failed)
    }
}
