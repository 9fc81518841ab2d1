//! What the journal adds to the CPU of a write, and how long a start, the status page and a replay
//! take when it is large. Needs Linux, and 1 GB of disk.

#[path = "../../tests/e2e/harness/journal.rs"]
mod past;

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use tempfile::TempDir;
use tokio::runtime::{self, Runtime};

use self::past::{HOUR, PastCalls, SECOND};
use crate::{
    harness::{compare, figure, medians, nanos, release_program, report},
    proxy::{Server, WRITES_PER_ROUND, micros_a_write, stand_in},
};

const ROUNDS: usize = 15;
const ACCOUNTS: i64 = 2_000;
/// Every kind of limit. The shared bucket is far too small, so that a replay has work to do.
const LIMITS: &str = "
buckets.records = { unit = 'bytes', routes = ['createRecord'], per_hour = '64 MiB', burst = '8 MiB' }
buckets.relay = { shared = true, unit = 'calls', per_hour = 750, burst = 1_500 }
windows.daily = { unit = 'ops', limit = 10_000, period = '1d' }
proxy = { state_dir = '.', admin_listen = '127.0.0.1:0' }
";

pub fn run() {
    let program = release_program();
    let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.expect("a runtime");
    let pds = runtime.block_on(stand_in());
    cpu(&program, &runtime, pds);
    for calls in [1_000_000, 10_000_000] {
        large(&program, pds, calls);
    }
}

fn cpu(program: &Path, runtime: &Runtime, pds: SocketAddr) {
    let dirs = [(); 2].map(|()| TempDir::new().expect("a temporary folder"));
    let with = Server::ours(program, dirs[0].path(), pds, "proxy.state_dir = '.'");
    let without = Server::ours(program, dirs[1].path(), pds, "");
    // The journal writes up to a second late, so its CPU is read over the whole run.
    let before = [&with, &without].map(Server::cpu_nanos);
    let [_, micros] = medians(
        ROUNDS,
        [&mut || micros_a_write(runtime, &with), &mut || micros_a_write(runtime, &without)],
    );
    runtime.block_on(async { tokio::time::sleep(std::time::Duration::from_secs(2)).await });
    let ratio = (with.cpu_nanos() - before[0]) as f64 / (without.cpu_nanos() - before[1]) as f64;
    let written = replay(program, dirs[0].path())["calls"].as_u64();
    assert_eq!(written, Some((ROUNDS * WRITES_PER_ROUND) as u64), "the journal has every write");
    let work = "the proxy's CPU for a write, with the journal";
    compare(work, "µs", micros * ratio, ("without it", micros), 1.1);
}

/// All of the calls are of the last day, which is the most work for the page.
fn large(program: &Path, pds: SocketAddr, calls: i64) {
    let dir = TempDir::new().expect("a temporary folder");
    let past = PastCalls::new(dir.path());
    let dids = Vec::from_iter((0..ACCOUNTS).map(|n| format!("did:plc:{n:024}")));
    dids.iter().for_each(|did| past.name(did, "bot.example.com"));
    for n in (0..calls).rev() {
        let (ago, did) = (n * (23 * HOUR / calls), &dids[(n * 7 % ACCOUNTS) as usize]);
        match n % 23 {
            0 => past.refuse(ago, did, "ops", SECOND),
            _ => past.admit(ago, did, "createRecord", 1, 400),
        }
    }
    drop(past);
    let bytes = fs::metadata(dir.path().join("journal.sqlite")).expect("it was written").len();
    let of_size = format!("{} million calls in the journal", calls / 1_000_000);
    report(&format!("the file, with {of_size}"), format!("{} MB", figure(bytes as f64 / 1e6)), "");

    let mut server = None;
    let start = nanos(|| server = Some(Server::ours(program, dir.path(), pds, LIMITS)));
    let admin = server.as_ref().and_then(|server| server.admin).expect("it has an admin listener");
    // Like a metered write, the page waits until the journal is read.
    let restore = nanos(|| load_page(admin, "/"));
    let pages = ["/".into(), format!("/account?q={}", dids[0])]
        .map(|path| (0..5).map(|_| nanos(|| load_page(admin, &path))).fold(0.0, f64::max));
    let replay = nanos(|| assert_eq!(replay(program, dir.path())["calls"], calls));
    for (work, nanos, goal) in [
        ("a start, until reads pass", start, 1),
        ("a start, until writes pass", start + restore, 5),
        ("the slowest of 5 status pages", pages[0], 1),
        ("the slowest of 5 account pages", pages[1], 1),
        ("a replay", replay, 10),
    ] {
        let (work, millis) = (format!("{work}, with {of_size}"), nanos / 1e6);
        match calls {
            1_000_000 => compare(&work, "ms", millis, ("the goal", f64::from(goal) * 1e3), 1.0),
            _ => report(&work, format!("{} ms", figure(millis)), ""),
        }
    }
}

fn replay(program: &Path, dir: &Path) -> serde_json::Value {
    let replay =
        Command::new(program).args(["replay", "didbot.toml", "--json"]).current_dir(dir).output();
    serde_json::from_slice(&replay.expect("it runs").stdout).expect("it prints a report")
}

fn load_page(admin: SocketAddr, path: &str) {
    let (mut stream, mut page) = (TcpStream::connect(admin).expect("it listens"), String::new());
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())
        .expect("it reads");
    stream.read_to_string(&mut page).expect("it answers");
    assert!(page.contains("bot.example.com"));
}
