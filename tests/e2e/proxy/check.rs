//! `check`, `init` and the command line.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::program::{Program, SECRET};

const BAD: &str = r#"
writes = { ops_per_hour = 0, ops_burst = 199, bytes_burst = "1 MiB" }
proxy.upstream = "https://pds.example"
"#;

/// The exit code and all that was printed, with `config` saved as `didbot.toml`.
pub fn run(args: &[&str], config: &str) -> (i32, String) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("didbot.toml"), config).unwrap();
    let output = Program::command().args(args).current_dir(&dir).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
fn assert_says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "{phrase:?} is not in:\n{output}");
    }
}

#[test]
fn check_gives_the_capacity_plan_of_the_defaults() {
    let (code, output) = run(&["check"], "");
    assert_eq!(code, 0);
    assert_says(
        &output,
        &[
            "at most 4,600 ops and 72 MiB",
            "4.5 MiB, 0.2% of the log's budget",
            "in 12.1 days, or 9.5 days",
            "full in 16.7 minutes",
            "2 MiB, once every 112.5 seconds",
        ],
    );
    let (_, output) = run(&["check", "didbot.toml"], "writes.ops_per_hour = 360_000");
    assert_says(&output, &["351.6 MiB an hour"]);
}

#[test]
fn check_gives_all_of_a_bad_files_findings_at_once() {
    let keys = ["proxy.upstream", "writes.ops_per_hour", "writes.ops_burst", "writes.bytes_burst"];
    let (code, output) = run(&["check", "didbot.toml"], BAD);
    assert_eq!(code, 1);
    assert_says(&output, &keys);

    let (code, output) = run(&["check", "didbot.toml", "--json"], BAD);
    let report: Value = serde_json::from_str(&output).unwrap();
    let found: Vec<_> =
        report["errors"].as_array().unwrap().iter().map(|error| &error["key"]).collect();
    assert_eq!((code, &report["ok"]), (1, &json!(false)));
    assert_eq!(found, keys);
}

#[test]
fn check_warns_of_an_unreasonable_value_and_still_passes() {
    let (code, output) = run(&["check", "--json", "didbot.toml"], "writes.ops_per_hour = 5");
    let report: Value = serde_json::from_str(&output).unwrap();
    assert_eq!((code, &report["warnings"][0]["key"]), (0, &json!("writes.ops_per_hour")));
    assert_eq!(report["settings"]["writes"]["ops_burst"], 1_000);
    assert_eq!(report["plan"]["maxOpsInAnHour"], 1_005);
}

#[test]
fn check_shows_every_kind_of_setting() {
    let config = r#"
        accounts = { "did:plc:ours".exempt = true, "did:plc:big".ops_burst = 50_000 }
        calls = { per_second = 100, scope = "line" }
        routes.send = { path = "/channels/{channel}/lines", max_bytes = "64 KiB" }
        windows.lines = { limit = 5, scope = "channel", routes = ["send"] }
    "#;
    assert_says(
        &run(&["check", "didbot.toml"], config).1,
        &[
            "did:plc:ours  exempt",
            "3,600 an hour, in bursts of 50,000",
            "100 for each line",
            "POST /channels/{channel}/lines: 1 op and up to 64 KiB",
            "5 in 1s for each channel, spent by send",
        ],
    );
}

#[test]
fn what_init_prints_passes_check_without_a_warning_however_it_is_saved() {
    let (_, stock) = run(&["init"], "");
    assert_eq!(stock, include_str!("../../../config/pds.toml"));
    let (code, output) = run(&["check", "didbot.toml"], &stock);
    assert!(code == 0 && !output.contains("Warnings"), "{output}");

    let from_notepad = format!("\u{feff}{}", stock.replace('\n', "\r\n"));
    assert_eq!(run(&["check", "didbot.toml"], &from_notepad), (0, output));
}

