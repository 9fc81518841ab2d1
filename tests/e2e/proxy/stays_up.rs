//! Signals, stalled callers and a blocked log, none of which may become an outage.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use tokio::io::AsyncWriteExt;

use super::*;
use crate::harness::program::{Process, SECRET};

const LOGIN: &str = "POST /xrpc/com.atproto.server.createSession HTTP/1.1\r\nhost: pds\r\n";

async fn exit_of(process: &mut Process) -> bool {
    until("it exits", async || process.0.try_wait().unwrap().is_some()).await;
    process.0.wait().unwrap().success()
}

#[tokio::test]
async fn no_stalled_caller_holds_up_the_exit() {
    let app = echo()
        .route("/silent", get(std::future::pending::<()>))
        .route("/large", get(async || vec![0; 32 << 20]));
    let mut proxy = in_front_of(app, &frozen(10, "")).await;
    let mut stalled = Vec::new();
    for request in [
        LOGIN.into(),
        format!("{LOGIN}content-length: 100\r\n\r\n"),
        "GET /silent HTTP/1.1\r\nhost: pds\r\n\r\n".into(),
        "GET /large HTTP/1.1\r\nhost: pds\r\n\r\n".into(),
        wire::head(APPLY, ALICE, "", 100) + "{",
        wire::head(CREATE, ALICE, "content-encoding: br\r\n", 100),
        wire::head(CREATE, ALICE, "", 100) + "{",
    ] {
        stalled.push(wire::send(&proxy.url, &[request.as_bytes()]).await);
    }
    let login = format!("{LOGIN}content-length: 1000\r\n\r\n");
    let mut trickling = wire::send(&proxy.url, &[login.as_bytes()]).await;
    tokio::spawn(async move {
        while trickling.write_all(b" ").await.is_ok() {
            sleep(Duration::from_millis(100)).await;
        }
    });
    until("the write is admitted", async || spent(&proxy, ALICE).await.0 == 1).await;

    // Left alone, each of these would outlast the test's patience.
    proxy.process.terminate();
    assert!(exit_of(&mut proxy.process).await);
}

#[tokio::test]
async fn a_write_that_keeps_arriving_is_finished_after_sigterm() {
    let mut proxy = in_front_of(echo(), &frozen(10, "")).await;
    let mut slow = wire::send(&proxy.url, &[wire::head(UPLOAD, ALICE, "", 40).as_bytes()]).await;
    until("the write is admitted", async || spent(&proxy, ALICE).await.0 == 1).await;

    proxy.process.terminate();
    for _ in 0..40 {
        sleep(Duration::from_millis(100)).await;
        slow.write_all(b" ").await.unwrap();
    }
    assert_eq!(wire::status(slow).await, Some(200));
    assert!(exit_of(&mut proxy.process).await);
}

#[tokio::test]
async fn sighup_ends_neither_the_proxy_nor_a_write_in_flight() {
    let proxy = in_front_of(echo(), &frozen(10, "")).await;
    let mut write = wire::send(&proxy.url, &[wire::head(CREATE, ALICE, "", 2).as_bytes()]).await;
    until("the write is admitted", async || spent(&proxy, ALICE).await.0 == 1).await;

    let before = proxy.log();
    proxy.process.hang_up();
    until("the signal is logged", async || proxy.log() != before).await;
    write.write_all(b"{}").await.unwrap();
    assert_eq!(wire::status(write).await, Some(200));
    assert_eq!(json_of(post(&proxy, CREATE, ALICE).body("{}")).await.0, 200);
}

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_neither_requests_nor_the_exit() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "proxy = { listen = '127.0.0.1:0', admin_listen = '127.0.0.1:0' }")
        .unwrap();
    let mut command = Program::command();
    command.args(["serve", "--upstream", &stand_in(echo()).await, "--config"]).arg(config.path());
    command.env("PDS_JWT_SECRET", SECRET).env("RUST_LOG", "trace");
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut process = Process(child);
    let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
    let [url, admin] = [(); 2].map(|()| lines.next().unwrap().unwrap());
    let [url, admin] = [&url, &admin].map(|line| line.rsplit(' ').next().unwrap());

    let client = client();
    let has_dropped_none = async || {
        let metrics = client.get(format!("{admin}/metrics")).send().await.unwrap();
        metrics.text().await.unwrap().contains("didbot_proxy_dropped_log_lines_total 0\n")
    };
    assert!(has_dropped_none().await);
    // Each of these logs several lines.
    for _ in 0..2_500 {
        assert_eq!(client.get(url).send().await.unwrap().status(), 200);
    }
    until("dropped lines are counted", async || !has_dropped_none().await).await;

    process.terminate();
    assert!(exit_of(&mut process).await);
}
