//! Named buckets, windows and plans: whose figures win, and what startup says of them.

use didbot_budget::{DAY, Figures, NAMED, OPS, Plan, Policy, Rate};
use didbot_serve::write_meter::{Config, ConfigError};

const PLANS: &str = r#"
    buckets.follows = { collections = ["app.bsky.graph.follow"], per_day = 400, burst = 50 }
    windows.daily = { unit = "bytes", limit = "1 GiB", period = "1d" }
    plans.new = { ops_per_hour = 600, ops_burst = 10, buckets.follows.per_hour = 2 }
    plans.pro = { ops_per_hour = 9_000, windows.daily.limit = "2 GiB" }
    accounts.fixed = { plan = "new", buckets.follows.burst = 7 }
    accounts.own = { ops_burst = 5_000 }
    accounts.lost = { plan = "gone" }
    accounts.ours = { exempt = true }
"#;

fn policy(toml: &str) -> Result<Policy, String> {
    toml.parse()
        .and_then(|config: Config| config.policy())
        .map_err(|error: ConfigError| error.to_string())
}

fn warnings(toml: &str) -> String {
    let config: Config = toml.parse().expect("well-formed TOML");
    config.warnings(&config.policy().expect("a config that passes")).to_string()
}

fn plan_of(account: &str, host_plan: Option<&str>) -> Plan {
    let policy = policy(PLANS).expect("a config that passes");
    policy.plans().resolve(policy.plans().accounts.get(account), host_plan, &[]).into_owned()
}

#[test]
fn own_keys_beat_the_configs_plan_which_beats_the_hosts() {
    let ops = |account, plan| {
        let own = plan_of(account, plan);
        let ops = own.figures[OPS]?.rate()?;
        Some((ops.refill, ops.burst, own.name.map(|name| name.to_string()).unwrap_or_default()))
    };
    assert_eq!(ops("anyone", None), Some((3_600, 1_000, "".into())));
    assert_eq!(ops("anyone", Some("gone")), Some((3_600, 1_000, "".into())));
    assert_eq!(ops("anyone", Some("pro")), Some((9_000, 1_000, "pro".into())));
    assert_eq!(ops("own", Some("new")), Some((600, 5_000, "new".into())));
    assert_eq!(ops("fixed", Some("pro")), Some((600, 10, "new".into())));
    assert_eq!(ops("lost", Some("pro")), Some((3_600, 1_000, "".into())));
    assert_eq!(ops("ours", Some("pro")), None);
    assert!(warnings(PLANS).starts_with("\n  accounts.\"lost\".plan: there is no plan \"gone\""));
}

#[test]
fn a_named_limit_inherits_the_figures_that_a_plan_leaves_out() {
    let named = |account, plan| {
        Vec::from_iter(plan_of(account, plan).figures[NAMED..].iter().flatten().copied())
    };
    let daily = |limit| Figures::Window { limit, period: DAY };
    assert_eq!(named("fixed", None), [Figures::Bucket(Rate::per_hour(2, 7)), daily(1 << 30)]);
    assert_eq!(
        named("anyone", Some("pro")),
        [Figures::Bucket(Rate::per_day(400, 50)), daily(2 << 30)]
    );
}

