//! The manual's recipe for PyPI's `atproto`.

use std::{env, process::Command};

use serde_json::json;

use crate::harness::{
    pds::{Pds, json_printed_by},
    program::stock_config,
};

#[test]
fn the_manual_prints_the_recipe_that_is_tested() {
    assert!(
        include_str!("../../../docs/pacing.md").contains(include_str!("../../clients/paced.py"))
    );
}

#[test]
#[ignore = "needs the reference PDS, and python with tests/clients/requirements.txt"]
fn the_recipe_keeps_to_the_ops_bucket_and_waits_out_what_it_is_not_told() {
    let config = "writes = { ops_per_hour = 10_800, ops_burst = 3 }\nlimits.max_batch_writes = 3";
    let (pds, proxy) = Pds::behind_proxy(&stock_config(config), &[("ACCOUNTS", "1")]);
    let post = |budget_from: &str, posts: &str| {
        let python =
            env::var_os("DIDBOT_PYTHON").expect("DIDBOT_PYTHON names a python with atproto");
        json_printed_by(Command::new(python).args(["-B", "clients/pds_paced.py"]).envs([
            ("SERVER", &*proxy.url),
            ("BUDGET_FROM", budget_from),
            ("DID", &pds.accounts[0].did),
            ("PASSWORD", &pds.accounts[0].password),
            ("POSTS", posts),
        ]))
    };
    assert_eq!(post(&proxy.url, "12"), json!({"posts": 12, "refusals": 0}));

    // The PDS itself tells no budget.
    let seen = post(&pds.url, "12");
    assert_eq!(seen["posts"], 12);
    assert!((1..=9).contains(&seen["refusals"].as_u64().unwrap()), "{seen}");
}
