//! `GET /xrpc/_budget`.

use didbot_serve::write_meter::Budget;
use http::Request;
use serde_json::json;

use crate::harness::app::{App, account, request, write};

const CONFIG: &str = "
    accounts.ours.exempt = true
    calls = { per_second = 1, in_flight = 32 }
    routes.send = { path = '/channels/{channel}/lines', max_bytes = '64 KiB' }
    routes.ping = { ops = 0, count_bytes = false }
    windows.channel_lines = { limit = 5, scope = 'channel', routes = ['send'] }";

#[tokio::test]
async fn the_budget_is_told_whole_and_asking_costs_nothing() {
    let app = App::new(CONFIG);
    app.send(write("putRecord"), "four").await;
    let expected = json!({
        "ops": {"perHour": 3600, "burst": 1000, "remaining": 999},
        "bytes": {"perHour": 67108864, "burst": 8388608, "remaining": 8388604},
        "limits": {"maxBatchWrites": 200, "maxBodyBytes": 2097152, "maxBlobBytes": 2097152},
        "calls": {"perSecond": 1, "burst": 1, "inFlight": 32},
        "routes": {
            "ping": {"ops": 0, "countBytes": false},
            "send": {"method": "POST", "path": "/channels/{channel}/lines", "ops": 1, "maxBytes": 65536},
        },
        "windows": {"channel_lines": {"limit": 5, "periodMs": 1000, "scope": "channel", "routes": ["send"]}},
        "maxScopes": 10000,
    });
    for _ in 0..3 {
        let answer = app.send(request("GET", "/xrpc/_budget"), "").await;
        assert_eq!(
            (answer.json(), answer.header("cache-control")),
            (expected.clone(), Some("no-store"))
        );
    }
    let read: Budget = serde_json::from_value(expected).unwrap();
    assert_eq!((read, app.handled()), (app.meter.budget(&account("alice")).await, 1));
}

#[tokio::test]
async fn parts_that_are_off_are_left_out() {
    let limits = json!({"maxBatchWrites": 200, "maxBodyBytes": 2097152, "maxBlobBytes": 2097152});
    let exempt = Request::get("/xrpc/_budget").header("x-account", "ours");
    let told = App::new(CONFIG).send(exempt, "").await.json();
    assert_eq!(told, json!({"exempt": true, "limits": limits, "routes": told["routes"]}));
    assert_eq!(told["routes"]["send"]["maxBytes"], 65_536, "sizes bind an exempt account too");
    assert_eq!(
        App::new("meter.mode = 'shadow'").send(Request::get("/xrpc/_budget"), "").await.json(),
        json!({
            "ops": {"perHour": 3600, "burst": 1000},
            "bytes": {"perHour": 67108864, "burst": 8388608},
            "limits": limits,
            "enforced": false,
        })
    );
}