#[test]
fn a_config_that_cannot_work_gets_one_error_with_its_key_and_fix() {
    let bucket = |keys| format!("buckets.b = {{ per_hour = 9, burst = 9, {keys} }}\n");
    let figures = |keys| format!("buckets.b = {{ {keys} }}");
    let plan = |keys| format!("{}plans.p = {{ {keys} }}", bucket("unit = 'ops'"));
    let route = |keys| format!("routes.r = {{ {keys} }}");
    for (toml, key, fix) in [
        (figures("burst = 1"), "buckets.b", "exactly one of"),
        (figures("burst = 1, per_hour = 1, per_day = 1"), "buckets.b", "exactly one of"),
        (figures("per_day = 1"), "buckets.b.burst", "required"),
        (figures("per_day = 0, burst = 1"), "buckets.b.per_day", "passes is 1"),
        (figures("per_day = '1 MiB', burst = 1"), "buckets.b.per_day", "unit = \"bytes\""),
        (
            figures("per_hour = 140737488355329, burst = 1"),
            "buckets.b.per_hour",
            "is 140737488355328",
        ),
        (figures("per_day = 1, burst = 36_526"), "buckets.b.per_day", "passes is 2"),
        (figures("per_day = 1, burst = 366, shared = true"), "buckets.b.per_day", "over a year"),
        (
            figures("per_hour = 1_000_000_000, burst = 1099511627777, shared = true"),
            "buckets.b.burst",
            "is 1099511627776",
        ),
        (bucket("shared = true, scope = 'key'"), "buckets.b.scope", "remove"),
        (bucket("routes = []"), "buckets.b.routes", "remove the key"),
        (bucket("routes = ['post']"), "buckets.b.routes", "declare it"),
        (bucket("collections = ['app.*.follow']"), "buckets.b.collections", "prefix"),
        (bucket("collections = ['a.b.c'], unit = 'calls'"), "buckets.b.collections", "\"ops\""),
        (bucket("weights.putRecord = 2"), "buckets.b.weights", "\"calls\""),
        (bucket("unit = 'calls', weights.putRecord = 0"), "buckets.b.weights.putRecord", "is 1;"),
        (
            bucket("unit = 'calls', weights.putRecord = 1001"),
            "buckets.b.weights.putRecord",
            "is 1000",
        ),
        (bucket("unit = 'ops'") + "windows.b = { unit = 'ops', limit = 1 }", "buckets.b", "rename"),
        (
            bucket("routes = ['putRecord']") + "meter.builtin_routes = false",
            "buckets.b.routes",
            "builtin_routes",
        ),
        (
            bucket("shared = true") + "plans.p.buckets.b.burst = 1",
            "plans.p.buckets.b",
            "[buckets.b]",
        ),
        (
            "windows.w = { unit = 'ops', limit = 4503599627370497 }".into(),
            "windows.w.limit",
            "is 4503599627370496",
        ),
        (
            "windows.w = { unit = 'ops', limit = 1, period = '101y' }".into(),
            "windows.w.period",
            "100 years",
        ),
        (
            "windows.w = { limit = 9_999, routes = ['putRecord'], weights.putRecord = 1_001 }"
                .into(),
            "windows.w.weights.putRecord",
            "is 1000",
        ),
        ("windows.w = { unit = 'calls', limit = 1 }".into(), "windows.w.routes", "at least one"),
        (plan("buckets.c.burst = 1"), "plans.p.buckets.c", "declare [buckets.c]"),
        (plan("windows.b.limit = 1"), "plans.p.windows.b", "buckets.b"),
        (plan("buckets.b.burst = 9_000_000"), "plans.p.buckets.b.per_hour", "passes is 11"),
        (plan("ops_per_hour = 0"), "plans.p.ops_per_hour", "passes is 1"),
        (
            plan("buckets.b.per_day = 1") + "\naccounts.a.buckets.b.burst = 40_000",
            "accounts.\"a\".buckets.b.per_day",
            "on the plan p",
        ),
        (
            plan("ops_per_hour = 1, ops_burst = 876_601") + "\nstore.url_env = 'A'",
            "plans.p.ops_per_hour",
            "passes is 2",
        ),
        (route("batch = 'items'"), "routes.r.batch", "\"/items\""),
        (route("max_batch_writes = 5"), "routes.r.max_batch_writes", "set `batch`"),
        (route("batch = '', count_bytes = false"), "routes.r.count_bytes", "remove"),
        (route("batch = '', ops = 6"), "writes.ops_burst", "passes is 1200"),
        (route("path = '/a/:id'"), "routes.r.path", "{name}"),
        ("capacity.log_bytes_per_op = 0".into(), "capacity.log_bytes_per_op", "passes is 1"),
    ] {
        let error = policy(&toml).expect_err(&toml);
        let found = Vec::from_iter(error.lines().skip(1));
        assert!(found.len() == 1 && found[0].starts_with(&format!("  {key}: ")), "{toml}\n{error}");
        assert!(found[0].contains(fix), "{toml}\n{error}");
    }
}

