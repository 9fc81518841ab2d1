//! One connection to one server. An error from here means that the connection is of no more use.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use redis::{Cmd, ErrorKind, Pipeline, RedisError, RedisResult, ServerErrorKind, Value, cmd, pipe};
use tokio::{
    select,
    sync::Mutex,
    time::{MissedTickBehavior, interval, sleep},
};

use super::{
    cluster::{Cluster, Endpoint, SlotMap},
    connect::Socket,
    queue::{Job, Reply},
};

/// For a look-up, a TLS handshake and a login, which take more round trips than a decision.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The commands with which a server lets us run the script.
#[derive(Clone, Copy, PartialEq)]
enum Scripting {
    /// `EVALSHA`, after `SCRIPT LOAD` when the server does not have the script.
    LoadAndEvalSha,
    /// `EVALSHA`, or `EVAL` when the server does not have the script.
    EvalAndEvalSha,
    EvalOnly,
}

pub(super) struct Connection<'a> {
    cluster: &'a Cluster,
    endpoint: &'a Endpoint,
    socket: Socket,
    scripting: Scripting,
    /// Held for the oldest pipeline that has no reply yet.
    oldest: Mutex<()>,
    /// Whether a failed request has been logged since the last check.
    has_logged: AtomicBool,
}

impl<'a> Connection<'a> {
    pub(super) async fn open(cluster: &'a Cluster, endpoint: &'a Endpoint) -> RedisResult<Self> {
        let socket = select! {
            biased;
            socket = cluster.connector.connect(&endpoint.host, endpoint.port) => socket?,
            () = sleep_while_running(CONNECT_TIMEOUT.max(cluster.timeout)) => return Err(timed_out()),
        };
        let mut connection = Self {
            cluster,
            endpoint,
            socket,
            scripting: Scripting::LoadAndEvalSha,
            oldest: Mutex::new(()),
            has_logged: AtomicBool::new(false),
        };
        connection.read_slots().await?;
        // First, so that a server that is still loading is not taken for one without `SCRIPT`.
        connection.check().await?;
        connection.scripting = connection.find_scripting().await?;
        Ok(connection)
    }

