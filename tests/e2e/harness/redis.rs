//! Runs `redis-server` or `valkey-server` on loopback.

use std::{
    ops::RangeInclusive,
    process::{Command, Stdio},
    time::Duration,
};

use redis::{Client, FromRedisValue, RedisResult};
use tempfile::TempDir;

use super::process::{Process, free_port};

pub const REDIS: &str = "redis-server";
pub const VALKEY: &str = "valkey-server";
pub const THIRDS: [RangeInclusive<u16>; 3] = [0..=5_460, 5_461..=10_922, 10_923..=16_383];

/// A server that is killed when dropped. It keeps its keys across a restart only after a `SAVE`.
pub struct Redis {
    pub port: u16,
    command: Command,
    process: Option<Process>,
    _dir: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with(REDIS, "")
    }

    pub fn start_with(program: &str, options: &str) -> Self {
        let (port, dir, mut command) =
            (free_port(), TempDir::new().unwrap(), Command::new(program));
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
        command.args(options.split_whitespace()).current_dir(&dir).stdout(Stdio::null());
        let mut redis = Self { port, command, process: None, _dir: dir };
        redis.restart();
        redis
    }

    /// Three primaries, each with a third of the slots.
    pub fn cluster(program: &str) -> [Self; 3] {
        let nodes = [(); 3].map(|()| Self::cluster_node(program));
        Self::join(&nodes, &THIRDS);
        nodes
    }

    /// Makes one cluster of `nodes`. Each gets one of `slots`, for as long as those last.
    pub fn join(nodes: &[Self], slots: &[RangeInclusive<u16>]) {
        for (node, slots) in nodes.iter().zip(slots) {
            node.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {} {}", slots.start(), slots.end()));
        }
        nodes[1..].iter().for_each(|node| node.meet(&nodes[0]));
        let assigned: usize = slots.iter().map(ExactSizeIterator::len).sum();
        let ready = format!("cluster_state:ok\r\ncluster_slots_assigned:{assigned}");
        nodes.iter().for_each(|node| node.wait_for("CLUSTER INFO", &ready));
    }

    /// A node with no slots. Its own stay up when another node's are down.
    pub fn cluster_node(program: &str) -> Self {
        Self::cluster_node_with(program, "")
    }

    pub fn cluster_node_with(program: &str, options: &str) -> Self {
        let options = format!(
            "--cluster-enabled yes --cluster-port {} --cluster-node-timeout 5000 \
             --cluster-require-full-coverage no --repl-diskless-sync-delay 0 {options}",
            free_port()
        );
        Self::start_with(program, &options)
    }

    pub fn meet(&self, other: &Self) {
        let (_, bus): (String, u16) = other.run("CONFIG GET cluster-port");
        self.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", other.port));
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs a command whose words are separated by spaces.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    fn try_run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let words = Vec::from_iter(command.split(' '));
        redis::Cmd::new().arg(words).query(&mut Client::open(self.url())?.get_connection()?)
    }

    /// Waits until the answer to `command`, or its error, contains `text`.
    #[expect(clippy::disallowed_methods, reason = "it waits for another process")]
    pub fn wait_for(&self, command: &str, text: &str) {
        for _ in 0..3_000 {
            if self.try_run(command).unwrap_or_else(|error| error.to_string()).contains(text) {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("{command} never said {text}");
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.kill();
        let child = self.command.spawn();
        self.process =
            Some(Process(child.unwrap_or_else(|error| panic!("{:?}: {error}", self.command))));
        self.wait_for("PING", "PONG");
    }

    pub fn freeze(&self) {
        self.process.as_ref().unwrap().freeze();
    }

    pub fn thaw(&self) {
        self.process.as_ref().unwrap().thaw();
    }
}
