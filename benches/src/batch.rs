//! Counting a 2 MiB batch, beside parsing it.

use std::hint::black_box;

use didbot_serve::write_meter::Budget;
use serde_json::{Value, json};

use crate::harness::{compare, medians, nanos};

/// Posts with ten links each, as many as fit in `bytes`.
fn batch(bytes: usize) -> Vec<u8> {
    let link = json!({
        "index": {"byteStart": 10, "byteEnd": 40},
        "features": [{"$type": "app.bsky.richtext.facet#link", "uri": "https://example.com/a/page"}],
    });
    let write = json!({
        "$type": "com.atproto.repo.applyWrites#create",
        "collection": "app.bsky.feed.post",
        "value": {"text": "Grüße, \"world\"! ".repeat(15), "facets": vec![link; 10], "langs": ["de"]},
    });
    let writes = vec![&write; bytes / (write.to_string().len() + 1)];
    json!({"repo": "did:plc:abc", "writes": writes}).to_string().into_bytes()
}

pub fn run() {
    let budget = Budget::builder().build().expect("a budget");
    let count = |body: &[u8]| {
        black_box(
            budget.price("POST", "/xrpc/com.atproto.repo.applyWrites", body).expect("a batch"),
        );
    };
    let parse = |body: &[u8]| drop(black_box(serde_json::from_slice::<Value>(body).expect("JSON")));
    let large = batch(2 << 20);

    let [ours, peer] =
        medians(21, [&mut || nanos(|| count(&large)), &mut || nanos(|| parse(&large))]);
    compare("counting a 2 MiB batch", "µs", ours / 1e3, ("`serde_json::Value`", peer / 1e3), 0.2);
}
