//! Named limits and batches in a budget.

use didbot_budget::{Budget, Call, Change, HOUR, NAMED, Plan};
use serde_json::{Value, json};

fn told() -> Value {
    json!({
        "ops": {"perHour": 3600, "burst": 1000, "remaining": 998},
        "bytes": {"perHour": 64, "burst": 8},
        "plan": "new",
        "routes": {
            "bulk": {"path": "/v1/{project}/{*rest}", "ops": 2, "batch": "/a~1b/1", "maxBatchWrites": 3},
            "free": {"path": "/free", "ops": 0},
            "list": {"path": "/list", "ops": 1, "batch": ""},
        },
        "buckets": {
            "follows": {"unit": "ops", "collections": ["app.bsky.graph.*"], "perDay": 400, "burst": 50, "remaining": 12},
            "per_key": {"unit": "bytes", "scope": "key", "perHour": 600, "burst": 200},
            "relay": {"unit": "calls", "routes": ["bulk", "putRecord"], "weights": {"bulk": 3}, "shared": true, "perHour": 750, "burst": 1500, "remaining": 7},
        },
        "windows": {
            "daily": {"unit": "ops", "limit": 10000, "periodMs": 86400000, "remaining": 9998, "counts": "failures"},
            "likes": {"collections": ["app.bsky.feed.like"], "limit": 100, "periodMs": 1000, "remaining": 100},
            "storage": {"unit": "bytes", "limit": 1_u64 << 40, "periodMs": 1000, "remaining": 5},
        },
    })
}

fn read(told: Value) -> Budget {
    serde_json::from_value(told).expect("a sound budget")
}

/// What `call` spends of each named limit, scopes aside.
fn amounts(call: &Call) -> Value {
    let budget = read(told());
    let (route, limits) = (budget.policy().route(call.name()), budget.policy().limits());
    let spent = route.limits[NAMED..].iter().map(|&(index, weight)| {
        (&*limits[index].name, limits[index].amount(weight, call, route.cost(call)))
    });
    spent.filter(|&(_, amount)| amount > 0).collect()
}

#[test]
fn every_new_key_survives_a_round_trip() {
    assert_eq!(serde_json::to_value(read(told())).unwrap(), told());
    let own = json!({"builtinRoutes": false, "unlisted": "free", "routes": {"putRecord": {"path": "/r", "ops": 4}}});
    assert_eq!(serde_json::to_value(read(own.clone())).unwrap(), own);
    assert_eq!(read(own.clone()).route("POST", "/r").unwrap().ops(), Some(4));
    assert_eq!(read(own).route("POST", "/xrpc/com.atproto.repo.putRecord"), None);
}

#[test]
fn a_call_spends_each_limit_in_that_limits_unit() {
    let batch = Call::new("applyWrites").with_ops(6).with_bytes(9);
    let batch = batch.with_collection("APP.bsky.graph.follow", 3);
    let batch =
        batch.with_collection("app.bsky.graph.block", 1).with_collection("app.bsky.graphs", 1);
    assert_eq!(amounts(&batch), json!({"follows": 4, "per_key": 9, "daily": 6, "storage": 9}));
    assert_eq!(amounts(&Call::new("bulk")), json!({"relay": 3, "daily": 2}));
    assert_eq!(amounts(&Call::new("putRecord")), json!({"relay": 1, "daily": 1}));
    assert_eq!(amounts(&Call::new("undeclared")), json!({"daily": 1}));
    assert_eq!(amounts(&Call::new("free")), json!({}));
}

#[test]
fn a_batch_costs_its_ops_for_each_element_at_its_pointer_and_at_least_once() {
    let budget = read(told());
    let ops = |path, body: &str| budget.price("POST", path, body.as_bytes()).ok().flatten()?.ops();
    assert_eq!(ops("/v1/p/x/y", r#"{"a/b": [[1], [1, 2, 3], 4]}"#), Some(6));
    assert_eq!(ops("/v1/p/x/y", r#"{"a/b": {"1": []}}"#), Some(2));
    assert_eq!(ops("/list", "[{}, {}]"), Some(2));
    for body in [r#"{"a/b": [[1]]}"#, r#"{"a/b": [0, {}]}"#, r#"{"a/b": [0, []], "A/B": 0}"#, "[]"]
    {
        assert_eq!(ops("/v1/p/x/y", body), None, "{body}");
    }
}

#[test]
fn a_body_is_read_for_its_collection_only_where_a_limit_counts_one() {
    let reads = |budget: &Budget, name| budget.policy().route(name).reads_body();
    let (plain, counting) = (read(json!({})), read(told()));
    for name in ["createRecord", "putRecord", "deleteRecord"] {
        assert!(reads(&counting, name) && !reads(&plain, name), "{name}");
    }
    assert!(!reads(&counting, "uploadBlob") && !reads(&counting, "free"));
}

#[test]
fn an_account_is_told_its_own_figures_and_an_exempt_one_only_the_shared() {
    let budget = read(told());
    let (policy, follows) = (budget.policy(), NAMED);
    let tell =
        |plan| serde_json::to_value(Budget::for_account(policy, &plan, true, |_| Some(1))).unwrap();

    let change = Change { limit: follows, capacity: Some(8), refill: Some((9, HOUR)) };
    let own = tell(Plan::new(policy.limits()).with(&[change]));
    let follows = &own["buckets"]["follows"];
    assert_eq!(
        json!([follows["perHour"], follows["perDay"], follows["burst"]]),
        json!([9, null, 8])
    );
    assert_eq!(follows["remaining"], 1);
    // The account has this limit's scope, or else nothing would be known to remain.
    let per_key = json!({"unit": "bytes", "perHour": 600, "burst": 200, "remaining": 1});
    assert_eq!(own["buckets"]["per_key"], per_key);

    let mut relay = told()["buckets"]["relay"].take();
    relay["remaining"] = json!(1);
    let exempt = tell(Plan::exempt(policy.limits()));
    assert_eq!((&exempt["exempt"], &exempt["buckets"]), (&json!(true), &json!({"relay": relay})));
    assert!(exempt["ops"].is_null() && exempt["windows"].is_null());
}

#[test]
fn a_caller_with_no_account_is_told_scopes_but_no_route_of_the_servers_own() {
    let json = serde_json::to_value(Budget::for_stranger(read(told()).policy(), true)).unwrap();
    assert_eq!(json["buckets"]["per_key"], told()["buckets"]["per_key"]);
    assert_eq!(json["buckets"]["relay"]["routes"], json!(["putRecord"]));
    assert!(!json.to_string().contains("bulk"), "{json}");
    assert_eq!(read(json).route("POST", "/list"), None);
}
