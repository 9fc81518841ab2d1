//! The two proxies, as processes whose CPU and memory can be read. Each has a worker a core.

use std::{
    fs,
    io::{BufRead, BufReader},
    net,
    net::SocketAddr,
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpStream;

use super::SECRET;

/// Budgets that admit every write of the run, but for the hostile neighbour's.
const CONFIG: &str = r#"
writes = { ops_burst = 100_000, bytes_burst = "1 GiB" }
limits.max_blob_bytes = "50 MiB"
accounts."did:plc:000000000000000000000999" = { ops_burst = 1_000, ops_per_hour = 1 }
"#;

pub struct Server {
    process: Child,
    pub address: SocketAddr,
    pub admin: Option<SocketAddr>,
}

impl Server {
    /// `more` is added to its config.
    pub fn ours(program: &Path, dir: &Path, pds: SocketAddr, more: &str) -> Self {
        fs::write(dir.join("didbot.toml"), [CONFIG, more].concat())
            .expect("the folder is writable");
        let mut process = Command::new(program)
            .args(["serve", "--config", "didbot.toml", "--listen", "127.0.0.1:0"])
            .arg(format!("--upstream=http://{pds}"))
            .envs([("PDS_JWT_SECRET", SECRET), ("RUST_LOG", "error")])
            .current_dir(dir)
            .stdout(Stdio::piped())
            .spawn()
            .expect("didbot-meter is built");
        let mut lines = BufReader::new(process.stdout.take().expect("it is piped")).lines();
        let mut address = || lines.next()?.ok()?.split_once("http://")?.1.parse().ok();
        let listening = address().expect("didbot-meter starts");
        let admin = more.contains("admin_listen").then(address).flatten();
        Self { process, address: listening, admin }
    }

    pub async fn nginx(dir: &Path, pds: SocketAddr) -> Self {
        let address = net::TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr());
        let address = address.expect("a free port");
        let config = include_str!("nginx.conf")
            .replace("@LISTEN@", &address.to_string())
            .replace("@PDS@", &pds.to_string());
        fs::write(dir.join("nginx.conf"), config).expect("the folder is writable");
        let args = ["-e", "stderr", "-p", ".", "-c", "nginx.conf"];
        let process = Command::new("nginx").args(args).current_dir(dir).spawn();
        let mut server = Self { process: process.expect("nginx is on PATH"), address, admin: None };
        while TcpStream::connect(address).await.is_err() {
            assert!(matches!(server.process.try_wait(), Ok(None)), "nginx did not start");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        server
    }

    /// Of all its threads, and of its children's.
    pub fn cpu_nanos(&self) -> u64 {
        let pid = self.process.id().to_string();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let children = children.expect("/proc lists children");
        let pids = children.split_whitespace().chain([&*pid]);
        let threads =
            pids.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).expect("it runs"));
        threads.flatten().map(|thread| first_number(&thread.path().join("schedstat"), "")).sum()
    }

    pub fn peak_memory(&self) -> u64 {
        first_number(format!("/proc/{}/status", self.process.id()).as_ref(), "VmHWM:") << 10
    }
}

fn first_number(file: &Path, after: &str) -> u64 {
    let read = || {
        fs::read_to_string(file).ok()?.split_once(after)?.1.split_whitespace().next()?.parse().ok()
    };
    read().unwrap_or_else(|| panic!("no number in {}", file.display()))
}

impl Drop for Server {
    fn drop(&mut self) {
        // Not SIGKILL, which would leave nginx's workers running.
        kill_process(Pid::from_child(&self.process), Signal::TERM).ok();
        self.process.wait().ok();
    }
}
