//! One server: a task that stays connected to it, and fails requests at once while it is down.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::RedisResult;
use tokio::{
    select,
    sync::{mpsc, oneshot},
    time::sleep,
};

use super::{link::Cluster, session::Session};

/// From one look at a node to the next, whether it is up or down.
const PULSE: Duration = Duration::from_millis(250);
/// Requests that are waiting together share a script call, which is most of a request's cost.
const BATCH: usize = 128;
/// One call for the server to run and one behind it. While they are out, the next batch fills.
const ENOUGH_IN_FLIGHT: usize = 2;
/// TCP, TLS, the login, the script, the slots and the first check.
const TRIPS_TO_OPEN: u32 = 8;

/// A host and a port.
pub(super) type Endpoint = (compact_str::CompactString, u16);

/// A request for the script. Dropping it tells its caller that the store failed.
pub(super) struct Job {
    pub(super) key: String,
    pub(super) request: Vec<u8>,
    /// Its slot is on the way to this node.
    pub(super) is_asking: bool,
    pub(super) reply: oneshot::Sender<Reply>,
}

#[derive(Clone)]
pub(super) enum Reply {
    Answer(Vec<u8>),
    /// It did not run, and can now.
    Again,
    /// It did not run, as another node has its key.
    Elsewhere {
        endpoint: Endpoint,
        is_for_good: bool,
    },
}

/// Its task ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Node {
    jobs: mpsc::UnboundedSender<Job>,
    is_up: Arc<AtomicBool>,
}

impl Node {
    pub(super) fn start(cluster: &Arc<Cluster>, endpoint: Endpoint) -> Self {
        let ((sender, jobs), is_up) = (mpsc::unbounded_channel(), Arc::default());
        let task = Task { cluster: cluster.clone(), endpoint, jobs, is_up: Arc::clone(&is_up) };
        cluster.runtime.spawn(task.run());
        Self { jobs: sender, is_up }
    }

    pub(super) fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    pub(super) async fn ask(
        &self,
        key: String,
        request: Vec<u8>,
        is_asking: bool,
    ) -> Option<Reply> {
        let (reply, replied) = oneshot::channel();
        self.jobs.send(Job { key, request, is_asking, reply }).ok()?;
        replied.await.ok()
    }
}

struct Task {
    cluster: Arc<Cluster>,
    endpoint: Endpoint,
    jobs: mpsc::UnboundedReceiver<Job>,
    is_up: Arc<AtomicBool>,
}

impl Task {
    async fn run(mut self) -> Option<()> {
        let (cluster, endpoint) = (self.cluster.clone(), self.endpoint.clone());
        let node = format!("{}:{}", endpoint.0, endpoint.1);
        // Jobs wait for the first connection, or each restart would meter some in memory.
        let (mut patience, mut logged) = (Some(cluster.timeout * TRIPS_TO_OPEN), None);
        loop {
            let error =
                match self.fail_jobs(patience.take(), Session::open(&cluster, &endpoint)).await? {
                    Ok(session) => {
                        self.is_up.store(true, Relaxed);
                        tracing::info!(node, "the store is up");
                        logged = None;
                        self.serve(&session).await.err()?
                    }
                    Err(error) => error,
                };
            self.is_up.store(false, Relaxed);
            if logged.replace(error.kind()) != Some(error.kind()) {
                // A server that does not know `AUTH` quotes its arguments.
                let error = error.to_string();
                let error = error.split(", with args").next();
                tracing::error!(node, error, "the store is down");
            }
            self.fail_jobs(None, sleep(PULSE)).await?;
        }
    }

    /// Fails every job until `work` is done, after holding them for `patience`. `None` if no more
    /// can come.
    async fn fail_jobs<T>(
        &mut self,
        patience: Option<Duration>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let fail = async {
            if let Some(patience) = patience {
                sleep(patience).await;
            }
            while self.jobs.recv().await.is_some() {}
        };
        select! {
            biased;
            done = work => Some(done),
            () = fail => None,
        }
    }

    /// Sends jobs until the node fails, or no more can come.
    async fn serve(&mut self, session: &Session<'_>) -> RedisResult<()> {
        let mut watch = pin!(async {
            loop {
                sleep(PULSE).await;
                if let Err(error) = session.check().await {
                    return error;
                }
            }
        });
        let mut in_flight = FuturesUnordered::new();
        loop {
            let (mut batch, most) = (Vec::new(), if session.can_batch() { BATCH } else { 1 });
            let is_due = in_flight.len() < ENOUGH_IN_FLIGHT || most <= self.jobs.len().max(1);
            select! {
                biased;
                error = &mut watch => return Err(error),
                Some(sent) = in_flight.next() => sent?,
                count = self.jobs.recv_many(&mut batch, most), if is_due => match count {
                    0 => return Ok(()),
                    _ => in_flight.push(session.send(batch)),
                },
            }
        }
    }
}
