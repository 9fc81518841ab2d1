//! Scripts that know nothing of limits, through the proxy to the real PDS.

use std::{env, process::Command};

use serde_json::json;

use super::*;
use crate::harness::pds::{Pds, json_printed_by};

const POST: &str = "app.bsky.feed.post";

/// The config that `init` prints, with a smaller bucket for the relay.
fn config(per_hour: u32, burst: u32) -> String {
    let smaller = format!("per_hour = {per_hour}\nburst = {burst}");
    init::recommended("enforce").replace("per_hour = 750\nburst = 1_500", &smaller)
}

fn python_loop(proxy: &Program, account: &PdsAccount, posts: &str) -> Value {
    let mut python = Command::new(env::var_os("DIDBOT_PYTHON").expect("DIDBOT_PYTHON is not set"));
    python.arg("clients/plain_loop.py").env_clear().env("SERVER", &proxy.url).env("POSTS", posts);
    json_printed_by(python.env("DID", &account.did).env("PASSWORD", &account.password))
}

#[tokio::test]
#[ignore = "needs the PDS and Python"]
async fn a_plain_loop_that_would_be_refused_is_held_and_finishes() {
    let config = config(7_200, 8);
    let (pds, proxy) = Pds::behind_proxy(&config, &[]);
    let [alice, bob] = &pds.accounts[..] else { panic!() };
    assert_eq!(pds.run_script("plain-loop.mjs", &[("POSTS", "16")]), json!({ "posts": 16 }));
    assert_eq!(python_loop(&proxy, bob, "16"), json!({ "posts": 16, "gaveUp": false }));
    assert_eq!([pds.records(&alice.did, POST).await, pds.records(&bob.did, POST).await], [16, 16]);

    let metrics = client().get(format!("{}/metrics", proxy.admin_url)).send().await.unwrap();
    let metrics = metrics.text().await.unwrap();
    let mut held = metrics.lines().filter(|line| line.starts_with("didbot_held_total"));
    assert!(held.any(|line| !line.ends_with(" 0")), "{metrics}");
}

/// The bucket refills a post in 9 seconds, and httpx gives up after 5.
#[tokio::test]
#[ignore = "needs the PDS and Python"]
async fn a_post_whose_caller_gave_up_while_it_was_held_never_lands() {
    let (pds, proxy) = Pds::behind_proxy(&config(400, 4), &[("ACCOUNTS", "1")]);
    let account = &pds.accounts[0];
    let outcome = python_loop(&proxy, account, "20");
    assert_eq!(outcome["gaveUp"], true);

    // Held calls go in order, so this one lands after the other would have.
    assert_eq!(json_of(call(&proxy.url, CREATE, account, &note(account, "later"))).await.0, 200);
    assert_eq!(pds.records(&account.did, POST).await, outcome["posts"]);
}
