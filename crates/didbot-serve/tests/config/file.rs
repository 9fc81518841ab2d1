//! Config files as people write them, and what startup says of them.

use didbot_serve::write_meter::config::{Config, Findings, Settings, WritesSection};

const CLEAN: &str = r#"
[writes]
ops_per_hour = 7200
bytes_burst = "16 MiB"

[limits]
body_timeout = "90s"

[meter]
mode = "shadow"

[accounts."did:plc:importer"]
ops_burst = 50000

[routes.send]
path = "/channels/{channel}/lines"

[windows.lines]
limit = 5
scope = "channel"
routes = ["send"]

[store]
url = "redis://:hunter2@127.0.0.1"
"#;

fn parse(toml: &str) -> Config {
    toml.parse().expect("well-formed TOML")
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let folder = tempfile::tempdir().expect("a folder");
    let path = folder.path().join("didbot.toml");
    std::fs::write(&path, bytes).expect("a file");
    Config::load(path).map_err(|error| error.to_string())
}

fn keys(findings: &Findings) -> Vec<&str> {
    findings.0.iter().map(|finding| &*finding.key).collect()
}

fn findings(toml: &str) -> Findings {
    let error = Settings::new(&parse(toml)).expect_err("a config that is refused");
    Findings(error.findings().to_vec())
}

#[test]
fn a_file_as_people_save_it_reads_as_the_clean_one() {
    for saved in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{}", CLEAN.trim()),
        CLEAN.replace(" = ", "\t=   ").replace('\n', "  \n\t"),
        CLEAN.replace("16 MiB", " 16mib "),
        CLEAN.replace("\"16 MiB\"", "16_777_216"),
    ] {
        assert_eq!(load(&saved), Ok(parse(CLEAN)), "{saved}");
    }
}

#[test]
fn a_malformed_file_is_named_with_its_line_and_key() {
    for (toml, expected) in [
        ("[writes]\r\n\r\nops_brust = 1", "line 3: writes.ops_brust: unknown field"),
        ("[wrties]", "line 1: wrties: unknown field"),
        ("[writes]\nops_burst = -1", "line 2: writes.ops_burst: invalid value"),
        ("[writes]\nops_burst = 4294967296", "line 2: writes.ops_burst: invalid value"),
        ("[writes]\nbytes_burst = \"8 MiBs\"", "line 2: writes.bytes_burst: invalid value"),
        ("[writes]\nbytes_burst = \"99 EiB\"", "line 2: writes.bytes_burst: invalid value"),
        ("[writes]\nbytes_burst = -8", "line 2: writes.bytes_burst: invalid value"),
        ("[writes]\nbytes_burst = 8 MiB", "line 2: bytes_burst: "),
        ("limits.body_timeout = '5'", "line 1: limits.body_timeout: \"5\" is no time"),
        ("store.timeout = '18446744073709551615s 1000ms'", "line 1: store.timeout: a time is"),
        ("[meter]\nmode = \"off\"", "line 2: meter.mode: unknown variant"),
        ("[windows.w]\nlimit = 1", "line 1: windows.w: missing field `routes`"),
    ] {
        let error = load(toml).unwrap_err();
        assert!(error.contains(&format!("didbot.toml, {expected}")), "{error}");
    }
}

#[test]
fn a_usual_slip_is_told_what_to_type() {
    for (toml, fix) in [
        ("writes.ops_per_hour = 3,600", "write the number as 3_600"),
        ("writes.ops_per_hour = 3.600 # hourly", "write the number as 3_600"),
        ("writes.ops_per_hour = 1 003 600", "write the number as 1_003_600"),
        ("writes = { ops_burst = 5, ops_per_hour = 3,600, bytes_burst = 9 }", "as 3_600"),
        ("writes.ops_per_hour = '3600'", "without quotes"),
        ("writes.bytes_burst = “8 MiB”", "straight quotes"),
        ("writes.bytes_burst = \"8 MiB”", "straight quotes"),
        ("[accounts.‘did:plc:abc’]", "straight quotes"),
        ("writes.bytes_burst = 8 MiB", "put text in quotes"),
        ("[accounts.did:plc:abc]", "[accounts.\"did:plc:abc\"]"),
        ("[accounts.bot.example.com]", "has dots in quotes"),
        ("ops_burst: 5", "key = value"),
        ("; a comment", "with #"),
        ("proxy.listen = 'localhost:3001'", "\"127.0.0.1:3001\""),
        ("proxy.admin_listen = 3002", "\"127.0.0.1:3001\""),
        ("limits.body_timeout = 300", "with its unit"),
        ("accounts.a.exempt = 'yes'", "true or false"),
        ("buckets.b.routes = 'putRecord'", "write a list"),
    ] {
        let error = load(toml).unwrap_err();
        assert!(error.contains(fix), "{toml}: {error}");
    }
    for toml in ["proxy.listen = '127.100.100.100'", "proxy.listen = 127.100.100.100:80"] {
        assert!(!load(toml).unwrap_err().contains("the number"), "{toml}");
    }
}

#[test]
fn an_error_names_a_character_that_cannot_be_seen_and_prints_none() {
    for (toml, cause) in [
        ("writes.ops_burst\u{a0}= 200", r"invisible character '\u{a0}'"),
        ("writes.ops_burst =\u{200b}200", r"invisible character '\u{200b}'"),
        ("[writes]\rops_burst = 200", "line 1: [writes]: carriage return"),
    ] {
        let error = load(toml).unwrap_err();
        assert!(error.contains(cause) && !error.contains(['\r', '\u{a0}', '\u{200b}']), "{error}");
    }
}