#[test]
fn a_file_that_cannot_be_read_exits_with_1_and_a_wrong_command_line_with_2() {
    let (code, output) = run(&["check", "missing.toml"], "");
    assert!(code == 1 && output.contains("missing.toml"), "{output}");
    let (code, output) = run(&["check", "didbot.toml", "--json"], "[writes]\nops_brust = 1");
    assert!(code == 1 && output.contains("line 2"), "{output}");

    for args in [&[][..], &["check", "--jsno"], &["serve", "--listen", "nowhere"]] {
        assert_eq!(run(args, "").0, 2, "{args:?}");
    }
    let (code, output) = run(&["--version"], "");
    assert!(code == 0 && output.starts_with("didbot-meter 0."), "{output}");
}

#[test]
fn serve_refuses_to_start_without_a_secret_or_in_front_of_itself() {
    let (code, output) = run(&["serve", "--listen", "127.0.0.1:0"], "");
    assert!(code == 1 && output.contains("PDS_JWT_SECRET"), "{output}");

    let (code, output) = run(&["check", "didbot.toml"], "proxy.upstream = 'http://localhost:3001'");
    assert!(code == 1 && output.contains("the proxy itself"), "{output}");
}

#[test]
fn a_secret_in_the_wrong_place_is_not_printed() {
    for line in ["jwt_secret_env = '$'", "jwt_secret = '$'", "upstream = 'http://admin:$@pds'"] {
        let config = format!("[proxy]\n{}", line.replace('$', SECRET));
        for args in [&["check", "didbot.toml"][..], &["check", "didbot.toml", "--json"]] {
            let (code, output) = run(args, &config);
            assert!(code == 1 && !output.contains(SECRET), "{output}");
        }
    }
}

fn report(config: &str) -> Value {
    let (code, output) = run(&["check", "didbot.toml", "--json"], config);
    assert_eq!(code, 0, "{output}");
    output.parse().unwrap()
}

/// Each warning as `key: message`, a line each.
fn warnings(config: &str) -> String {
    let line = |warning: &Value| {
        let [key, message] = ["key", "message"].map(|field| warning[field].as_str().unwrap());
        format!("{key}: {message}\n")
    };
    report(config)["warnings"].as_array().unwrap().iter().map(line).collect()
}

