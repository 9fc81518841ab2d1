//! Writes that `[meter] hold` keeps waiting in the proxy.

use std::sync::{Arc, Mutex};

use axum::body::Body;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::net::TcpStream;

use super::{journal::write, *};

/// An account's first write passes, and its next ones are held for minutes.
const SLOW: &str = "
    meter.hold = '1h'
    writes = { ops_per_hour = 10, ops_burst = 1 }
    limits = { max_batch_writes = 1, max_blob_bytes = 5_000_000 }
";

async fn send(proxy: &Program, did: &str, bytes: usize) -> TcpStream {
    let head = wire::head(UPLOAD, did, "", bytes);
    wire::send(&proxy.url, &[head.as_bytes(), &vec![b' '; bytes]]).await
}

/// Sends so many writes at once, and gives their statuses as they come.
async fn flood(
    proxy: &Program,
    accounts: usize,
    each: usize,
) -> FuturesUnordered<impl Future<Output = Option<u16>> + use<>> {
    let statuses = FuturesUnordered::new();
    for number in 0..accounts * each {
        let did = format!("did:plc:{}", number % accounts);
        statuses.push(wire::status(send(proxy, &did, 300).await));
    }
    statuses
}

#[tokio::test]
async fn a_write_whose_caller_gave_up_while_it_was_held_never_lands() {
    let landed = Arc::new(Mutex::new(Vec::new()));
    let note = {
        let landed = landed.clone();
        async move |body: Body| {
            let body = axum::body::to_bytes(body, usize::MAX).await;
            landed.lock().unwrap().extend(body.map(|body| body.len()));
        }
    };
    let config = SLOW.replace("ops_per_hour = 10", "ops_per_hour = 1_800");
    let proxy = in_front_of(Router::new().fallback(note), &config).await;

    let give_up = async |bytes| {
        let did = format!("did:plc:{bytes}");
        assert_eq!(wire::status(send(&proxy, &did, 1).await).await, Some(200));
        let held = send(&proxy, &did, bytes).await;
        sleep(Duration::from_millis(100)).await;
        drop(held);
        // This one is behind it in the queue.
        assert_eq!(wire::status(send(&proxy, &did, 1).await).await, Some(200));
    };
    futures_util::future::join_all([300, 60_000, 2_000_000].map(give_up)).await;
    assert_eq!(*landed.lock().unwrap(), [1; 6]);
}

#[tokio::test]
async fn held_writes_leave_room_outlast_a_reload_and_are_all_answered_at_sigterm() {
    let config = format!("{SLOW}proxy.max_connections = 16");
    let proxy = in_front_of(echo(), &config).await;
    let mut statuses = flood(&proxy, 10, 4).await;

    // Half of the connections are for held writes.
    let mut first = (&mut statuses).take(32).collect::<Vec<_>>().await;
    first.sort_unstable();
    assert_eq!(first, [[Some(200)].repeat(10), [Some(429)].repeat(22)].concat());
    assert!(proxy.reload(&config).await);
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);

    let (held, ()) = tokio::join!(statuses.collect::<Vec<_>>(), proxy.stop());
    assert_eq!(held, [Some(429); 8]);
}
