//! Runs the lines that the manual prints for Caddy and nginx.

use super::*;
use crate::harness::{
    front::{Front, caddy, nginx},
    pds::{Pds, PdsAccount},
};

const MANUAL: &str = include_str!("../../../docs/pds.md");

/// The manual's code blocks in `language`.
pub fn manual_blocks(language: &str) -> Vec<String> {
    let blocks =
        MANUAL.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.map(String::from).collect()
}

fn blocks(language: &str, proxy: &Program) -> Vec<String> {
    let address = format!("127.0.0.1:{}", proxy.port());
    manual_blocks(language).iter().map(|block| block.replace("127.0.0.1:3001", &address)).collect()
}

/// Checks that the firehose, a large upload and a refusal of one all get through a front.
async fn try_front(Front { url, .. }: &Front, pds: &Pds, account: &PdsAccount) {
    let seen = pds.run_script("firehose.mjs", &[("PROXY", url)]);
    assert_eq!(seen["proxy"], seen["pds"]);

    for expected in [200, 200, 200, 429] {
        let upload = client().post(format!("{url}{UPLOAD}")).bearer_auth(&account.access_jwt);
        let (status, answer) =
            json_of(upload.header("content-type", "text/plain").body(vec![b'a'; 4 << 20])).await;
        assert_eq!(status, expected, "{answer}");
    }
}

#[tokio::test]
#[ignore = "needs the PDS, Caddy and nginx"]
async fn the_manuals_caddy_and_nginx_lines_work() {
    let (pds, proxy) = Pds::behind_proxy(&frozen(3, ""), &[("ACCOUNTS", "3")]);

    try_front(&caddy(&blocks("caddyfile", &proxy)[0]).await, &pds, &pds.accounts[0]).await;

    let [http, server] = &blocks("nginx", &proxy)[..] else { panic!() };
    try_front(&nginx(http, server).await, &pds, &pds.accounts[1]).await;

    // Without this line nginx speaks HTTP/1.0, for an upgrade too.
    let old = server.replace("proxy_http_version 1.1;", "");
    assert_ne!(&old, server);
    try_front(&nginx(http, &old).await, &pds, &pds.accounts[2]).await;
}

#[tokio::test]
#[ignore = "needs the PDS and Caddy"]
async fn with_the_recipe_for_reads_they_and_the_firehose_outlive_the_proxy() {
    let (pds, proxy) = Pds::behind_proxy(&frozen(3, ""), &[("ACCOUNTS", "1")]);
    let site = blocks("caddyfile", &proxy).concat().replace(" 10s", " 0s");
    let front = caddy(&site.replace("127.0.0.1:3000", &pds.url)).await;
    let account = &pds.accounts[0];
    for status in [200, 200, 200, 429] {
        assert_eq!(json_of(call(&front.url, CREATE, account, &note(account, "a"))).await.0, status);
    }

    drop(proxy);
    let seen = pds.run_script("firehose.mjs", &[("PROXY", &front.url)]);
    assert_eq!(seen["proxy"], seen["pds"]);
    for (line, status) in [
        ("GET /xrpc/com.atproto.server.describeServer", 200),
        ("OPTIONS /xrpc/com.atproto.repo.createRecord", 204),
        ("GET /.well-known/oauth-protected-resource", 200),
        ("POST /xrpc/com.atproto.repo.createRecord", 502),
        ("GET /xrpc/_budget", 502),
        ("GET /account/../xrpc/a", 502),
        ("GET /oauth/authorize", 502),
    ] {
        let request = format!("{line} HTTP/1.1\r\nhost: pds\r\n\r\n");
        let stream = wire::send(&front.url, &[request.as_bytes()]).await;
        assert_eq!(wire::status(stream).await, Some(status), "{line}");
    }
}

/// A proxy that takes blobs of 100 MB, at which alice has no ops left.
async fn spent_proxy() -> Program {
    let config = "writes = { ops_burst = 1, ops_per_hour = 1, bytes_burst = '100 MB' }
                  limits = { max_batch_writes = 1, max_blob_bytes = '100 MB' }";
    let proxy = in_front_of(echo(), config).await;
    assert_eq!(json_of(post(&proxy, CREATE, ALICE).body("{}")).await.0, 200);
    proxy
}

/// Sends the whole of each upload before it reads, as Python's clients do.
async fn refused_uploads_read_their_answers(url: &str) {
    let blob = vec![0; 95_000_000];
    let head = |headers| wire::head(UPLOAD, ALICE, headers, blob.len());
    for (head, status) in [
        (head(""), 429),
        (head("connection: close\r\n"), 429),
        (head("expect: 100-continue\r\n"), 429),
        (head("content-encoding: gzip\r\n"), 400),
        (head("").replace("Bearer ", "Bearer x"), 400),
    ] {
        println!("{url}: {head}");
        let stream = wire::send(url, &[head.as_bytes(), &blob]).await;
        assert_eq!(wire::status(stream).await, Some(status));
    }
}

#[tokio::test]
async fn a_refused_95_mb_upload_reads_its_answer() {
    refused_uploads_read_their_answers(&spent_proxy().await.url).await;
}

#[tokio::test]
#[ignore = "needs Caddy and nginx"]
async fn a_refused_95_mb_upload_reads_its_answer_behind_caddy_and_nginx() {
    let proxy = spent_proxy().await;
    refused_uploads_read_their_answers(&caddy(&blocks("caddyfile", &proxy)[0]).await.url).await;
    let [http, server] = &blocks("nginx", &proxy)[..] else { panic!() };
    refused_uploads_read_their_answers(&nginx(http, server).await.url).await;
}