#[test]
fn a_file_that_cannot_be_a_config_is_refused_with_the_cause() {
    assert!(load(b"\xff\xfe[\0").unwrap_err().contains("UTF-8"));
    assert!(load(" ".repeat((16 << 20) + 1)).unwrap_err().contains("over 16 MiB"));
    assert_eq!(load(" ".repeat(16 << 20)), Ok(Config::default()));
    assert!(Config::load("no/such.toml").unwrap_err().to_string().contains("no/such.toml"));
}

#[test]
fn the_stores_password_reaches_no_error_or_debug_output() {
    assert!(!format!("{:?}", parse(CLEAN)).contains("hunter2"));
    for toml in [
        "store = \"redis://:hunter2@host\"",
        "[store]\nurl = redis://:hunter2@host",
        "[store]\nurl \"redis://:hunter2@host\"",
        "[store]\nurl = [\"redis://:hunter2@host\"]",
        "[store]\non_failure = \"redis://:hunter2@host\"",
    ] {
        assert!(!load(toml).unwrap_err().contains("hunter2"), "{toml}");
    }
}

#[test]
fn a_config_round_trips_and_nests_in_a_hosts_own() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Host {
        meter: Config,
        writes: WritesSection,
    }
    let writes = WritesSection { bytes_burst: Some(u64::MAX), ..Default::default() };
    let host = Host { meter: parse(CLEAN), writes };
    let json = serde_json::to_value(&host).unwrap();
    assert_eq!(json["meter"]["writes"]["bytes_burst"], 16 << 20);
    let from_toml: Host = toml::from_str(&toml::to_string(&host).unwrap()).unwrap();
    for read in [from_toml, serde_json::from_value(json).unwrap()] {
        assert_eq!((&read.meter, &read.writes), (&host.meter, &host.writes));
    }
}

#[test]
fn a_burst_must_hold_the_largest_request() {
    let found = findings("[writes]\nops_burst = 199\nbytes_burst = 2097151").to_string();
    for expected in [
        "writes.ops_burst: 199 is below limits.max_batch_writes",
        "the least value that passes is 200",
        "writes.bytes_burst: 2097151 (2.0 MiB) is below limits.max_body_bytes",
        "the least value that passes is 2097152",
    ] {
        assert!(found.contains(expected), "{found}");
    }
    let least = Settings::new(&parse("[writes]\nops_burst = 200\nbytes_burst = 2097152")).unwrap();
    assert_eq!(least.warnings, Findings::default());
}

#[test]
fn limits_stated_in_code_are_checked_too() {
    let passes = |config: Config| Settings::new(&config).is_ok();
    assert!(passes(Config::default().with_max_batch_writes(1_000).with_max_blob_bytes(8 << 20)));
    assert!(!passes(Config::default().with_max_batch_writes(1_001)));
    assert!(!passes(Config::default().with_max_body_bytes((8 << 20) + 1)));
    assert!(!passes(Config::default().with_max_blob_bytes((8 << 20) + 1)));
}

#[test]
fn every_contradiction_is_reported_at_once_by_its_key() {
    let found = findings(
        r#"
        writes = { ops_per_hour = 0, bytes_per_hour = 0 }
        limits = { body_timeout = "0s", max_scopes = 0 }
        capacity = { checkpoint_log_bytes = "3 GiB" }
        calls = { scope = "line" }
        accounts.""  = {}
        accounts.both = { exempt = true, ops_burst = 5000 }
        accounts.small = { bytes_burst = "3 MiB" }
        routes.a = { path = "/c/{x}", max_bytes = "4 MiB" }
        routes.b = { path = "/C/{y}/", method = "post", ops = 1001 }
        routes.applyWrites = {}
        windows.bytes = { limit = 0, period = "1500us", routes = ["c"] }
        "#,
    );
    let mut keys = keys(&found);
    keys.sort_unstable();
    assert_eq!(
        keys,
        [
            "accounts.\"\"",
            "accounts.\"both\".exempt",
            "accounts.\"small\".bytes_burst",
            "calls.scope",
            "capacity.checkpoint_log_bytes",
            "limits.body_timeout",
            "limits.max_scopes",
            "routes.applyWrites",
            "routes.b.path",
            "windows.bytes",
            "windows.bytes.limit",
            "windows.bytes.period",
            "windows.bytes.routes",
            "writes.bytes_per_hour",
            "writes.ops_burst",
            "writes.ops_per_hour",
        ]
    );
    assert!(found.to_string().contains("shape of routes.a.path"), "{found}");
}

#[test]
fn odd_values_pass_with_a_warning() {
    let settings = Settings::new(&parse(
        r#"
        writes = { ops_per_hour = 599, ops_burst = 4294967295, bytes_burst = 18446744073709551615 }
        accounts.fast = { bytes_per_hour = "5 GiB" }
        routes.send = { path = "/c/{channel}" }
        routes.typo = { path = "/a", method = "psot" }
        routes.unreached = { method = "GET" }
        windows.typo = { limit = 1, scope = "chanel", routes = ["send"] }
        windows.fine = { limit = 1, scope = "channel", routes = ["send", "putRecord"] }
        "#,
    ));
    let expected = [
        "writes.ops_per_hour",
        "writes.ops_burst",
        "writes.bytes_burst",
        "accounts.\"fast\".bytes_per_hour",
        "routes.typo.method",
        "routes.unreached.method",
        "windows.typo.scope",
    ];
    assert_eq!(keys(&settings.unwrap().warnings), expected);
}
