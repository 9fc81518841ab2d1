//! How long one account's write takes while another strains the proxy, beside a quiet run.

use std::{convert::Infallible, future::pending, net::SocketAddr, time::Duration};

use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, sleep},
};

use super::{
    RECORD,
    caller::{Caller, request},
};
use crate::harness::report;

/// The account whose budget the proxy's config keeps small.
const HOSTILE: usize = 999;
const HOSTILE_CONNECTIONS: usize = 16;
const STALLED_BODIES: usize = 1_000;
const WRITES: usize = 200;
/// 4 GiB of zeros in 3 KiB, with brotli's largest window.
const GIANT: &[u8] = include_bytes!("../../../tests/e2e/proxy/zeros.br");

pub async fn run(proxy: SocketAddr) {
    let quiet = latency(proxy, pending()).await;
    let row = |strain: &str, latency: String| {
        let work = format!("a write's latency while another account {strain}");
        report(&work, latency, format!("quiet: {quiet}"));
    };
    let write = request("createRecord", HOSTILE, "", RECORD);

    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).expect("it is allowed");
    let mut stalled = Vec::new();
    for _ in 0..STALLED_BODIES {
        let mut caller = Caller::connect(proxy).await;
        caller.stream.write_all(&write[..write.len() - 1]).await.expect("it reads");
        stalled.push(caller);
    }
    row("stalls 1,000 bodies", latency(proxy, pending()).await);
    drop(stalled);

    row("floods", latency(proxy, flood(proxy, &write)).await);
    let giant = request("createRecord", HOSTILE, "content-encoding: br\r\n", GIANT);
    row("sends brotli giants", latency(proxy, flood(proxy, &giant)).await);
}

async fn flood(proxy: SocketAddr, request: &[u8]) -> Infallible {
    let connection = async |_| -> Infallible {
        let mut caller = Caller::connect(proxy).await;
        loop {
            assert!(matches!(caller.send(request).await, 413 | 429));
        }
    };
    join_all((0..HOSTILE_CONNECTIONS).map(connection)).await[0]
}

/// Each write has a new connection, so that all the workers are met.
async fn latency(proxy: SocketAddr, strain: impl Future<Output = Infallible>) -> String {
    let write = request("createRecord", 0, "", RECORD);
    let measure = async {
        let mut millis = Vec::new();
        for _ in 0..WRITES {
            sleep(Duration::from_millis(5)).await;
            let start = Instant::now();
            assert_eq!(Caller::connect(proxy).await.send(&write).await, 200);
            millis.push(start.elapsed().as_secs_f64() * 1e3);
        }
        millis.sort_by(f64::total_cmp);
        format!("median {:.2} ms, p99 {:.2} ms", millis[WRITES / 2], millis[WRITES * 99 / 100])
    };
    tokio::select! {
        latency = measure => latency,
        never = strain => match never {},
    }
}
