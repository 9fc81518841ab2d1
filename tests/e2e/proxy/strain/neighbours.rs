//! Whatever one account sends, another's writes are admitted, by a proxy whose memory is capped.

use std::{convert::Infallible, io::Write};

use futures_util::future::{join_all, pending};

use super::*;

const MALLORY: &str = "did:plc:mallory";

/// An allocation past the cap fails, and ends the proxy.
async fn capped_proxy() -> Program {
    let config = frozen(1_000, &format!("accounts.'{ALICE}'.ops_burst = 1_000_000"));
    let kibibytes = (192 + 8 * workers()) << 10;
    under_ulimit(&format!("-d {kibibytes}"), &config, echo()).await
}

/// Writes in turn a record, a batch and a compressed record, since each takes its own way.
async fn alice_writes_beside(proxy: &Program, strain: impl Future<Output = Infallible>) {
    let alice = async {
        let (start, mut ticks) = (Instant::now(), pace(10));
        while start.elapsed() < length() {
            ticks.tick().await;
            for write in [
                post(proxy, CREATE, ALICE).body("{}"),
                post(proxy, APPLY, ALICE).body(r#"{"writes":[{}]}"#),
                compressed(proxy, ALICE, "br", wire::encode("br", b"{}")),
            ] {
                assert_eq!(json_of(write).await.0, 200);
            }
        }
    };
    tokio::select! {
        () = alice => println!("peak memory: {} MiB", proxy.memory("VmHWM") / MIB),
        never = strain => match never {},
    }
}

/// The flood is `request`, refused over and over on 16 connections.
async fn alice_writes_beside_a_flood(proxy: &Program, request: RequestBuilder, refusals: &[u16]) {
    let send = async || json_of(request.try_clone().unwrap()).await.0;
    while send().await == 200 {}
    let flood = async || -> Infallible {
        loop {
            let status = send().await;
            assert!(refusals.contains(&status), "{status}");
        }
    };
    alice_writes_beside(proxy, async { join_all((0..16).map(|_| flood())).await[0] }).await;
}

#[tokio::test]
async fn a_flood_costs_another_account_no_write() {
    let proxy = capped_proxy().await;
    alice_writes_beside_a_flood(&proxy, post(&proxy, CREATE, MALLORY).body("{}"), &[429]).await;
    assert_eq!(spent(&proxy, MALLORY).await.0, 1_000);
}

#[tokio::test]
async fn compressed_giants_cost_another_account_no_write() {
    let proxy = capped_proxy().await;
    let giant = compressed(&proxy, MALLORY, "br", wire::BROTLI_GIANT.into());
    alice_writes_beside_a_flood(&proxy, giant, &[413, 429]).await;
}

#[tokio::test]
async fn a_thousand_stalled_bodies_cost_another_account_no_write() {
    allow_many_sockets();
    let proxy = capped_proxy().await;
    // As brotli, it fills a part of the largest window, and never ends.
    let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 2, 24);
    encoder.write_all(&[0; 200_000]).unwrap();
    encoder.flush().unwrap();

    let mut stalled = Vec::new();
    for (count, path, headers) in
        [(300, CREATE, "content-encoding: br\r\n"), (300, APPLY, ""), (400, CREATE, "")]
    {
        let head = wire::head(path, MALLORY, headers, 100_000);
        for _ in 0..count {
            stalled.push(wire::send(&proxy.url, &[head.as_bytes(), encoder.get_ref()]).await);
        }
    }
    until("all are read", async || spent(&proxy, MALLORY).await.0 == 400).await;
    alice_writes_beside(&proxy, pending()).await;
}