    /// Checks that the server takes writes, which a replica or a full one does not. Nothing is stored.
    pub(super) async fn check(&self) -> RedisResult<()> {
        self.has_logged.store(false, Relaxed);
        if self.cluster.is_sharded() && self.cluster.take_slots_stale() {
            self.read_slots().await?;
        }
        match self.call(cmd("SET").arg(self.probe_key()).arg("").arg("XX")).await?.extract_error() {
            Ok(_) => Ok(()),
            Err(error) if error.redirect_node().is_some() => Ok(()),
            // Only the probe's slot is unassigned, unless the cluster has none that is assigned.
            Err(error) if is_slot_unassigned(&error) && self.read_slots().await? => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Runs `batch` in as few script calls as the store allows, and replies to its callers.
    pub(super) async fn run(&self, mut batch: Vec<Job>) -> RedisResult<()> {
        // On shards, only requests for the same keys share a call. Being in the same slot is not
        // enough, as a cluster refuses a call with different keys while their slot moves.
        let is_sharded = self.cluster.is_sharded();
        if is_sharded {
            batch.sort_by(|a, b| a.request.keys.cmp(&b.request.keys));
        }
        let can_share = |a: &Job, b: &Job| {
            !is_sharded
                || (a.request.keys == b.request.keys && a.request.is_asking == b.request.is_asking)
        };

        let mut pipeline = pipe();
        if self.scripting == Scripting::LoadAndEvalSha && needs_script(&batch) {
            pipeline.cmd("SCRIPT").arg("LOAD").arg(self.cluster.script);
        }
        // For each call, the place of its reply and the number of its jobs.
        let mut calls = Vec::new();
        for jobs in batch.chunk_by(can_share) {
            if jobs.iter().any(|job| job.request.is_asking) {
                pipeline.cmd("ASKING");
            }
            calls.push((pipeline.len(), jobs.len()));
            pipeline.add_command(self.script_call(jobs, is_sharded));
        }

        let (mut replies, mut jobs) = (self.send(&pipeline).await?, batch.into_iter());
        let mut result = Ok(());
        for (place, count) in calls {
            let reply = replies.get_mut(place).map(std::mem::take).unwrap_or_default();
            result = result.and(self.reply_to(jobs.by_ref().take(count).collect(), reply));
        }
        result
    }

    fn script_call(&self, jobs: &[Job], is_sharded: bool) -> Cmd {
        let keys = || jobs.iter().flat_map(|job| &job.request.keys);
        let arguments = || jobs.iter().map(|job| &job.request.argument);
        let (command, script) = match self.scripting {
            Scripting::EvalOnly => ("EVAL", self.cluster.script),
            Scripting::EvalAndEvalSha if needs_script(jobs) => ("EVAL", self.cluster.script),
            _ => ("EVALSHA", self.cluster.script_hash.as_str()),
        };
        let mut call = cmd(command);
        call.arg(script).arg(keys().count());
        for key in keys() {
            call.arg(key);
        }
        call.arg(is_sharded);
        for argument in arguments() {
            call.arg(argument);
        }
        call
    }

    /// Hands the reply of one script call to its jobs. A job that gets nothing has failed.
    fn reply_to(&self, jobs: Vec<Job>, reply: Value) -> RedisResult<()> {
        let Value::Array(answers) = reply else {
            let unexpected = (ErrorKind::UnexpectedReturnType, "the script's reply is no list");
            let error = reply.extract_error().err().unwrap_or(RedisError::from(unexpected));
            // These concern one slot. `TRYAGAIN` says that it is moving, and has only some of the keys.
            if is_slot_unassigned(&error) || error.code() == Some("TRYAGAIN") {
                jobs.iter().for_each(|job| self.log_failure(job, &error));
                return Ok(());
            }
            let reply = self.why_not_run(error)?;
            jobs.into_iter().for_each(|job| job.reply(reply.clone()));
            return Ok(());
        };
        for (job, answer) in jobs.into_iter().zip(answers) {
            match answer {
                Value::BulkString(answer) => job.reply(Reply::Answer(answer)),
                error => self.log_failure(&job, &error),
            }
        }
        Ok(())
    }

    /// What to tell the callers, if `error` says that another attempt can succeed.
    fn why_not_run(&self, error: RedisError) -> RedisResult<Reply> {
        let target = error.redirect_node().and_then(|(address, _slot)| {
            let (host, port) = address.rsplit_once(':')?;
            Some(self.endpoint.resolve(host, port.parse().ok()?))
        });
        let ErrorKind::Server(kind) = error.kind() else { return Err(error) };
        let reply = match (kind, target) {
            (ServerErrorKind::NoScript, _) => return Ok(Reply::NoScript),
            (ServerErrorKind::CrossSlot, _) => Reply::CrossSlot,
            (ServerErrorKind::Ask, Some(target)) => Reply::Ask(target),
            (ServerErrorKind::Moved, Some(target)) => {
                self.cluster.mark_slots_stale();
                Reply::Moved(target)
            }
            _ => return Err(error),
        };
        // A proxy in front of shards shows it in no other way.
        self.cluster.mark_sharded();
        Ok(reply)
    }

    fn log_failure(&self, job: &Job, error: &dyn std::fmt::Debug) {
        if !self.has_logged.swap(true, Relaxed) {
            let key = job.request.keys.join(" ");
            tracing::error!(key, ?error, "the store failed on an account");
        }
    }

    /// Loads the script, or else finds out how this server can run it.
    async fn find_scripting(&self) -> RedisResult<Scripting> {
        let loaded = self.call(cmd("SCRIPT").arg("LOAD").arg(self.cluster.script)).await?;
        if loaded.extract_error().is_ok() {
            return Ok(Scripting::LoadAndEvalSha);
        }
        // A server looks at the command and the user's rights before it looks for the slot or the
        // script, so these errors show that the command is allowed.
        let try_command = async |command: &str, script: &str| {
            let reply = self.call(cmd(command).arg(script).arg(1).arg(self.probe_key())).await?;
            RedisResult::Ok(reply.extract_error().err().filter(|error| {
                let is_no_script = error.kind() == ErrorKind::Server(ServerErrorKind::NoScript);
                !(is_no_script || error.redirect_node().is_some() || is_slot_unassigned(error))
            }))
        };
        let no_script = "0".repeat(40);
        match tokio::try_join!(try_command("EVAL", "return 1"), try_command("EVALSHA", &no_script))?
        {
            (Some(error), _) => Err(error),
            (None, Some(_)) => Ok(Scripting::EvalOnly),
            (None, None) => Ok(Scripting::EvalAndEvalSha),
        }
    }

    /// Learns who owns which slots, if the server is part of a cluster. Returns whether any has an owner.
    async fn read_slots(&self) -> RedisResult<bool> {
        let Value::Array(ranges) = self.call(cmd("CLUSTER").arg("SLOTS")).await? else {
            return Ok(false);
        };
        self.cluster.mark_sharded();
        let slots = SlotMap::parse(ranges, self.endpoint);
        // A node that has just joined knows of no owners yet.
        let has_owners = !slots.is_empty();
        if has_owners && slots != *self.cluster.slots.borrow() {
            self.cluster.slots.send_replace(slots);
        }
        Ok(has_owners)
    }

    /// A key that is never stored, and is in one of this node's slots if it has any.
    fn probe_key(&self) -> String {
        let tag = self.cluster.slots.borrow().tag_owned_by(self.endpoint);
        format!("{}:probe:{{{tag}}}", self.cluster.prefix)
    }

    /// The server's reply to `command`, which may be an error.
    async fn call(&self, command: &Cmd) -> RedisResult<Value> {
        Ok(self.send(pipe().add_command(command.clone())).await?.pop().unwrap_or_default())
    }

    /// The server answers in order, so the timeout starts when all that was sent before has been
    /// answered. It then measures the server, and not how much we have asked of it.
    async fn send(&self, pipeline: &Pipeline) -> RedisResult<Vec<Value>> {
        let timeout = async {
            let _oldest = self.oldest.lock().await;
            sleep_while_running(self.cluster.timeout).await;
        };
        let mut socket = self.socket.commands.clone();
        select! {
            biased;
            replies = socket.send_packed_commands(pipeline, 0, pipeline.len()) => replies,
            () = timeout => Err(timed_out()),
        }
    }
}

fn needs_script(jobs: &[Job]) -> bool {
    jobs.iter().any(|job| job.request.needs_script)
}

/// `CLUSTERDOWN` has other texts, for a cluster that serves nothing.
fn is_slot_unassigned(error: &RedisError) -> bool {
    error.code() == Some("CLUSTERDOWN") && error.detail() == Some("Hash slot not served")
}

fn timed_out() -> RedisError {
    io::Error::from(io::ErrorKind::TimedOut).into()
}

/// Waits until this thread has been running for `duration`, so that this process's own delays do not
/// count against the server.
///
/// The time is counted in steps, and a step that ends late still counts as one. So if the process
/// is stopped or starved, for however long, the server loses a tenth of its time at most.
pub(super) async fn sleep_while_running(duration: Duration) {
    const STEPS: u32 = 10;
    let mut steps = interval(duration / STEPS);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // The first tick comes at once.
    for _ in 0..=STEPS {
        steps.tick().await;
    }
    // The delay may have come in the last step. Let the runtime read what the sockets hold.
    sleep(Duration::from_millis(1)).await;
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use tokio::time::{Instant, advance};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_of_any_length_counts_as_one_step() {
        for (pause, left) in [(0, 101), (150, 91), (3_600_000, 91)] {
            let mut timer = pin!(sleep_while_running(Duration::from_millis(100)));
            assert!(timer.as_mut().now_or_never().is_none());
            advance(Duration::from_millis(pause)).await;
            let resumed = Instant::now();
            timer.await;
            assert_eq!(resumed.elapsed(), Duration::from_millis(left));
        }
    }
}
