//! Many accounts at once, with the config of `init`, in a process that is capped at 1 GiB.

use futures_util::{StreamExt, future::join_all};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::*;

const ACCOUNTS: usize = 40;

async fn capped_proxy() -> Program {
    let sink = async |body: axum::body::Body| body.into_data_stream().count().await.to_string();
    under_ulimit(&format!("-d {}", 1 << 20), &stock_config(""), Router::new().fallback(sink)).await
}

/// Sends each of the accounts' uploads. `start` is the start of a chunked body that never ends.
async fn stall(proxy: &Program, encoding: &str, start: &[u8]) -> Vec<TcpStream> {
    let upload = async |n| {
        let framing = format!("content-encoding: {encoding}\r\ntransfer-encoding: chunked");
        let head = wire::head(UPLOAD, &format!("did:plc:{encoding}{n}"), "", 0);
        let head = head.replace("content-length: 0", &framing) + &format!("{:x}\r\n", start.len());
        let mut stream = wire::send(&proxy.url, &[head.as_bytes()]).await;
        stream.write_all(start).await.unwrap();
        stream
    };
    join_all((0..ACCOUNTS).map(upload)).await
}

async fn small_writes_pass(proxy: &Program, encodings: &[&str]) {
    let (start, mut ticks) = (Instant::now(), pace(10));
    while start.elapsed() < length() {
        ticks.tick().await;
        for encoding in encodings {
            let batch = wire::encode(encoding, br#"{"writes":[{}]}"#);
            let write = post(proxy, APPLY, ALICE).header("content-encoding", *encoding);
            assert_eq!(json_of(write.body(batch)).await.0, 200);
        }
    }
    let peak = memory(proxy, "VmHWM") / MIB;
    println!("peak memory: {peak} MiB");
    assert!(peak < 400, "{peak} MiB");
}

#[tokio::test]
async fn forty_accounts_that_send_a_few_bytes_of_brotli_take_under_400_mib() {
    let proxy = capped_proxy().await;
    let mut giants = Vec::new();
    for n in 0..ACCOUNTS {
        let len = wire::BROTLI_GIANT.len();
        let head = wire::head(UPLOAD, &format!("did:plc:{n}"), "content-encoding: br\r\n", len);
        giants.push(wire::send(&proxy.url, &[head.as_bytes(), wire::BROTLI_GIANT]).await);
    }
    small_writes_pass(&proxy, &["identity", "gzip"]).await;
}

#[tokio::test]
async fn forty_accounts_that_stall_large_bodies_take_under_400_mib() {
    let proxy = capped_proxy().await;
    let _plain = stall(&proxy, "identity", &vec![0; 12 << 20]).await;
    assert!(memory(&proxy, "VmHWM") > 100 * MIB);
    // It is too long for a small body, and fills the largest window.
    let _brotli = stall(&proxy, "br", &[wire::BROTLI_GIANT, &[0; 70_000]].concat()).await;
    small_writes_pass(&proxy, &["identity", "gzip", "br"]).await;
}