#[test]
fn a_plan_or_an_account_is_held_to_the_same_figures_as_the_defaults() {
    const LIMITS: &str = "buckets.b = { per_hour = 140737488355328, burst = 9 }
        buckets.all = { shared = true, per_hour = 9, burst = 9 }
        windows.w = { unit = 'bytes', limit = 9, period = '1d' }
        plans.other = {}\n";
    let owners =
        [("plans.p", ""), ("accounts.\"a\"", ""), ("accounts.\"a\"", "accounts.a.plan = 'other'")];
    for (owner, more) in owners {
        let with = |key: &str, value: &str| {
            policy(&format!("{LIMITS}{owner}.{key} = {value}\n{more}")).map(drop)
        };
        for (key, most) in [
            ("buckets.b.per_hour", 1_u64 << 47),
            ("buckets.b.per_day", 1 << 47),
            ("buckets.b.burst", 1 << 52),
            ("windows.w.limit", 1 << 52),
        ] {
            assert_eq!(with(key, &most.to_string()), Ok(()));
            let is_refill = key.contains("per_");
            assert_eq!(with(key, "0").is_err(), is_refill, "only a capacity of 0 closes a limit");
            for (value, passes) in [(most + 1, most), (i64::MAX as u64, most)] {
                let error = with(key, &value.to_string()).unwrap_err();
                let [_, found] = Vec::from_iter(error.lines())[..] else { panic!("{error}") };
                assert!(found.starts_with(&format!("  {owner}.{key}: ")), "{error}");
                assert!(found.ends_with(&format!("that passes is {passes}")), "{error}");
            }
        }
        let with_period = warnings(&format!("{LIMITS}{owner}.windows.w.period = '24h'\n{more}"));
        assert!(with_period.contains(&format!("{owner}.windows.w.period: it is ignored")));
        for (key, value, said) in [
            ("windows.w.limit", "'15 EiB'", "the most that passes is 4503599627370496"),
            ("buckets.all.burst", "5", "set its figures in [buckets.all]"),
            ("buckets.b.weights.putRecord", "5", "unknown field `weights`"),
        ] {
            let error = with(key, value).unwrap_err();
            assert!(error.contains(said), "{error}");
        }
    }
}

#[test]
fn the_largest_figures_pass() {
    let toml = r#"
        buckets.own = { per_hour = 140737488355328, burst = 4503599627370496 }
        buckets.slow = { per_day = 1, burst = 36_525, unit = "calls", weights.putRecord = 1_000 }
        buckets.all = { shared = true, per_hour = 1_000_000_000, burst = 1099511627776 }
        windows.w = { unit = "bytes", limit = 4503599627370496, period = "100y" }
        windows.rare = { limit = 1, period = "100y", routes = ["putRecord"] }
    "#;
    assert_eq!(warnings(toml), "");
}

#[test]
fn without_the_built_in_routes_a_burst_need_hold_only_the_declared_ones() {
    let toml = "meter.builtin_routes = false\nwrites = { ops_burst = 5, bytes_burst = 100 }\n";
    assert!(policy(&format!("{toml}routes.a = {{ ops = 5, max_bytes = 100 }}")).is_ok());
    assert!(policy(&format!("{toml}routes.a = {{ ops = 6, max_bytes = 100 }}")).is_err());
}

#[test]
fn a_scope_that_no_path_has_is_doubted_only_if_it_is_like_a_parameter() {
    let of = |scope, route| {
        warnings(&format!(
            "routes = {{ send.path = '/c/{{channel}}', ping.path = '/ping' }}
             buckets.b = {{ per_hour = 9, burst = 9, scope = '{scope}', routes = ['{route}'] }}"
        ))
    };
    assert_eq!(of("key", "send") + &of("app", "putRecord") + &of("channel", "send"), "");
    for typo in ["chanel", "Channel", "channels"] {
        assert!(of(typo, "send").ends_with("did you mean \"channel\"?"), "{typo}");
    }
    assert!(of("channel", "ping").starts_with("\n  buckets.b.scope: "));
}

#[test]
fn a_pattern_that_covers_the_built_in_paths_is_warned_of() {
    assert!(warnings("routes.r.path = '/{project}/{name}'").contains("builtin_routes = false"));
    assert_eq!(warnings("routes.r.path = '/{*all}'\nmeter.builtin_routes = false"), "");
    assert_eq!(warnings("routes = { a.path = '/xrpc/{method}', b.path = '/v1/{*all}' }"), "");
}

#[test]
fn a_capital_m_is_warned_of_in_every_time() {
    let toml = r#"
        limits.body_timeout = "5M"
        store = { url_env = "A", timeout = "5M" }
        proxy = { upstream_timeout = "5 M", keep = "5M" }
        windows.w = { unit = "ops", limit = 1, period = "1h 5M" }
    "#;
    assert_eq!(warnings(toml).matches("write m for minutes").count(), 5);
    assert_eq!(warnings(&toml.replace('M', "m")) + &warnings(&toml.replace('M', "months")), "");
}

#[test]
fn an_apply_writes_whose_batch_is_not_counted_gets_a_warning() {
    let route = "[routes.space]\npath = '/xrpc/com.atproto.space.applyWrites'\n";
    assert!(warnings(route).starts_with("\n  routes.space.batch: it is not set"));
    assert_eq!(warnings(&format!("{route}batch = '/writes'")), "");
}
