//! Starting, logging and stopping.

use std::fs;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::*;
use crate::harness::{pds::Pds, program::SECRET};

/// Sends SIGTERM while a write of `body` is half sent, and checks that it is answered all the same.
async fn stop_during_a_write(mut proxy: Program, did: &str, head: &str, body: &[u8]) {
    let (first, rest) = body.split_at(body.len() / 2);
    let mut idle = wire::send(&proxy.url, &[]).await;
    let mut writing = wire::send(&proxy.url, &[head.as_bytes(), first]).await;
    until("the write is admitted", async || spent(&proxy, did).await.0 == 1).await;

    proxy.process.terminate();
    assert_eq!(idle.read(&mut [0]).await.unwrap(), 0);
    assert!(TcpStream::connect(("127.0.0.1", proxy.port())).await.is_err());

    writing.write_all(rest).await.unwrap();
    assert_eq!(wire::status(writing).await, Some(200));
    until("it exits", async || proxy.process.0.try_wait().unwrap().is_some()).await;
    assert!(proxy.process.0.wait().unwrap().success());
}

#[tokio::test]
async fn sigterm_closes_idle_connections_and_finishes_the_request_in_flight() {
    let proxy = in_front_of(echo(), &frozen(10, "")).await;
    stop_during_a_write(proxy, ALICE, &wire::head(CREATE, ALICE, "", 2), b"{}").await;
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn writes_get_502_while_the_pds_is_down_work_when_it_is_back_and_survive_sigterm() {
    let (pds, proxy) = Pds::behind_proxy(&frozen(10, ""), &[("ACCOUNTS", "1")]);
    let (account, port) = (pds.accounts[0].clone(), pds.url.rsplit(':').next().unwrap().to_owned());
    let upload = |token: &str| {
        let request = client().post(format!("{}{UPLOAD}", proxy.url)).bearer_auth(token);
        json_of(request.header("content-type", "text/plain").body("blob"))
    };
    assert_eq!(upload(&account.access_jwt).await.0, 200);

    drop(pds);
    let (status, answer) = upload(&account.access_jwt).await;
    assert_eq!((status, answer["error"].as_str()), (502, Some("UpstreamFailure")));
    assert_eq!(spent(&proxy, &account.did).await, (1, 4));

    let pds = Pds::start(&[("PDS_PORT", &port)]);
    assert_eq!(upload(&pds.accounts[0].access_jwt).await.0, 200);

    let account = &pds.accounts[1];
    let head = wire::head(UPLOAD, &account.did, "content-type: text/plain\r\n", 4);
    let head = head.replace(&access_token(&account.did), &account.access_jwt);
    stop_during_a_write(proxy, &account.did, &head, b"blob").await;
}

#[tokio::test]
async fn neither_the_secret_nor_a_token_is_in_any_output_at_any_log_level() {
    let mut command = Program::command();
    command.env("RUST_LOG", "trace");
    let config = frozen(3, "proxy.admin_listen = '127.0.0.1:0'");
    let proxy = Program::serve_with(command, &config, &stand_in(echo()).await);

    let mut output = String::new();
    let forged =
        client().post(format!("{}{CREATE}", proxy.url)).bearer_auth(access_token(ALICE) + "A");
    let pages =
        ["/", "/health", "/metrics"].map(|path| client().get(format!("{}{path}", proxy.admin_url)));
    for request in (0..4).map(|_| post(&proxy, CREATE, ALICE)).chain([forged]).chain(pages) {
        output += &request.send().await.unwrap().text().await.unwrap();
    }
    output += &proxy.log();
    for args in [&["check"][..], &["check", "--json"], &["serve", "--help"]] {
        let run = Program::command().args(args).env("PDS_JWT_SECRET", SECRET).output().unwrap();
        output += str::from_utf8(&[run.stdout, run.stderr].concat()).unwrap();
    }

    assert!(proxy.log().contains(ALICE), "the refusal is logged: {}", proxy.log());
    assert!(!output.contains(SECRET) && !output.contains(&access_token(ALICE)), "{output}");
}

#[tokio::test]
async fn the_secret_may_come_from_a_file_however_it_is_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = format!("proxy.jwt_secret_file = '{}'", file.path().display());
    for (text, status) in [(format!("\u{feff}{SECRET}\r\n"), 200), ("another\n".into(), 400)] {
        fs::write(&file, text).unwrap();
        let proxy = in_front_of(echo(), &config).await;
        assert_eq!(json_of(post(&proxy, CREATE, ALICE).body("{}")).await.0, status);
    }
}

#[tokio::test]
async fn serve_warns_of_a_blob_limit_that_is_unset_or_not_the_pdss() {
    let upstream = stand_in(echo()).await;
    let log = |config: &str, limit: &str| {
        let mut command = Program::command();
        command.env("PDS_BLOB_UPLOAD_LIMIT", limit);
        Program::serve_with(command, config, &upstream).log()
    };
    let fitting = log(&stock_config(""), "52428800");
    assert!(!fitting.contains("max_blob_bytes") && fitting.contains("relay"), "{fitting}");
    assert!(log(&stock_config(""), "104857600").contains("PDS_BLOB_UPLOAD_LIMIT is 104857600"));
    assert!(log("", "").contains("limits.max_blob_bytes: unset"));
}

#[tokio::test]
async fn serve_warns_when_the_pds_tells_a_larger_blob_limit() {
    let proxy = in_front_of(echo(), &stock_config("limits.max_blob_bytes = 5_000_000")).await;
    let warning = "limits.max_blob_bytes: 5000000, but the PDS takes blobs of 52428800 bytes";
    until("it warns", async || proxy.log().contains(warning)).await;
}
