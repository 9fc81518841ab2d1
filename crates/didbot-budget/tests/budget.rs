//! A budget as a client meets it: read from JSON or built by hand, then used to price requests.

use std::time::Duration;

use didbot_budget::{Budget, Call, Cost, HourlyBudget, Rate, RouteBudget, Unit, WindowBudget};
use serde_json::{Value, json};

fn told() -> Value {
    json!({
        "ops": {"perHour": 3600, "burst": 1000, "remaining": 998},
        "bytes": {"perHour": 67108864, "burst": 8388608},
        "limits": {"maxBatchWrites": 200, "maxBodyBytes": 2097152, "maxBlobBytes": 5000000},
        "calls": {"perSecond": 100, "burst": 500, "inFlight": 32, "scope": "line"},
        "routes": {
            "send": {"method": "POST", "path": "/channels/{channel}", "ops": 2, "maxBytes": 65536},
            "any": {"method": "POST", "path": "/xrpc/{method}", "ops": 0, "countBytes": false},
        },
        "windows": {"lines": {"limit": 5, "periodMs": 1000, "scope": "channel", "routes": ["send"]}},
        "maxScopes": 7,
        "unlisted": "free",
    })
}

fn read(told: Value) -> Budget {
    serde_json::from_value(told).expect("a sound budget")
}

fn price(path: &str, body: &str) -> Option<Call> {
    read(told()).price("POST", path, body.as_bytes()).expect("a body that can be counted")
}

#[test]
fn a_budget_survives_a_round_trip_and_ignores_unknown_keys() {
    let mut newer = told();
    for part in ["", "/ops", "/limits", "/calls", "/routes/send", "/windows/lines"] {
        newer.pointer_mut(part).unwrap()["novel"] = json!([1.5]);
    }
    assert_eq!(serde_json::to_value(read(newer)).unwrap(), told());
}

#[test]
fn its_figures_can_be_read_back() {
    let budget = read(told());
    let ops = budget.ops().unwrap();
    assert_eq!((ops.per_hour(), ops.burst(), ops.remaining()), (3_600, 1_000, Some(998)));
    assert_eq!(budget.bytes(), Some(HourlyBudget::new(64 << 20, 8 << 20)));
    assert_eq!(budget.max_batch_writes(), Some(200));
    assert_eq!(budget.max_body_bytes(), Some(2 << 20));
    assert_eq!(budget.max_blob_bytes(), Some(5_000_000));
    assert!(budget.is_enforced() && !budget.is_exempt());
    let other = read(json!({"exempt": true, "enforced": false}));
    assert!(!other.is_enforced() && other.is_exempt());
    assert_ne!(budget, other);
}

#[test]
fn a_budget_built_by_hand_equals_the_told_one() {
    let send = RouteBudget::new().with_path("POST", "/channels/{channel}");
    let any = RouteBudget::new().with_path("POST", "/xrpc/{method}");
    let lines = WindowBudget::new(5, Duration::from_micros(999_001), ["send"]);
    let built = Budget::builder()
        .ops(HourlyBudget::new(3_600, 1_000).with_remaining(998))
        .bytes(HourlyBudget::new(64 << 20, 8 << 20))
        .max_batch_writes(200)
        .max_body_bytes(2 << 20)
        .max_blob_bytes(5_000_000)
        .max_scopes(7)
        .calls(100, 500)
        .in_flight(32)
        .calls_scope("line")
        .route("send", send.with_ops(2).with_max_bytes(65_536))
        .route("any", any.with_ops(0).with_count_bytes(false))
        .window("lines", lines.with_scope("channel"));
    assert_eq!(built.build().unwrap(), read(told()));
}

#[test]
fn a_request_is_priced_with_its_decoded_scopes() {
    let call = Call::new("send").with_ops(2).with_scope("channel", b"A/\xff");
    assert_eq!(read(told()).route("POST", "/CHANNELS/A%2f%ff/"), Some(call.clone()));
    assert_eq!(price("/channels/A%2f%ff", "hello"), Some(call.with_bytes(5)));
    assert_eq!(price("/xrpc/other", "hello").map(|call| call.bytes()), Some(0));
    assert_eq!(price("/elsewhere", "hello"), None);
}

