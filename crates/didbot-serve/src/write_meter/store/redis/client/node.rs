//! One server: a task that stays connected to it, and fails requests at once while it is down.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{ErrorKind, RedisError, RedisResult};
use tokio::{
    runtime, select,
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, interval, sleep},
};

use super::{
    cluster::{Cluster, Endpoint},
    connection::{Connection, sleep_while_running},
    queue::{Job, Queue, Reply, Request},
};

/// The time between checks of a node that is up, and between tries of one that is down.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// One batch for the server to run and one behind it. The rest wait here, where no timeout runs.
const MAX_BATCHES_IN_FLIGHT: usize = 2;
/// The round trips for TCP, TLS, the login, the script, the slots and the first check.
const TRIPS_TO_OPEN: u32 = 8;

/// A handle to the node's task, which ends when the last handle is dropped.
#[derive(Clone)]
pub(super) struct Node {
    jobs: mpsc::UnboundedSender<Job>,
    is_up: Arc<AtomicBool>,
}

impl Node {
    pub(super) fn start(
        cluster: Arc<Cluster>,
        endpoint: Endpoint,
        runtime: &runtime::Handle,
    ) -> Self {
        let (jobs, inbox) = mpsc::unbounded_channel();
        let node = Self { jobs, is_up: Arc::default() };
        let queue = Queue::new(cluster.timeout);
        let task = Task { endpoint, inbox, queue, is_up: node.is_up.clone(), logged: None };
        runtime.spawn(task.run(cluster));
        node
    }

    pub(super) fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    /// `None` if the store failed.
    pub(super) async fn run(&self, request: Request) -> Option<Reply> {
        let (caller, reply) = oneshot::channel();
        self.jobs.send(Job { request, caller }).ok()?;
        reply.await.ok()
    }
}

struct Task {
    endpoint: Endpoint,
    inbox: mpsc::UnboundedReceiver<Job>,
    queue: Queue,
    is_up: Arc<AtomicBool>,
    /// The kind of the last error that was logged in this outage.
    logged: Option<ErrorKind>,
}

impl Task {
    /// Returns `None` when the last handle is dropped.
    async fn run(mut self, cluster: Arc<Cluster>) -> Option<()> {
        let endpoint = self.endpoint.clone();
        // Jobs wait for a connection until the server is known to be down. Otherwise each restart
        // of this process would meter some writes in memory.
        let mut is_known_down = false;
        loop {
            let wait = (!is_known_down).then(|| cluster.timeout.saturating_mul(TRIPS_TO_OPEN));
            let error =
                match self.fail_jobs_during(Connection::open(&cluster, &endpoint), wait).await? {
                    Ok(connection) => {
                        self.mark_up();
                        let error = self.serve(&connection).await.err()?;
                        // A healthy server closes connections too, such as those that were idle.
                        if error.is_connection_dropped() {
                            tracing::warn!(
                                node = endpoint.to_string(),
                                "the store closed the connection"
                            );
                            is_known_down = false;
                            continue;
                        }
                        error
                    }
                    Err(error) => error,
                };
            is_known_down = true;
            self.mark_down(&error);
            self.fail_jobs_during(sleep(CHECK_INTERVAL), None).await?;
        }
    }

    /// Runs `work`, and fails every job meanwhile, starting after `wait`. Returns `None` when the
    /// last handle is dropped.
    async fn fail_jobs_during<T>(
        &mut self,
        work: impl Future<Output = T>,
        wait: Option<Duration>,
    ) -> Option<T> {
        let fail_jobs = async {
            if let Some(wait) = wait {
                sleep_while_running(wait).await;
            }
            self.is_up.store(false, Relaxed);
            self.queue.clear();
            while self.inbox.recv().await.is_some() {}
        };
        select! {
            biased;
            done = work => Some(done),
            () = fail_jobs => None,
        }
    }

    /// Sends jobs and checks the server, until it fails or the last handle is dropped.
    async fn serve(&mut self, connection: &Connection<'_>) -> RedisResult<()> {
        let keep_checking = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                connection.check().await?;
            }
        };
        select! {
            biased;
            result = self.send_jobs(connection) => result,
            result = keep_checking => result,
        }
    }

    async fn send_jobs(&mut self, connection: &Connection<'_>) -> RedisResult<()> {
        let (mut in_flight, mut arrived) = (FuturesUnordered::new(), Vec::new());
        let mut heartbeat = interval(CHECK_INTERVAL);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            select! {
                biased;
                due = heartbeat.tick() => if due.elapsed() > CHECK_INTERVAL {
                    // This process was paused, and the server may have closed the connection as
                    // idle. Find out before sending more, as a job is never sent twice.
                    while let Some(result) = in_flight.next().await {
                        result?;
                    }
                    connection.check().await?;
                },
                Some(result) = in_flight.next() => result?,
                count = self.inbox.recv_many(&mut arrived, usize::MAX) => if count == 0 {
                    return Ok(());
                },
            }
            arrived.drain(..).for_each(|job| self.queue.push(job));
            while in_flight.len() < MAX_BATCHES_IN_FLIGHT
                && let Some(batch) = self.queue.pop_batch()
            {
                in_flight.push(connection.run(batch));
            }
        }
    }

    fn mark_up(&mut self) {
        self.logged = None;
        if !self.is_up.swap(true, Relaxed) {
            tracing::info!(node = self.endpoint.to_string(), "the store is up");
        }
    }

    fn mark_down(&mut self, error: &RedisError) {
        self.is_up.store(false, Relaxed);
        if self.logged.replace(error.kind()) != Some(error.kind()) {
            // A server that does not know `AUTH` quotes its arguments, and so the password.
            let error = error.to_string();
            let error = error.split(", with args").next();
            tracing::error!(node = self.endpoint.to_string(), error, "the store is down");
        }
    }
}
