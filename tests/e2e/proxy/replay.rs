//! `didbot-meter replay`.

use serde_json::json;
use tempfile::TempDir;

use super::{
    journal::{BOB, NAMED_LIMITS, State, budgets, spend_some_of_everything, write},
    *,
};
use crate::harness::journal::{HOUR, PastCalls, SECOND};

pub fn report(config: &str) -> Value {
    let (code, output) = check::run(&["replay", "didbot.toml", "--json"], config);
    assert_eq!(code, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

fn on(dir: &TempDir, config: &str) -> String {
    format!("proxy.state_dir = {:?}\n{config}", dir.path())
}

#[tokio::test]
async fn the_live_config_gives_what_really_happened_and_the_live_proxy_is_left_alone() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    let before = spend_some_of_everything(&proxy).await;
    json_of(post(&proxy, APPLY, BOB).json(&json!({ "writes": [{}, {}, {}, {}] }))).await;
    json_of(post(&proxy, APPLY, BOB).body("malformed")).await;
    state.until_it_has("refusals", 3).await;

    let same = report(&state.config(10, NAMED_LIMITS));
    assert_eq!((&same["calls"], &same["accounts"]), (&json!(12), &json!(2)));
    assert_eq!(same["actual"], json!({ "refused": 2, "accounts": 2, "addresses": 0, "held": 0 }));
    for account in same["refused_accounts"].as_array().unwrap() {
        assert_eq!(account["replayed"]["by_limit"], account["actual"]["by_limit"]);
    }
    assert!(same["caveats"].to_string().contains("malformed"));

    let tighter = report(&state.config(10, &NAMED_LIMITS.replace("burst = 50", "burst = 1")));
    assert_eq!(tighter["refused_accounts"][0]["did"], ALICE);
    assert_eq!(
        tighter["refused_accounts"][0]["replayed"]["by_limit"],
        json!({ "InvalidRequest": 1 })
    );
    assert_eq!(budgets(&proxy).await, before);
}

#[tokio::test]
async fn a_flood_in_shadow_mode_is_replayed_call_for_call() {
    let state = State::new().await;
    let proxy = state.serve(10, "meter.mode = 'shadow'");
    assert_eq!(write(&proxy, ALICE, 400).await, [200; 400]);
    proxy.stop().await;
    let report = report(&state.config(250, "meter.mode = 'shadow'"));
    assert_eq!([&report["actual"]["refused"], &report["replayed"]["refused"]], [390, 150]);
}

#[test]
fn it_names_who_is_refused_by_which_limit_and_for_how_long() {
    let dir = TempDir::new().unwrap();
    let past = PastCalls::new(dir.path());
    for n in 0..5 {
        past.admit(HOUR - n * SECOND, ALICE, "applyWrites", 200, 9_000);
    }
    past.admit(SECOND, ALICE, "withdrawn", 1, 0);
    past.refuse(2 * SECOND, BOB, "daily", 90 * SECOND);
    past.name(ALICE, "alice.test\u{1b}[2J");
    drop(past);

    let config = on(&dir, "writes.ops_burst = 500");
    let alice = json!({
        "did": ALICE,
        "handle": "alice.test\u{1b}[2J",
        "calls": 6,
        "replayed": { "refused": 3, "by_limit": { "ops": 3 }, "longest_wait_ms": 98_000, "held": 0 },
        "actual": { "refused": 0, "by_limit": {}, "longest_wait_ms": null, "held": 0 },
    });
    assert_eq!(report(&config)["refused_accounts"][0], alice);

    let (_, text) = check::run(&["replay", "didbot.toml"], &config);
    for words in [
        "7 calls of 2 accounts",
        "didbot.toml would have refused 3 calls of 1 account.",
        r"did:plc:alice (alice.test\u{1b}[2J), 6 calls",
        "this config  3 refused (ops 3), longest wait 1m 38s",
        "really       1 refused (daily 1), longest wait 1m 30s",
        "[writes]\nops_burst = 996 # now 500\n",
        "How a refused client would have gone on",
        "whose route this config lacks",
    ] {
        assert!(text.contains(words), "{words:?} is not in:\n{text}");
    }
}

#[test]
fn the_smallest_budget_refuses_nobody_and_one_less_of_anything_does() {
    let dir = TempDir::new().unwrap();
    let past = PastCalls::new(dir.path());
    for n in 0..600_u32 {
        let did = [ALICE, ALICE, BOB, "did:plc:own", "did:plc:exempt"][(n * n / 7 % 5) as usize];
        let ago = 30 * HOUR - i64::from(n / 100) * 4 * HOUR - i64::from(n % 100) * SECOND / 7;
        past.admit(ago, did, "applyWrites", 1 + n * 37 % 200, 1 + n * 7_919 % 900_000);
    }
    drop(past);
    let base = "
        limits = { max_body_bytes = 900_000, max_blob_bytes = 900_000 }
        calls = { per_second = 1, burst = 2 }
        buckets.records = { unit = 'bytes', per_day = '50 MiB', burst = '1 MiB' }
        buckets.relay = { shared = true, unit = 'calls', per_hour = 20, burst = 10 }
        windows.daily = { unit = 'ops', limit = 500, period = '1d' }
        windows.batches = { limit = 2, period = '5s', routes = ['applyWrites'] }
        accounts.'did:plc:own'.ops_per_hour = 700
        accounts.'did:plc:exempt'.exempt = true";

    let needs = report(&on(&dir, base))["smallest_budget"].as_array().unwrap().clone();
    assert_eq!(needs.len(), 7 + 5, "{needs:#?}");
    let refused_with = |lowered: Option<&Value>| {
        let mut config: toml::Value = toml::from_str(&on(&dir, base)).unwrap();
        for need in &needs {
            let value = need["value"].as_i64().unwrap() - i64::from(Some(need) == lowered);
            let path =
                format!("{}.{}", need["section"].as_str().unwrap(), need["key"].as_str().unwrap());
            let key = path.split('.').fold(&mut config, |table, key| {
                let table = table.as_table_mut().unwrap();
                table.entry(key.trim_matches('"')).or_insert(toml::Table::new().into())
            });
            *key = value.into();
        }
        report(&toml::to_string(&config).unwrap())["replayed"]["refused"].as_u64().unwrap()
    };
    assert_eq!(refused_with(None), 0);
    for need in &needs {
        assert!(refused_with(Some(need)) > 0, "{need}");
    }
}

#[test]
fn a_call_whose_wait_is_within_hold_is_held_and_not_refused() {
    let dir = TempDir::new().unwrap();
    let past = PastCalls::new(dir.path());
    (0..1_200).for_each(|n| past.admit(HOUR - n, ALICE, "createRecord", 1, 300));
    (0..6).for_each(|n| past.admit(SECOND - n, BOB, "applyWrites", 200, 9_000));
    drop(past);
    let replayed = |hold| report(&on(&dir, hold))["replayed"].clone();
    let total = |refused, accounts, held| json!({ "refused": refused, "accounts": accounts, "addresses": 0, "held": held });
    assert_eq!(replayed(""), total(201, 2, 0));
    assert_eq!(replayed("meter.hold = '20s'"), total(1, 1, 200));
    assert_eq!(replayed("meter.hold = '200s'"), total(0, 0, 201));

    let (_, text) = check::run(&["replay", "didbot.toml"], &on(&dir, "meter.hold = '20s'"));
    assert!(text.contains("would have held 200 calls and refused 1 call of 1 account."), "{text}");
}

#[test]
fn a_call_that_was_held_is_replayed_from_when_it_came() {
    let dir = TempDir::new().unwrap();
    let past = PastCalls::new(dir.path());
    (0..5).for_each(|n| past.admit(HOUR - n, ALICE, "applyWrites", 200, 9_000));
    past.admit(HOUR - 5 * SECOND, BOB, "createRecord", 1, 300);
    past.admit(HOUR - 10 * SECOND, ALICE, "applyWrites", 10, 900);
    drop(past);
    let journal = rusqlite::Connection::open(dir.path().join("journal.sqlite")).unwrap();
    journal.execute("UPDATE calls SET held = ? WHERE ops = 10", [9 * SECOND]).unwrap();

    let same = report(&on(&dir, "meter.hold = '20s'"));
    assert!(same["actual"]["held"] == 1 && same["replayed"] == same["actual"], "{same}");
    let without_hold = report(&on(&dir, ""));
    assert_eq!(without_hold["refused_accounts"][0]["replayed"]["longest_wait_ms"], 9_000);
}

#[tokio::test]
async fn it_makes_no_file_so_it_works_in_a_folder_that_it_may_not_write() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    write(&proxy, ALICE, 3).await;
    proxy.stop().await;
    let names = || Vec::from_iter(state.dir().read_dir().unwrap().map(|file| file.unwrap().path()));
    let before = names();
    state.shell("chmod -R a-w .");
    assert_eq!((&report(&state.config(10, ""))["calls"], names()), (&json!(3), before));
    state.shell("chmod -R u+w .");
}

#[test]
fn it_says_why_it_cannot_run_and_touches_nothing() {
    let dir = TempDir::new().unwrap();
    let fails_with = |config: &str, words: &str| {
        let (code, output) = check::run(&["replay", "didbot.toml"], config);
        assert!(code == 1 && output.contains(words), "{output}");
    };
    fails_with("", "set proxy.state_dir in the config, or give --state-dir");
    fails_with(&on(&dir, "writes.ops_burst = 0"), "writes.ops_burst");
    fails_with(&on(&dir, ""), "there is no journal");
    std::fs::write(dir.path().join("journal.sqlite"), "junk".repeat(999)).unwrap();
    fails_with(&on(&dir, ""), "is damaged");
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
}
