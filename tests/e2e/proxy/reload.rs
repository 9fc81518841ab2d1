//! SIGHUP.

use std::{cell::Cell, sync::Arc};

use axum::{Json, http::StatusCode};
use futures_util::future::join_all;
use serde_json::json;
use tokio::{io::AsyncWriteExt, sync::Notify};

use super::{
    journal::{BOB, NAMED_LIMITS, State, budgets, spend_some_of_everything, write},
    status::{health, page},
    *,
};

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
    let is_alone = async || page(&proxy, "/metrics").await.contains("didbot_accounts_tracked 1\n");
    until("the earlier meters are dropped", is_alone).await;
}

#[tokio::test]
async fn a_bad_file_is_logged_and_changes_nothing() {
    let state = State::new().await;
    let proxy = state.serve(3, "");
    write(&proxy, ALICE, 2).await;
    for (config, error) in [
        ("[writes".into(), "didbot.toml"),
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
    assert_eq!(health(&proxy).await["config"], "stale");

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
        assert_eq!(admitted.iter().filter(|&&it| it == n).count(), 40, "account {n}");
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
        assert!(proxy.reload(&state.config(6, "")).await);
        assert_eq!(spent(&proxy, BOB).await.0, 1);
        answer.notify_one();
    };
    assert_eq!(tokio::join!(write(&proxy, BOB, 1), reload).0, [400]);
    assert_eq!(spent(&proxy, BOB).await.0, 0);
}
