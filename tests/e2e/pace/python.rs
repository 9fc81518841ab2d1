//! `clients/python` under PyPI's `atproto`, against the reference PDS.

use std::{env, process::Command};

use serde_json::{Value, json};

use crate::harness::{
    pds::{Pds, json_printed_by},
    program::{Program, SECRET},
};

/// Runs a scenario of `pds_paced.py` against the server at `url`. `DIDBOT_PACE_PYTHON` may name the
/// folder of an installed package.
fn run(pds: &Pds, url: &str, scenario: &str) -> Value {
    let python = env::var_os("DIDBOT_PYTHON").expect("DIDBOT_PYTHON names a python with atproto");
    let package = env::var("DIDBOT_PACE_PYTHON").unwrap_or("../clients/python/src".into());
    let mut command = Command::new(python);
    command.args(["-B", "clients/pds_paced.py"]).args(scenario.split(' ')).envs([
        ("PYTHONPATH", &*package),
        ("SERVER", url),
        ("PASSWORD", &pds.accounts[0].password),
        ("PDS_JWT_SECRET", SECRET),
    ]);
    json_printed_by(&mut command)
}

fn behind_proxy(config: &str) -> (Pds, Program) {
    Pds::behind_proxy(&format!("limits.max_batch_writes = 1\n{config}"), &[("ACCOUNTS", "1")])
}

#[test]
#[ignore = "needs the reference PDS, and python with tests/clients/requirements.txt"]
fn threads_and_tasks_write_each_post_once_through_the_proxy() {
    let (pds, proxy) = behind_proxy("writes = { ops_per_hour = 18_000, ops_burst = 4 }");
    // Each of several first requests may be refused, since no answer has told the limit yet.
    for (scenario, most_refusals) in [("tasks 15 4", 4), ("threads 15 4", 4)] {
        let seen = run(&pds, &proxy.url, scenario);
        assert_eq!(seen["posts"], 15, "{scenario}");
        assert!(seen["refusals"].as_u64().unwrap() <= most_refusals, "{scenario}: {seen}");
    }
}

/// `DIDBOT_PYTHON_POSTS` sets how many are written.
#[test]
#[ignore = "needs the reference PDS, and python with tests/clients/requirements.txt"]
fn a_loop_is_never_refused_by_the_proxy_or_by_a_stock_pds() {
    let posts: u32 = env::var("DIDBOT_PYTHON_POSTS").map_or(20, |posts| posts.parse().unwrap());
    let seconds = |pds: &Pds, url: &str, kind: &str| {
        let seen = run(pds, url, &format!("{kind} {posts} 1"));
        assert_eq!((&seen["posts"], &seen["refusals"]), (&json!(posts), &json!(0)), "{kind}");
        seen["seconds"].as_f64().unwrap()
    };
    let stock = super::stock_pds::stock_pds();
    let plain = seconds(&stock, &stock.url, "unpaced");
    let (pds, proxy) = behind_proxy("writes = { ops_per_hour = 36_000, ops_burst = 10 }");
    let least = f64::from(posts - 10) / 10.0;
    for kind in ["threads", "tasks"] {
        let ratios =
            [seconds(&pds, &proxy.url, kind) / least, seconds(&stock, &stock.url, kind) / plain];
        println!("{kind}: {ratios:.2?} of the least time, through the proxy and to a stock PDS");
    }
}

#[test]
#[ignore = "needs the reference PDS, and python with tests/clients/requirements.txt"]
fn a_write_that_is_held_past_httpxs_five_seconds_lands() {
    let (pds, proxy) = behind_proxy(
        "writes = { ops_per_hour = 500, ops_burst = 1 }
         meter.hold = '20s'",
    );
    let seen = run(&pds, &proxy.url, "tasks 2 2");
    assert_eq!((&seen["posts"], &seen["refusals"]), (&json!(2), &json!(0)));
}

#[test]
#[ignore = "needs the reference PDS, and python with tests/clients/requirements.txt"]
fn a_write_lands_after_a_wait_that_outlives_its_token() {
    let (pds, proxy) = behind_proxy("writes = { ops_per_hour = 600, ops_burst = 1 }");
    let seen = run(&pds, &proxy.url, "expiring_token 3");
    assert_eq!((&seen["posts"], &seen["events"]), (&json!(2), &json!(["refresh"])));
}

#[test]
#[ignore = "needs the reference PDS, and python with tests/clients/requirements.txt"]
fn it_spends_a_stock_pdss_whole_hour_and_then_says_that_it_waits() {
    let pds = Pds::start(&[("PDS_RATE_LIMITS_ENABLED", "true"), ("ACCOUNTS", "1")]);
    let seen = run(&pds, &pds.url, "until_a_long_wait");
    assert_eq!((&seen["posts"], &seen["refusals"]), (&json!(66), &json!(0)));
    assert!(seen["warning"].as_str().unwrap().contains("createRecord waits 3"), "{seen}");
}