#[test]
fn neither_a_built_in_nor_a_declared_route_can_pass_for_the_other() {
    let name = |path| price(path, r#"{"writes":[]}"#).unwrap().name().to_owned();
    assert_eq!(name("/xrpc/com.atproto.repo.applyWrites"), "applyWrites");
    assert_eq!(name("/nested/com.atproto.repo.applyWrites"), "applyWrites");
    assert_eq!(name("/channels/com.atproto.repo.applyWrites"), "send");
}

#[test]
fn a_budget_that_makes_no_sense_is_an_error_that_names_the_key() {
    for (part, value, key) in [
        ("/ops/perHour", json!(0), "writes.ops_per_hour"),
        ("/calls/perSecond", json!(null), "calls.burst"),
        ("/calls/inFlight", json!(0), "calls.in_flight"),
        ("/maxScopes", json!(0), "limits.max_scopes"),
        ("/routes/send/method", json!("PO ST"), "routes.send.method"),
        ("/routes/send/method", json!(""), "routes.send.method"),
        ("/routes/send/path", json!("/XRPC/{other}/"), "routes.send.path"),
        ("/routes/send/path", json!("/com.atproto.repo.putRecord"), "routes.send.path"),
        ("/routes/send", json!({"method": "get", "path": "/xrpc/_budget"}), "routes.send.path"),
        ("/windows/lines/periodMs", json!(0), "windows.lines.period"),
        ("/windows/lines/routes", json!([]), "windows.lines.routes"),
        ("/windows/lines/routes", json!(["sned"]), "windows.lines.routes"),
    ] {
        let mut told = told();
        *told.pointer_mut(part).unwrap() = value;
        let error = serde_json::from_value::<Budget>(told).unwrap_err().to_string();
        assert_eq!(error.matches("\n  ").count(), 1, "{error}");
        assert!(error.contains(&format!("\n  {key}: ")), "{error}");
    }
}

#[test]
fn names_must_be_well_formed_and_free() {
    let passes = |name: &str| Budget::builder().route(name, RouteBudget::new()).build().is_ok();
    assert!(passes("app.bsky-actor_9") && passes(&"x".repeat(64)));
    for name in ["", "a b", "é", "ops", "putRecord", &"x".repeat(65)] {
        assert!(!passes(name), "{name}");
    }
}

#[test]
fn max_scopes_must_hold_one_call() {
    let window =
        |scope| WindowBudget::new(1, Duration::from_secs(1), ["putRecord"]).with_scope(scope);
    let budget = Budget::builder().window("a", window("x")).window("b", window("x"));
    let budget = budget.window("c", window("y"));
    assert!(budget.clone().max_scopes(2).build().is_ok());
    let error = budget.max_scopes(1).build().unwrap_err().to_string();
    assert!(error.contains("the least value that passes is 2"), "{error}");
}

fn budget() -> Budget {
    let free = RouteBudget::new().with_path("POST", "/free/{id}").with_count_bytes(false);
    let budget = Budget::builder().max_batch_writes(3).max_body_bytes(100).calls(2, 5);
    budget.route("free", free.with_ops(7)).build().expect("a sound budget")
}

#[test]
fn a_call_is_priced_up_to_its_routes_limits_and_no_further() {
    let budget = budget();
    let price = |name, ops, bytes| {
        let mut call = Call::new(name);
        call.set_cost(ops, bytes);
        budget.policy().route(name).price(&call).map_err(|over| (over.unit, over.cost, over.max))
    };
    assert_eq!(price("applyWrites", 3, 100), Ok(Cost { ops: 3, bytes: 100 }));
    assert_eq!(price("applyWrites", 4, 100), Err((Unit::Ops, 4, 3)));
    assert_eq!(price("applyWrites", 3, 101), Err((Unit::Bytes, 101, 100)));
    assert_eq!(price("free", 4, 101), Ok(Cost { ops: 4, bytes: 0 }));
}

#[test]
fn a_built_in_route_is_found_behind_a_declared_one() {
    let (budget, path) = (budget(), "/free/com.atproto.repo.putRecord");
    assert_eq!(&*budget.policy().find("POST", path).unwrap().name, "free");
    assert_eq!(&*budget.policy().find_built_in("POST", path).unwrap().name, "putRecord");
}

#[test]
fn calls_refill_by_the_second() {
    assert_eq!(budget().policy().options().calls.rate(), Some(Rate::per_second(2, 5)));
}

#[test]
fn a_write_that_matches_no_route_costs_one_op_unless_it_is_an_xrpc_method() {
    let name = |told: &Value, method, path| {
        Some(read(told.clone()).route(method, path)?.name().to_owned())
    };
    let (pds, app) = (json!({}), json!({"builtinRoutes": false}));
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        assert_eq!(name(&pds, method, "/notes").unwrap(), "(unlisted)");
    }
    assert_eq!(name(&pds, "GET", "/notes"), None);
    assert_eq!(name(&pds, "POST", "/xrpc/com.atproto.server.createSession"), None);
    assert!(name(&pds, "POST", "/projects/xrpc/items").is_some());
    assert!(name(&app, "POST", "/xrpc/com.atproto.server.createSession").is_some());
}

#[test]
fn an_account_pays_nothing_for_a_route_of_an_address_or_of_nobody() {
    let is_priced = |payer| {
        let routes = json!({"r": {"method": "ANY", "path": "/r", "payer": payer}});
        ["GET", "PUT"].map(|method| read(json!({"routes": routes})).route(method, "/r").is_some())
    };
    assert_eq!(["account", "account_or_address"].map(is_priced), [[true; 2]; 2]);
    assert_eq!(["address", "nobody"].map(is_priced), [[false; 2]; 2]);
}
