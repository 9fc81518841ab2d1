//! The proxy's CPU for a write, token check included, beside nginx's `limit_req`; its memory
//! while a large upload streams through; and its latency under strain. Needs Linux and `nginx`.

mod caller;
mod neighbour;
mod server;

use std::net::SocketAddr;

use axum::body::Body;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use tokio::{
    net::TcpListener,
    runtime::{self, Runtime},
};

use self::caller::{Caller, request};
pub use self::server::Server;
use crate::harness::{compare, figure, medians, release_program, report};

const ROUNDS: usize = 9;
const CONNECTIONS: usize = 32;
const WRITES_PER_CONNECTION: usize = 1_000;
pub const WRITES_PER_ROUND: usize = CONNECTIONS * WRITES_PER_CONNECTION;
const RECORD: &[u8] = &[b' '; 300];
const UPLOAD_BYTES: usize = 50 << 20;
const SECRET: &str = "the secret of a stand-in PDS";
const ANSWER: &str = r#"{"uri":"at://did:plc:ewvi7nxzyoun6zhxrhs64oiz/app.bsky.feed.post/3k"}"#;
/// What a record's write meets under the config from `init`, with figures that admit the whole run.
const LIMITS_OF_A_PDS: &str = "meter.hold = '30s'
    calls = { per_second = 100_000, in_flight = 64 }
    buckets.records = { unit = 'bytes', per_hour = '1 GiB', burst = '1 GiB' }
    buckets.relay = { shared = true, unit = 'calls', per_hour = 9_000_000, burst = 9_000_000 }
    buckets.second = { shared = true, unit = 'calls', per_hour = 900_000_000, burst = 900_000 }
";

pub fn run() {
    let program = release_program();
    let runtime = runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let dir = tempfile::TempDir::new().expect("a temporary folder");
    let pds = runtime.block_on(stand_in());
    let ours = Server::ours(&program, dir.path(), pds, "");
    let nginx = runtime.block_on(Server::nginx(dir.path(), pds));

    let before = ours.peak_memory();
    runtime.block_on(send(ours.address, &request("uploadBlob", 0, "", &vec![0; UPLOAD_BYTES]), 1));
    let added = figure((ours.peak_memory() - before) as f64 / f64::from(1 << 20));
    report("the proxy's memory for a 50 MiB upload", format!("{added} MiB"), "");

    let with_more = Server::ours(&program, dir.path(), pds, LIMITS_OF_A_PDS);
    let runtime = &runtime;
    let mut rounds =
        [&ours, &nginx, &with_more].map(|server| move || micros_a_write(runtime, server));
    let [micros, peer, with_more] =
        medians(ROUNDS, rounds.each_mut().map(|round| round as &mut dyn FnMut() -> f64));
    let work = "the proxy's CPU for a write, token check included";
    compare(work, "µs", micros, ("nginx `limit_req`", peer), 1.25);
    report("the same, with a PDS's kinds of limit", format!("{} µs", figure(with_more)), "");

    runtime.block_on(neighbour::run(ours.address));
}

/// Runs one round of writes, and gives the server's CPU for each.
pub fn micros_a_write(runtime: &Runtime, server: &Server) -> f64 {
    let requests = Vec::from_iter((0..CONNECTIONS).map(|n| request("createRecord", n, "", RECORD)));
    let before = server.cpu_nanos();
    let callers =
        requests.iter().map(|request| send(server.address, request, WRITES_PER_CONNECTION));
    runtime.block_on(join_all(callers));
    (server.cpu_nanos() - before) as f64 / 1e3 / WRITES_PER_ROUND as f64
}

/// A PDS that reads each write and stores nothing.
pub async fn stand_in() -> SocketAddr {
    let app = axum::Router::new().fallback(async |mut body: Body| {
        while body.frame().await.is_some() {}
        ([("content-type", "application/json"), ("access-control-allow-origin", "*")], ANSWER)
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let address = listener.local_addr().expect("it is bound");
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// Sends `request` so many times on one connection. Each must reach the PDS.
async fn send(address: SocketAddr, request: &[u8], times: usize) {
    let mut caller = Caller::connect(address).await;
    for _ in 0..times {
        assert_eq!(caller.send(request).await, 200);
    }
}
