//! SIGHUP.

use std::{cell::Cell, sync::Arc};

use axum::{Json, http::StatusCode};
use futures_util::future::join_all;
use serde_json::json;
use tokio::{io::AsyncWriteExt, sync::Notify};

use super::{
    journal::{BOB, NAMED_LIMITS, State, budgets, spend_some_of_everything, write},
    status::health,
    *,
};
use crate::harness::program::free_port;

#[tokio::test]
async fn every_limit_survives_a_reload_with_a_journal_or_without() {
    let state = State::new().await;
    for config in [state.config(10, NAMED_LIMITS), frozen(10, NAMED_LIMITS)] {
        let proxy = Program::serve(&config, &state.upstream);
        let before = spend_some_of_everything(&proxy).await;
        assert!(proxy.reload(&config).await);
        assert_eq!(budgets(&proxy).await, before);
    }
}

#[tokio::test]
async fn a_changed_budget_binds_at_once_on_an_open_connection_and_what_was_spent_stays_spent() {
    let state = State::new().await;
    let proxy = state.serve(5, "");
    let request = post(&proxy, CREATE, ALICE).body("{}");
    let send = async || json_of(request.try_clone().unwrap()).await.0;
    assert_eq!([send().await, send().await, send().await, send().await], [200; 4]);
    state.until_it_has("calls", 4).await;

    assert!(proxy.reload(&state.config(3, "")).await);
    assert_eq!(send().await, 429);
    assert!(proxy.reload(&state.config(3, &format!("accounts.'{ALICE}'.ops_burst = 6"))).await);
    assert_eq!([send().await, send().await, send().await], [200, 200, 429]);
    assert!(proxy.reload(&state.config(3, "meter.mode = 'shadow'")).await);
    assert_eq!((send().await, &health(&proxy).await["mode"]), (200, &json!("shadow")));
}

#[tokio::test]
async fn a_bad_file_is_logged_and_changes_nothing() {
    let state = State::new().await;
    let proxy = state.serve(3, "");
    write(&proxy, ALICE, 2).await;
    for (config, error) in [
        ("[writes".into(), "didbot.toml"),
        (String::new(), "didbot.toml"),
        (
            state
                .config(9, &format!("store.url = 'redis://127.0.0.1:{}'", free_port()))
                .replace("bytes_per_hour = 1\n", ""),
            "needs a restart",
        ),
        (state.config(0, ""), "writes.ops_burst"),
        (state.config(9, "proxy.jwt_secret_file = 'absent'"), "proxy.jwt_secret_file absent"),
    ] {
        assert!(!proxy.reload(&config).await);
        assert!(
            proxy.log().rsplit("not reloaded").next().unwrap().contains(error),
            "{}",
            proxy.log()
        );
    }
    assert_eq!(write(&proxy, ALICE, 2).await, [200, 429]);
    let stale = health(&proxy).await;
    assert_eq!(stale["config"], "stale");
    assert!(status::page(&proxy, "/").await.contains("proxy.jwt_secret_file absent"));

    assert!(proxy.reload(&state.config(4, "proxy.keep = '2d'")).await);
    assert!(proxy.log().contains("proxy.keep has changed, which takes effect only at a restart"));
    assert_eq!(write(&proxy, ALICE, 2).await, [200, 429]);
    assert_eq!(health(&proxy).await["config"], "ok");
}

#[tokio::test]
async fn twenty_reloads_under_load_fail_no_write_and_keep_the_bound() {
    let state = State::new().await;
    let proxy = state.serve(40, "");
    // The load moves on to a new account once one has run out, so every reload meets admissions.
    let (account, is_done) = (Cell::new(0), Cell::new(false));
    let load = async || {
        let (client, mut admitted) = (client(), Vec::new());
        while !is_done.get() {
            let n = account.get();
            let token = access_token(&format!("did:plc:{n}"));
            let request = client.post(format!("{}{CREATE}", proxy.url)).bearer_auth(token);
            match json_of(request.body("{}")).await.0 {
                200 => admitted.push(n),
                429 => account.set(account.get().max(n + 1)),
                status => panic!("{status}"),
            }
        }
        admitted
    };
    let reload = async {
        for n in 0..20 {
            until("an account runs out", async || account.get() > n).await;
            assert!(proxy.reload(&state.config(40, "")).await);
        }
        is_done.set(true);
    };
    let admitted = tokio::join!(join_all((0..8).map(|_| load())), reload).0.concat();
    for n in 0..account.get() {
        assert_eq!(admitted.iter().filter(|&&account| account == n).count(), 40, "account {n}");
        assert_eq!(spent(&proxy, &format!("did:plc:{n}")).await.0, 40, "account {n}");
    }
}

