//! Named limits and batches in the told budget, as new and old pacers read them.

use std::sync::Arc;

use didbot_budget::{Budget, Call, Figures, HourlyBudget, Rate};
use serde_json::{Value, json};

fn told() -> Value {
    json!({
        "ops": {"perHour": 3600, "burst": 1000, "remaining": 998},
        "bytes": {"perHour": 64, "burst": 8},
        "plan": "new",
        "routes": {
            "bulk": {"pattern": "/v1/{project}/{*rest}", "ops": 2, "batch": "/a~1b/1", "maxBatchWrites": 3},
            "free": {"path": "/free", "ops": 0},
            "list": {"path": "/list", "ops": 1, "batch": ""},
        },
        "buckets": {
            "follows": {"unit": "ops", "collections": ["app.bsky.graph.*"], "perDay": 400, "burst": 50, "remaining": 12},
            "per_key": {"unit": "bytes", "scope": "key", "perHour": 600, "burst": 200},
            "relay": {"unit": "calls", "routes": ["bulk", "putRecord"], "weights": {"bulk": 3}, "shared": true, "perHour": 750, "burst": 1500, "remaining": 7},
        },
        "windows": {
            "daily": {
                "unit": "ops", "limit": 10000, "periodMs": 86400000, "remaining": 9998, "everyRoute": true,
                "routes": ["createRecord", "putRecord", "deleteRecord", "uploadBlob", "applyWrites", "bulk", "list"],
            },
        },
        "moreWindows": {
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
    let (route, limits) = (budget.rules().route(call.name()), budget.rules().limits());
    let spent = route.limits.iter().map(|&(index, weight)| {
        (&*limits[index].name, limits[index].amount(weight, call, route.cost(call)))
    });
    spent.filter(|it| it.1 > 0).collect()
}

#[test]
fn every_new_key_survives_a_round_trip() {
    assert_eq!(serde_json::to_value(read(told())).unwrap(), told());
    let own =
        json!({"builtinRoutes": false, "moreRoutes": {"putRecord": {"path": "/r", "ops": 4}}});
    assert_eq!(serde_json::to_value(read(own.clone())).unwrap(), own);
    assert_eq!(read(own.clone()).route("POST", "/r").unwrap().ops(), Some(4));
    assert_eq!(read(own).route("POST", "/xrpc/com.atproto.repo.putRecord"), None);
}

#[test]
fn what_a_first_release_pacer_would_reject_or_overcount_is_under_keys_that_it_ignores() {
    let window = |keys: Value| {
        let mut window = json!({"limit": 5, "periodMs": 1000});
        window.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let routes = json!({"free": {"ops": 0, "countBytes": false}});
        let told = serde_json::to_value(read(json!({"routes": routes, "windows": {"w": window}})));
        told.unwrap()["windows"]["w"]["routes"].as_array().map(Vec::len)
    };
    assert_eq!(window(json!({"unit": "ops"})), Some(5));
    assert_eq!(window(json!({"routes": ["free"]})), Some(1));
    assert_eq!(window(json!({"unit": "ops", "routes": ["free"]})), None);
    assert_eq!(window(json!({"unit": "bytes", "routes": ["free"]})), None);
    assert_eq!(window(json!({"collections": ["a.b.c"]})), None);
    assert_eq!(window(json!({"unit": "ops", "limit": 1_u64 << 32})), None);

    for (path, key) in
        [("/{a}/b", "path"), ("/{*a}", "pattern"), ("/{a}.png", "pattern"), ("/{{a}}", "pattern")]
    {
        let told = serde_json::to_value(read(json!({"routes": {"r": {"path": path}}}))).unwrap();
        assert_eq!(told["routes"]["r"], json!({key: path, "ops": 1}));
    }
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
    let reads = |budget: &Budget, name| budget.rules().route(name).reads_body();
    let (plain, counting) = (read(json!({})), read(told()));
    for name in ["createRecord", "putRecord", "deleteRecord"] {
        assert!(reads(&counting, name) && !reads(&plain, name), "{name}");
    }
    assert!(!reads(&counting, "uploadBlob") && !reads(&counting, "free"));
}

#[test]
fn an_account_is_told_its_own_figures_and_an_exempt_one_only_the_shared() {
    let rules = Arc::clone(read(told()).rules());
    let mut named = Vec::from_iter(rules.limits().iter().map(|limit| (limit.figures, Some(1))));
    named[0].0 = Figures::Bucket(Rate::per_hour(9, 8));
    let tell = |buckets| {
        let budget = Budget::for_account(&rules, true, None, buckets, named.clone());
        serde_json::to_value(budget).unwrap()
    };

    let own = tell(Some([HourlyBudget::new(1, 1); 2]));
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
    let exempt = json!({"exempt": true, "routes": told()["routes"], "buckets": {"relay": relay}});
    assert_eq!(tell(None), exempt);
}

#[test]
fn a_scope_that_the_account_lacks_is_told() {
    let rules = Arc::clone(read(told()).rules());
    let named = rules.limits().iter().map(|limit| (limit.figures, None));
    let budget = Budget::for_account(&rules, true, None, Some([HourlyBudget::new(1, 1); 2]), named);
    let own = serde_json::to_value(budget).unwrap();
    assert_eq!(own["buckets"]["per_key"], told()["buckets"]["per_key"]);
}
