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

/// A test has no hour, so the stock budget is cut down to a burst that does not refill. The plan
/// is linear in the budget.
#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_account_that_spends_its_whole_budget_adds_no_more_log_than_the_plan_says() {
    let config = stock_config(
        "writes = { ops_per_hour = 1, ops_burst = 60, bytes_per_hour = 1, bytes_burst = '4 MB' }
         limits = { max_batch_writes = 3, max_blob_bytes = '1 MB' }
         routes.importRepo = { path = '/xrpc/com.atproto.repo.importRepo' }",
    );
    let (_, report) = check::run(&["check", "--json", "didbot.toml"], &config);
    let planned = report.parse::<Value>().unwrap()["plan"]["maxLogBytesInAnHour"].as_u64().unwrap();

    let (pds, proxy) = Pds::behind_proxy(&config, &[("ACCOUNTS", "1")]);
    let account = &pds.accounts[0];
    for keys in Vec::from_iter((0..600).map(long_key)).chunks(200) {
        let create = |key| {
            json!({
                "$type": "com.atproto.repo.applyWrites#create",
                "collection": "com.example.note", "rkey": key, "value": {},
            })
        };
        let batch =
            json!({ "repo": account.did, "writes": Vec::from_iter(keys.iter().map(create)) });
        assert_eq!(json_of(call(&pds.url, APPLY, account, &batch)).await.0, 200);
    }

    let (before, mut keys) = (pds.log_bytes(), (600..).map(long_key));
    for text_bytes in [780_000, 0] {
        let mut record = note(account, &"a".repeat(text_bytes));
        loop {
            record["rkey"] = keys.next().into();
            match json_of(call(&proxy.url, CREATE, account, &record)).await {
                (200, _) => {}
                (429, _) => break,
                other => panic!("{other:?}"),
            }
        }
    }
    let added = pds.log_bytes() - before;
    println!("the log grew by {added} bytes, and the plan allows {planned}");
    assert!((planned / 2..=planned).contains(&added), "{added} of {planned}");
}