#[tokio::test]
async fn batches_that_are_held_open_across_reloads_share_one_budget() {
    const BATCH: &[u8] = br#"{"writes": [{}, {}, {}]}"#;
    let state = State::new().await;
    let proxy = state.serve(7, "");
    let mut held = Vec::new();
    for _ in 0..4 {
        let head = wire::head(APPLY, ALICE, "expect: 100-continue\r\n", BATCH.len());
        let stream = wire::send(&proxy.url, &[head.as_bytes()]).await;
        stream.readable().await.unwrap();
        held.push(stream);
        assert!(proxy.reload(&state.config(7, "")).await);
    }
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);

    let mut statuses = Vec::new();
    for mut stream in held {
        stream.write_all(BATCH).await.unwrap();
        statuses.push(wire::status(stream).await.unwrap());
    }
    assert_eq!((statuses, spent(&proxy, ALICE).await.0), (vec![200, 200, 429, 429], 7));
}

#[tokio::test]
async fn a_write_in_flight_during_a_reload_is_still_refunded() {
    let (mut state, answer) = (State::new().await, Arc::new(Notify::new()));
    let turn_down = {
        let answer = answer.clone();
        async move || {
            answer.notified().await;
            (StatusCode::BAD_REQUEST, Json(json!({ "error": "ExpiredToken" })))
        }
    };
    state.upstream = stand_in(Router::new().route(CREATE, axum::routing::post(turn_down))).await;
    let proxy = state.serve(5, "");
    let reload = async {
        state.until_it_has("calls", 1).await;
        assert!(proxy.reload(&state.config(5, NAMED_LIMITS)).await);
        assert_eq!(spent(&proxy, BOB).await.0, 1);
        answer.notify_one();
    };
    assert_eq!(tokio::join!(write(&proxy, BOB, 1), reload).0, [400]);
    assert_eq!(spent(&proxy, BOB).await.0, 0);
}

#[tokio::test]
async fn a_reload_does_not_read_the_journal_and_gives_no_fresh_burst_without_one() {
    let state = State::new().await;
    let proxy = state.serve(3, "");
    assert_eq!(write(&proxy, ALICE, 2).await, [200, 200]);
    state.until_it_has("calls", 2).await;
    // The journal's two calls would have used this up.
    let config =
        state.config(3, "windows.new = { routes = ['createRecord'], limit = 2, period = '1d' }");
    assert!(proxy.reload(&config).await);
    assert_eq!(budgets(&proxy).await[0]["windows"]["new"]["remaining"], 2);

    std::fs::rename(state.dir(), state.dir().with_extension("gone")).unwrap();
    // With a file in its place, no journal can be opened.
    std::fs::write(state.dir(), "").ok();
    assert!(proxy.reload(&config).await);
    assert_eq!(write(&proxy, ALICE, 2).await, [200, 429]);
}

#[tokio::test]
async fn writes_in_flight_still_count_after_a_reload() {
    let config = frozen(10, "calls.in_flight = 2");
    let proxy = in_front_of(echo(), &config).await;
    let mut in_flight = Vec::new();
    for count in 1..=2 {
        let head = wire::head(CREATE, ALICE, "", 2);
        in_flight.push(wire::send(&proxy.url, &[head.as_bytes()]).await);
        until("it is admitted", async || spent(&proxy, ALICE).await.0 == count).await;
        assert!(proxy.reload(&config).await);
    }
    assert_eq!(write(&proxy, ALICE, 1).await, [429]);
}

#[tokio::test]
async fn bodies_in_memory_still_count_after_a_reload() {
    let config = frozen(1_000, "limits.max_buffered_bytes = 4_000_000");
    let proxy = in_front_of(echo(), &config).await;
    let batch = format!(r#"{{"writes":[{{}}]}}{}"#, " ".repeat(900_000));
    let send = async || json_of(post(&proxy, APPLY, BOB).body(batch.clone())).await.0;

    let mut stalled = Vec::new();
    while send().await == 200 {
        assert!(stalled.len() < 30, "the buffers never filled");
        let head = wire::head(APPLY, &format!("did:plc:{}", stalled.len()), "", 900_000);
        stalled.push(wire::send(&proxy.url, &[head.as_bytes(), &[b' '; 300_000]]).await);
        assert!(proxy.reload(&config).await);
    }
    assert_eq!(send().await, 503);
}
