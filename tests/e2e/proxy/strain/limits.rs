//! Giants, and a proxy that runs out of file descriptors.

use futures_util::StreamExt;

use super::*;

#[tokio::test]
async fn a_small_body_that_holds_gigabytes_is_refused_in_little_memory() {
    let proxy = in_front_of(echo(), &frozen(10, "")).await;
    let gzip_giant = wire::encode("gzip", &[0; 1 << 20]).repeat(4_096);
    let before = proxy.memory("VmHWM");

    for (encoding, giant) in [("gzip", gzip_giant), ("br", wire::BROTLI_GIANT.into())] {
        assert_eq!(json_of(compressed(&proxy, ALICE, encoding, giant)).await.0, 413, "{encoding}");
    }
    assert!(proxy.memory("VmHWM") - before < 32 * MIB, "{before} to {}", proxy.memory("VmHWM"));
    let (ops, bytes) = spent(&proxy, ALICE).await;
    assert!(ops == 2 && bytes <= 2_000_000, "each pays for what came before it was cut off");
}

#[tokio::test]
async fn a_giant_blob_takes_no_more_than_the_blob_limit_and_a_window() {
    let proxy = in_front_of(echo(), &stock_config("")).await;
    let before = proxy.memory("VmHWM");
    let giant = post(&proxy, UPLOAD, ALICE).header("content-encoding", "br");
    assert_eq!(json_of(giant.body(wire::BROTLI_GIANT)).await.0, 413);
    assert!(proxy.memory("VmHWM") - before < 80 * MIB, "{before} to {}", proxy.memory("VmHWM"));
}

#[tokio::test]
async fn with_few_files_the_stalled_make_room_for_a_write() {
    let proxy = under_ulimit("-n 64", &frozen(10, ""), echo()).await;
    assert!(proxy.log().contains("only 64 files may be open"), "{}", proxy.log());

    let mut stalled = Vec::new();
    for _ in 0..64 {
        let head = "POST /login HTTP/1.1\r\nhost: pds\r\ncontent-length: 9\r\n\r\n";
        stalled.push(wire::send(&proxy.url, &[head.as_bytes()]).await);
    }
    assert_eq!(json_of(post(&proxy, CREATE, ALICE).body("{}")).await.0, 200);
}

#[tokio::test]
async fn shadow_mode_does_not_pour_a_giants_gigabytes_into_the_pds() {
    let (sender, mut poured) = tokio::sync::mpsc::unbounded_channel();
    let app = Router::new().fallback(async move |body: axum::body::Body| {
        let lengths =
            body.into_data_stream().map(|chunk| chunk.map_or(0, |data| data.len() as u64));
        sender.send(lengths.fold(0, async |sum, len| sum + len).await).unwrap();
    });
    let proxy = in_front_of(app, "meter.mode = 'shadow'").await;

    assert_eq!(json_of(compressed(&proxy, ALICE, "br", wire::BROTLI_GIANT.into())).await.0, 400);
    assert!((2 * MIB..=66 * MIB).contains(&poured.recv().await.unwrap()));
}
