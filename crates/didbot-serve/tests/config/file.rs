//! Config files as people write them, and what startup says of them.

use didbot_budget::Findings;
use didbot_serve::write_meter::{Config, WritesSection};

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
    let error = parse(toml).policy().expect_err("a config that is refused");
    Findings(error.findings().to_vec())
}

fn warnings(toml: &str) -> Findings {
    let config = parse(toml);
    config.warnings(&config.policy().expect("a config that passes"))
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
        "smaller burst: give its Config meter.builtin_routes = false",
        "writes.bytes_burst: 2097151 (2.0 MiB) is below limits.max_body_bytes",
        "the least value that passes is 2097152",
    ] {
        assert!(found.contains(expected), "{found}");
    }
    let least = warnings("[writes]\nops_burst = 200\nbytes_burst = 2097152");
    assert_eq!(least, Findings::default());
}

#[test]
fn limits_stated_in_code_are_checked_too() {
    let passes = |bytes| Config::default().with_max_body_bytes(bytes).policy().is_ok();
    assert_eq!([8 << 20, (8 << 20) + 1].map(passes), [true, false]);
}

#[test]
fn a_config_built_in_code_equals_its_text() {
    use didbot_serve::write_meter::config::{BucketSection, RouteSection, WindowSection};

    let built = Config::default()
        .with_route("note", RouteSection::new(http::Method::PUT, "/notes/{id}"))
        .with_bucket("slow", BucketSection::per_day(400, 50))
        .with_window("edits", WindowSection::new(5, std::time::Duration::from_secs(60), ["note"]))
        .with_plan("pro", WritesSection { ops_burst: Some(5_000), ..Default::default() });
    let text = "routes.note = { method = 'PUT', path = '/notes/{id}' }
        buckets.slow = { per_day = 400, burst = 50 }
        windows.edits = { limit = 5, period = '1m', routes = ['note'] }
        plans.pro.ops_burst = 5_000";
    assert_eq!(built, parse(text));
}

#[test]
fn until_is_one_moment_in_any_offset_and_needs_one() {
    let until = |time| {
        let policy = parse(&format!("accounts.a = {{ exempt = true, until = {time} }}")).policy();
        policy.map(|policy| policy.plans().accounts["a"].until).map_err(|error| error.to_string())
    };
    let moment = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_800_000_000);
    for time in ["2027-01-15T08:00:00Z", "2027-01-15 09:30:00+01:30", "2027-01-14T23:00:00-09:00"] {
        assert_eq!(until(time), Ok(Some(moment)), "{time}");
    }
    for time in ["2027-01-15", "2027-01-15T08:00:00", "08:00:00"] {
        assert!(until(time).unwrap_err().contains(".until: write a date, a time and an offset"));
    }
}

#[test]
fn a_trusted_proxy_is_an_address_or_a_range_but_not_everyone() {
    let ranges =
        parse("addresses.trusted_proxies = ['10.0.0.0/8', ' fd00::1 ']").addresses.unwrap();
    assert_eq!(format!("{:?}", ranges.trusted_proxies), "[10.0.0.0/8, fd00::1/128]");
    assert!(load("addresses.trusted_proxies = ['nginx']").unwrap_err().contains("is no address"));
    let found = findings("addresses = { trusted_proxies = ['::/0'], max = 0, ipv6_prefix = 129 }");
    assert_eq!(
        keys(&found),
        ["addresses.max", "addresses.ipv6_prefix", "addresses.trusted_proxies"]
    );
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
    let found = warnings(
        r#"
        writes = { ops_per_hour = 599, ops_burst = 4294967295, bytes_burst = 18446744073709551615 }
        accounts.fast = { bytes_per_hour = "5 GiB" }
        routes.send = { path = "/c/{channel}" }
        routes.typo = { path = "/a", method = "psot" }
        routes.unreached = { method = "GET" }
        windows.typo = { limit = 1, scope = "chanel", routes = ["send"] }
        windows.fine = { limit = 1, scope = "channel", routes = ["send", "putRecord"] }
        "#,
    );
    let expected = [
        "writes.ops_per_hour",
        "writes.ops_burst",
        "writes.bytes_burst",
        "accounts.\"fast\".bytes_per_hour",
        "routes.typo.method",
        "routes.unreached.method",
        "windows.typo.scope",
    ];
    assert_eq!(keys(&found), expected);
}
