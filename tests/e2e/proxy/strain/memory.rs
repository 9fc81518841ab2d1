//! Many accounts at once, with the configs of `init`, in a process that is capped at 1 GiB.

use futures_util::{StreamExt, future::join_all};
use sha2::{Digest, Sha256};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::*;

const ACCOUNTS: usize = 40;

/// Each config, and the environment that it runs in. A limit of 300 MiB for a blob leaves room for
/// little else, so that config needs the variable of the manual's systemd unit.
fn setups() -> [(String, Option<(&'static str, &'static str)>); 3] {
    let of_unit = Some(("MALLOC_MMAP_THRESHOLD_", "65536"));
    let [enforced, shadow] = ["enforce", "shadow"].map(init::recommended);
    [(stock_config(""), None), (enforced, of_unit), (shadow, of_unit)]
}

async fn capped_proxy(config: &str, variable: Option<(&str, &str)>) -> Program {
    let sink = async |body: axum::body::Body| body.into_data_stream().count().await.to_string();
    let mut command = command_under_ulimit(&format!("-d {}", 1 << 20));
    command.envs(variable);
    Program::serve_with(command, config, &stand_in(Router::new().fallback(sink)).await)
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
    for (config, variable) in setups() {
        let proxy = capped_proxy(&config, variable).await;
        let mut giants = Vec::new();
        for n in 0..ACCOUNTS {
            let len = wire::BROTLI_GIANT.len();
            let head = wire::head(UPLOAD, &format!("did:plc:{n}"), "content-encoding: br\r\n", len);
            giants.push(wire::send(&proxy.url, &[head.as_bytes(), wire::BROTLI_GIANT]).await);
        }
        small_writes_pass(&proxy, &["identity", "gzip"]).await;
    }
}

#[tokio::test]
async fn forty_accounts_that_stall_large_bodies_take_under_400_mib() {
    for (config, variable) in setups() {
        let proxy = capped_proxy(&config, variable).await;
        let _plain = stall(&proxy, "identity", &vec![0; 12 << 20]).await;
        assert!(memory(&proxy, "VmHWM") > 100 * MIB);
        // It is too long for a small body, and fills the largest window.
        let _brotli = stall(&proxy, "br", &[wire::BROTLI_GIANT, &[0; 70_000]].concat()).await;
        small_writes_pass(&proxy, &["identity", "gzip", "br"]).await;
    }
}

/// No total refuses a small body, so these take memory in step with their number.
#[tokio::test]
async fn a_connection_that_stalls_a_small_body_takes_under_200_kib() {
    const CONNECTIONS: usize = 20 * ACCOUNTS;
    allow_many_sockets();
    let [_, (config, variable), _] = setups();
    let proxy = capped_proxy(&config, variable).await;
    let before = memory(&proxy, "VmHWM");

    let mut stalled = Vec::new();
    for n in 0..CONNECTIONS {
        let head = wire::head(APPLY, &format!("did:plc:{}", n % ACCOUNTS), "", 100_000);
        stalled.push(wire::send(&proxy.url, &[head.as_bytes(), &[b' '; 64 << 10]]).await);
    }
    small_writes_pass(&proxy, &["identity"]).await;
    let each = (memory(&proxy, "VmHWM") - before) as usize / CONNECTIONS / 1024;
    println!("{each} KiB for each connection");
    assert!((64..200).contains(&each), "{each} KiB");
}

#[tokio::test]
async fn an_account_that_stalls_large_brotli_bodies_leaves_a_decoder_for_another() {
    let proxy = in_front_of(echo(), &stock_config("")).await;
    let noise = (0..4_000_u32).flat_map(|n| Sha256::digest(n.to_le_bytes()));
    let large = wire::encode("br", &Vec::from_iter(noise));
    let head = |did| wire::head(UPLOAD, did, "content-encoding: br\r\n", large.len());

    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(wire::send(&proxy.url, &[head(ALICE).as_bytes(), &large[..100_000]]).await);
    }
    for _ in 0..3 {
        let upload = wire::send(&proxy.url, &[head("did:plc:bob").as_bytes(), &large]).await;
        assert_eq!(wire::status(upload).await, Some(200));
    }
}
