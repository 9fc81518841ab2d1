//! The capacity plan that `check` prints, against the real PDS's `sequencer.sqlite`.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;
use crate::harness::pds::Pds;

/// A record key of the greatest length. Keys that share no prefix make the longest proofs.
fn long_key(n: usize) -> String {
    let digest = Sha256::digest(n.to_le_bytes());
    String::from_iter(digest.iter().map(|byte| format!("{byte:02x}"))).repeat(8)
}

/// The JSON of 600 kB values: text, and the two kinds that grow most on their way into the log.
fn values() -> [(&'static str, Vec<u8>); 3] {
    let text = |byte| [&b"\""[..], &[byte; 600_000], b"\""].concat();
    let numbers = format!("[{}0]", format!("[{}0],", "5e9,".repeat(999)).repeat(150));
    [("text", text(b'a')), ("numbers", numbers.into()), ("text that is not UTF-8", text(0xff))]
}

/// A test has no hour, so the stock budget is cut down to a burst that does not refill. The plan
/// is linear in the budget.
#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_account_that_spends_its_whole_budget_adds_no_more_log_than_the_plan_says() {
    let config = stock_config(
        "writes = { ops_per_hour = 1, ops_burst = 30, bytes_per_hour = 1, bytes_burst = '2430 kB' }
         limits = { max_batch_writes = 3, max_blob_bytes = '1 MB' }
         routes.importRepo = { path = '/xrpc/com.atproto.repo.importRepo' }",
    );
    let (_, report) = check::run(&["check", "--json", "didbot.toml"], &config);
    let planned = report.parse::<Value>().unwrap()["plan"]["maxLogBytesInAnHour"].as_u64().unwrap();

    let pds = Pds::start(&[("ACCOUNTS", "1")]);
    let (account, mut keys) = (&pds.accounts[0], (0..).map(long_key));
    for _ in 0..3 {
        let create = |key| {
            json!({
                "$type": "com.atproto.repo.applyWrites#create",
                "collection": "com.example.note", "rkey": key, "value": {},
            })
        };
        let writes = Vec::from_iter(keys.by_ref().take(200).map(create));
        let batch = json!({ "repo": account.did, "writes": writes });
        assert_eq!(json_of(call(&pds.url, APPLY, account, &batch)).await.0, 200);
    }

    let mut most = 0;
    for (kind, large) in values() {
        let (proxy, before) = (Program::serve(&config, &pds.url), pds.log_bytes());
        for value in [&large[..], b"0"] {
            for key in keys.by_ref() {
                let start = format!(
                    r#"{{"repo":"{}","collection":"com.example.note","rkey":"{key}","record":{{"v":"#,
                    account.did
                );
                let write = call(&proxy.url, CREATE, account, &json!({}));
                match json_of(write.body([start.as_bytes(), value, b"}}"].concat())).await {
                    (200, _) => {}
                    (429, _) => break,
                    other => panic!("{kind}: {other:?}"),
                }
            }
        }
        let added = pds.log_bytes() - before;
        println!("{kind}: the log grew by {added} bytes, and the plan allows {planned}");
        most = most.max(added);
    }
    assert!((planned / 2..=planned).contains(&most), "{most} of {planned}");
}