/// Asserts that `new` has all that `old` has.
fn assert_keeps(old: &Value, new: &Value, place: &str) {
    match old.as_object() {
        Some(keys) if !keys.is_empty() => {
            keys.iter()
                .for_each(|(key, old)| assert_keeps(old, &new[key], &format!("{place}.{key}")));
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

/// Beside each file is what `check --json` of version 0.1 printed for it, less the warnings.
#[test]
fn a_config_of_the_first_release_gives_the_same_settings_and_plan() {
    for name in ["didbot", "pds", "chat", "chat-people", "every-key"] {
        let read = |kind| fs::read_to_string(format!("fixtures/config-0.1/{name}.{kind}")).unwrap();
        assert_keeps(&read("json").parse().unwrap(), &report(&read("toml")), name);
    }
}

#[test]
fn check_reads_our_sections_inside_an_apps_own_file() {
    let check = |section, file: &str| run(&["check", "didbot.toml", "--section", section], file);
    let nested = "port = 80\n[writes]\nours = true\n[services.meter.writes]\nops_burst = 777\n";
    let flat = "port = 80\n[database]\nurl = 'x'\n[writes]\nops_burst = 777\n";
    for (section, file) in [("services.meter", nested), (".", flat)] {
        let (code, output) = check(section, file);
        assert!(code == 0 && output.contains("in bursts of 777"), "{output}");
        let (code, output) = check(section, &file.replace("burst", "brust"));
        assert!(code == 1 && output.contains("line 5: writes.ops_brust"), "{output}");
    }
    for (section, file) in [("didbot", nested), ("port", nested), (".", "port = 80")] {
        let (code, output) = check(section, file);
        assert!(code == 1 && output.contains(&format!("under {section:?}")), "{output}");
    }
}

const NAMED: &str = r#"
    routes.bulk = { path = "/bulk", batch = "/items", max_batch_writes = 500 }
    buckets.follows = { collections = ["app.bsky.graph.follow"], per_day = 400, burst = 50 }
    buckets.all = { shared = true, unit = "calls", weights.bulk = 3, per_hour = 750, burst = 1_500 }
    windows.daily = { unit = "bytes", limit = "1 GiB", period = "1d" }
    plans.new = { ops_burst = 300, windows.daily.limit = "1 MiB" }
    accounts."did:plc:abc".plan = "new"
"#;

#[test]
fn check_shows_named_limits_and_plans() {
    assert_says(
        &run(&["check", "didbot.toml"], NAMED).1,
        &[
            "POST /bulk: 1 op for each of up to 500 elements of \"/items\", and up to 2 MiB",
            "400 ops a day, in bursts of 50 ops for each account, spent by every route; only records in app",
            "1,500 for all accounts together, spent by every route; bulk counts 3",
            "1 GiB in 1day for each account",
            "did:plc:abc  plan new; ops 3,600 an hour, in bursts of 300;",
            "; daily 1 MiB in 1day",
            "applyWrites of over 50 ops in app.bsky.graph.follow",
        ],
    );
    let settings = report(NAMED)["settings"].take();
    assert_eq!(settings["plans"]["new"]["windows"]["daily"]["limit"], 1 << 20);
    assert_eq!(settings["accounts"]["did:plc:abc"]["plan"], "new");
    assert_eq!(settings["buckets"]["all"]["weights"], json!({"bulk": 3}));
}

#[test]
fn check_says_which_calls_are_too_large_ever_to_pass() {
    let found = report(NAMED)["tooLarge"].take();
    let found =
        found.as_array().unwrap().iter().map(|row| json!([row["key"], row["most"], row["routes"]]));
    let every = ["createRecord", "putRecord", "deleteRecord", "uploadBlob", "applyWrites", "bulk"];
    let expected = json!([
        ["buckets.follows.burst", 50, ["applyWrites"]],
        ["plans.new.ops_burst", 300, ["bulk"]],
        ["plans.new.windows.daily.limit", 1 << 20, every],
    ]);
    assert_eq!(Value::from_iter(found), expected);
    assert_eq!(
        (warnings(NAMED), report("[writes]")["tooLarge"].take()),
        (String::new(), json!([]))
    );

    let closed = warnings(&NAMED.replace("1_500", "2"));
    assert_says(&closed, &["buckets.all.burst: 2 is below the smallest call of bulk,"]);
}

#[test]
fn check_warns_of_a_limit_that_can_never_bind_and_of_none_that_can() {
    let free = "routes.free = { path = '/free', ops = 0 }\n";
    let daily = |limit| format!("windows.w = {{ unit = 'ops', period = '1d', limit = {limit} }}\n");
    let bucket = |name, keys| format!("buckets.{name} = {{ per_hour = 3_600, {keys} }}\n");
    for (config, why) in [
        (daily(87_400), "windows.w: it can never bind, as [writes] always refuses first"),
        (bucket("b", "burst = 1_000, scope = 'key'"), "buckets.b: it can never bind, as [writes]"),
        (
            bucket("a", "burst = 500") + &bucket("b", "burst = 500"),
            "buckets.b: it can never bind, as buckets.a",
        ),
        (daily(500) + &bucket("b", "burst = 500"), "buckets.b: it can never bind, as windows.w"),
        (bucket("b", "burst = 500, routes = ['free']") + free, "none of its routes has ops"),
        (
            bucket("b", "burst = 500, routes = ['uploadBlob'], collections = ['a.b.c']"),
            "has records",
        ),
    ] {
        let found = warnings(&config);
        assert!(found.contains(why) && found.lines().count() == 1, "{config}{found}");
    }
    for config in [
        daily(87_399),
        daily(87_400) + "plans.pro.ops_burst = 1_001",
        daily(90_000) + "plans.pro.ops_per_hour = 3_700\naccounts.a.ops_burst = 2_000",
        bucket("b", "burst = 999"),
        bucket("b", "burst = 1_000, shared = true, routes = ['putRecord']"),
        bucket("b", "burst = 1_000, unit = 'calls'") + free,
        bucket("b", "burst = 1_000, unit = 'calls', routes = ['putRecord'], weights.putRecord = 2"),
        bucket("a", "burst = 500, scope = 'key'") + &bucket("b", "burst = 600"),
    ] {
        assert_eq!(warnings(&config), "", "{config}");
    }
}

#[test]
fn check_says_how_an_apps_config_stands_to_the_relay() {
    let output = run(&["check"], "").1;
    assert_says(&output, &["4,600 an hour and 87,400 a day: past", "all accounts     no bound"]);

    let config = r#"
        routes.activate = { path = "/xrpc/com.atproto.server.activateAccount", ops = 3 }
        buckets.relay = { shared = true, unit = "calls", per_hour = 750, burst = 1_500, weights.activate = 3 }
    "#;
    for (old, new, standing, is_warned) in [
        ("", "", "2,250 an hour and 19,500 a day: past its limit for a second\n", false),
        ("750", "900", "2,400 an hour and 23,100 a day: past its limit for a second, a day", true),
        ("1_500", "2_000", "20,000 a day: past its limit for a second, an hour\n", true),
        ("activate = 3", "activate = 1", "6,750 an hour and 58,500 a day", true),
        (
            "weights",
            "routes = ['activate', 'putRecord'], weights",
            "no bound, as no shared bucket counts createRecord, deleteRecord, applyWrites,",
            false,
        ),
    ] {
        let output = run(&["check", "didbot.toml"], &config.replacen(old, new, 1)).1;
        assert_says(&output, &[standing, "deactivateAccount, updateHandle"]);
        assert_eq!(output.contains("Warnings"), is_warned, "{output}");
    }
    assert_eq!(report("meter.builtin_routes = false")["relay"], Value::Null);
}

#[test]
fn check_warns_of_each_way_in_which_the_proxy_could_pass_the_relays_limits() {
    let template = include_str!("../../../config/pds.toml");
    let within = json!({"inASecond": 45, "inAnHour": 2_250, "inADay": 19_500});
    assert_eq!(report(template)["relay"]["allAccounts"], within);
    for (old, new, why) in [
        ("per_hour = 750", "per_hour = 900", "23,100 a day: past its limit for a day"),
        ("burst = 1_500", "burst = 2_000", "past its limit for an hour"),
        ("burst = 20\n", "burst = 26\n", "past its limit for a second"),
        ("pageSignUp = 4", "pageSignUp = 1", "past its limit for a second, an hour, a day"),
        ("~api/update-handle", "~api/other", "no bound, as no shared bucket counts update-handle"),
        ("per_hour = 750", "per_hour = 750\ncounts = 'failures'", "an hour, a day"),
    ] {
        let found = warnings(&template.replace(old, new));
        assert!(found.contains(why) && found.lines().count() == 1, "{new}: {found}");
    }
    let raised = template.replace("relay_accounts = 100", "relay_accounts = 310");
    assert_eq!(warnings(&raised.replace("per_hour = 750", "per_hour = 900")), "");
}

#[test]
fn check_warns_of_a_plan_that_nobody_can_be_on() {
    let is_warned = |config: &str| warnings(config).contains("nobody is on it");
    let (plan, proxy) = ("plans.pro.ops_burst = 2_000\n", "proxy.keep = '1d'\n");
    let member = "accounts.'did:plc:a'.plan = 'pro'\n";
    assert!(is_warned(&[plan, proxy].concat()));
    assert!(is_warned(
        &[plan, proxy, member, "accounts.'did:plc:a'.until = 2020-01-01T00:00:00Z"].concat()
    ));
    assert!(!is_warned(&[plan, proxy, member].concat()));
    assert!(!is_warned(plan), "an app names plans in its code");

    let anonymous = "plans.anonymous.ops_burst = 200\n";
    assert!(is_warned(anonymous));
    assert!(!is_warned(&[anonymous, "routes.login = { path = '/a', payer = 'address' }"].concat()));
}

#[tokio::test]
async fn a_file_that_is_empty_or_cut_short_fails_check_a_start_and_a_reload() {
    let template = super::init::recommended("shadow");
    let proxy = super::in_front_of(super::echo(), &template).await;
    let cut = &template[..template.find("[buckets.records]").unwrap()];
    for (file, why) in [("", "is empty"), ("# a comment\n", "is empty"), (cut, "is cut short")] {
        for args in [
            &["check", "didbot.toml"][..],
            &["check", "didbot.toml", "--json"],
            &["serve", "--config", "didbot.toml"],
            &["reload", "--config", "didbot.toml"],
        ] {
            let (code, output) = run(args, file);
            assert!(code == 1 && output.contains(why), "{args:?}: {output}");
        }
        assert!(!proxy.reload(file).await);
    }
}

#[tokio::test]
async fn check_and_serve_warn_of_what_would_fail_in_silence() {
    let config = r#"
        accounts."bot.example.com".ops_burst = 500
        accounts."at://did:plc:abc".ops_burst = 500
        limits.body_timeout = "5M"
        routes.signUp.path = "/xrpc/com.atproto.server.createAccount"
        routes.like.path = "/xrpc/app.bsky.feed.like"
    "#;
    let fixes = [
        "accounts.\"bot.example.com\": the proxy knows accounts by DID",
        "accounts.\"at://did:plc:abc\": the proxy knows accounts by DID",
        "limits.body_timeout: a capital M means months; write m for minutes",
        "routes.signUp.path: \"com.atproto.server.createAccount\" is called without",
        "collections = [\"app.bsky.feed.like\"]",
    ];
    assert_says(&warnings(config), &fixes);

    // These are sound in a host that has the meter built in.
    let only_for_the_proxy = r#"
        accounts.alice.ops_burst = 500
        routes.unreached = {}
        routes.bare.path = "/app.bsky.actor.putPreferences"
        buckets.b = { per_hour = 9, burst = 200, scope = "key" }
    "#;
    let more_fixes = [
        "accounts.\"alice\": ",
        "routes.unreached.path: unset",
        "write \"/xrpc/app.bsky.actor.putPreferences\"",
        "buckets.b.scope: the proxy gives none",
    ];
    assert_eq!(warnings(only_for_the_proxy), "");
    assert_says(&warnings(&format!("{only_for_the_proxy}proxy.keep = '1d'")), &more_fixes);

    let pds = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream = format!("http://{}", pds.local_addr().unwrap());
    let proxy = Program::serve(&format!("{config}{only_for_the_proxy}"), &upstream);
    assert_says(&proxy.log(), &[&fixes[..], &more_fixes].concat());
    let sign_up =
        format!("http://127.0.0.1:{}/xrpc/com.atproto.server.createAccount", proxy.port());
    assert_eq!(reqwest::Client::new().post(sign_up).send().await.unwrap().status(), 401);
}

#[test]
fn the_sample_config_has_the_defaults_and_its_examples_pass() {
    let sample = include_str!("../../../config/didbot.toml");
    assert_eq!(report(sample), report("[writes]"));

    let is_setting = |line: &&str| line.starts_with('[') || line.contains(" = ");
    let lines =
        sample.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let report = report(&Vec::from_iter(lines).join("\n"));
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(report["settings"]["accounts"]["did:plc:abc"]["windows"]["daily"]["limit"], 1_000);
}
