//! One connection to one server. An error from here means that the server is down.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ErrorKind, IntoConnectionInfo,
    RedisConnectionInfo, RedisError, RedisResult, ServerErrorKind, Value,
    aio::MultiplexedConnection, cmd, from_redis_value, io::tcp::TcpSettings,
};

use super::{
    link::Cluster,
    node::{Endpoint, Job, Reply},
    wire::{SCRIPT, SOURCE},
};

/// For a look-up, a TLS handshake and a login, which take more round trips than a decision.
const CONNECT: Duration = Duration::from_secs(2);

pub(super) struct Session<'a> {
    cluster: &'a Arc<Cluster>,
    endpoint: &'a Endpoint,
    connection: MultiplexedConnection,
    /// The keys of one script call must then share a slot.
    is_sharded: AtomicBool,
    /// Whether a failed request has been logged since the last check.
    has_logged: AtomicBool,
}

impl<'a> Session<'a> {
    pub(super) async fn open(
        cluster: &'a Arc<Cluster>,
        endpoint: &'a Endpoint,
    ) -> RedisResult<Self> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT.max(cluster.timeout)))
            .set_response_timeout(Some(cluster.timeout));
        let client = client(cluster, endpoint)?;
        let connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        let (is_sharded, has_logged) = Default::default();
        let session = Self { cluster, endpoint, connection, is_sharded, has_logged };
        session.call(cmd("SCRIPT").arg("LOAD").arg(SOURCE)).await?;
        session.read_slots().await?;
        session.check().await?;
        Ok(session)
    }

    pub(super) fn can_batch(&self) -> bool {
        !self.is_sharded.load(Relaxed)
    }

    /// Checks that it takes writes, which a replica or a full server does not. It stores nothing.
    pub(super) async fn check(&self) -> RedisResult<()> {
        self.has_logged.store(false, Relaxed);
        if self.is_sharded.load(Relaxed) && self.cluster.take_doubt() {
            self.read_slots().await?;
        }
        let key = self.cluster.probe_key(self.endpoint);
        match self.call(cmd("SET").arg(key).arg("").arg("XX")).await {
            Err(error) if error.redirect_node().is_none() => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs the script once for all of `jobs`.
    pub(super) async fn send(&self, jobs: Vec<Job>) -> RedisResult<()> {
        let mut pipe = redis::pipe();
        if jobs.iter().any(|job| job.is_asking) {
            pipe.cmd("ASKING");
        }
        let bytes: usize = jobs.iter().map(|job| job.key.len() + job.request.len()).sum();
        let mut call = Cmd::with_capacity(3 + 2 * jobs.len(), 64 + bytes);
        call.arg("EVALSHA").arg(SCRIPT.get_hash()).arg(jobs.len());
        jobs.iter().fold(&mut call, |call, job| call.arg(&job.key));
        jobs.iter().fold(&mut call, |call, job| call.arg(&job.request));
        pipe.add_command(call);
        let mut connection = self.connection.clone();
        let replies = connection.send_packed_commands(&pipe, 0, pipe.len()).await?.pop();
        match replies {
            Some(Value::Array(answers)) => {
                jobs.into_iter().zip(answers).for_each(|(job, answer)| self.answer(job, answer));
            }
            other => {
                let reply = self.why_not_run(other.unwrap_or_default()).await?;
                jobs.into_iter().for_each(|job| drop(job.reply.send(reply.clone())));
            }
        }
        Ok(())
    }

    fn answer(&self, job: Job, answer: Value) {
        match answer {
            Value::BulkString(answer) => drop(job.reply.send(Reply::Answer(answer))),
            _ if self.has_logged.swap(true, Relaxed) => {}
            error => tracing::error!(key = job.key, ?error, "the store failed on an account"),
        }
    }

    async fn why_not_run(&self, reply: Value) -> RedisResult<Reply> {
        let unexpected = (ErrorKind::UnexpectedReturnType, "the script's reply is no list");
        let error = reply.extract_error().err().unwrap_or(RedisError::from(unexpected));
        if let Some((address, _slot)) = error.redirect_node()
            && let Some((host, port)) = address.rsplit_once(':')
            && let Ok(port) = port.parse()
        {
            let is_for_good = error.kind() == ErrorKind::Server(ServerErrorKind::Moved);
            return Ok(Reply::Elsewhere { endpoint: self.resolve(host, port), is_for_good });
        }
        match error.kind() {
            ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.call(cmd("SCRIPT").arg("LOAD").arg(SOURCE)).await?;
            }
            // A proxy in front of shards does not say that it is a cluster.
            ErrorKind::Server(ServerErrorKind::CrossSlot) => self.is_sharded.store(true, Relaxed),
            _ => return Err(error),
        }
        Ok(Reply::Again)
    }

    /// Tells the cluster who has which slots, if this server is part of one.
    async fn read_slots(&self) -> RedisResult<()> {
        let reply =
            self.connection.clone().send_packed_command(cmd("CLUSTER").arg("SLOTS")).await?;
        let Value::Array(ranges) = reply else { return Ok(()) };
        self.is_sharded.store(true, Relaxed);
        // A range is its first slot, its last, its owner and the replicas.
        let owner = |range: Value| {
            let mut range = range.into_sequence().ok()?.into_iter();
            let first = from_redis_value(range.next()?).ok()?;
            let mut node = range.nth(1)?.into_sequence().ok()?.into_iter();
            let host: Option<String> = from_redis_value(node.next()?).ok()?;
            let port = from_redis_value(node.next()?).ok()?;
            Some((first, self.resolve(&host.unwrap_or_default(), port)))
        };
        let owners: BTreeMap<_, _> = ranges.into_iter().filter_map(owner).collect();
        // A node that has just joined knows of none.
        if !owners.is_empty() {
            self.cluster.learn(owners);
        }
        Ok(())
    }

    /// A server that names no host means its own.
    fn resolve(&self, host: &str, port: u16) -> Endpoint {
        (if host.is_empty() { self.endpoint.0.clone() } else { host.into() }, port)
    }

    async fn call(&self, command: &Cmd) -> RedisResult<()> {
        command.exec_async(&mut self.connection.clone()).await
    }
}

fn client(Cluster { address, .. }: &Cluster, (host, port): &Endpoint) -> RedisResult<Client> {
    let (host, port) = (host.to_string(), *port);
    let server = match address.is_tls {
        true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        false => ConnectionAddr::Tcp(host, port),
    };
    let mut login = RedisConnectionInfo::default().set_db(address.database.into());
    if let Some(user) = &address.user {
        login = login.set_username(user);
    }
    if let Some(password) = &address.password {
        login = login.set_password(password);
    }
    let tcp = TcpSettings::default().set_nodelay(true);
    Client::open(server.into_connection_info()?.set_redis_settings(login).set_tcp_settings(tcp))
}
