//! The rule, against random servers: a paced client never repeats a write that landed, and never
//! holds a request that no limit which it was told of applies to.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::Extensions;
use didbot_pace::PaceMiddleware;
use futures_util::future::join_all;
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next};
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::script::{ANSWER_MS, Answer};
use crate::pace::sleep;

const PERIOD_MS: u64 = 600_000;
const USERS: &[&str] = &["alice", "bob"];
/// The account pays for none but `/notes`, and for that only if the server has a budget.
const PATHS: &[&str] =
    &["/xrpc/a.b.one1", "/xrpc/a.b.two2", "/v1/free", "/v2/free", "/login", "/notes"];

type UserAndPath = (&'static str, &'static str);

/// What becomes of the answer to a write that has landed.
#[derive(Clone, Copy, Debug)]
enum Fate {
    Plain,
    Redirect,
    Error,
    Lost,
    Silent,
    Cached,
}

#[derive(Clone, Debug)]
struct Write {
    key: UserAndPath,
    fate: Fate,
    sent: Vec<u64>,
    landed: u32,
}

struct RandomServer {
    start: Instant,
    has_budget: bool,
    dialect: u8,
    writes: Mutex<Vec<Write>>,
    /// The end of each fixed window, which admits two requests, and what is spent of it.
    windows: Mutex<HashMap<UserAndPath, (u64, u64)>>,
}

impl RandomServer {
    /// Tells that `left` of 2 remain for so many `seconds`.
    fn tell(&self, answer: Answer, left: u64, seconds: u64) -> Answer {
        match self.dialect {
            0 => answer,
            1 => answer.with("ratelimit", format!("limit=2, remaining={left}, reset={seconds}")),
            2 => answer.with("ratelimit", format!("\"day\";r={left};t={seconds}")),
            _ => (answer.with("ratelimit-limit", 2).with("ratelimit-remaining", left))
                .with("ratelimit-reset", seconds),
        }
    }

    fn answer(&self, index: usize) -> (Answer, Fate) {
        let now = self.start.elapsed().as_millis() as u64;
        let write = &mut self.writes.lock().unwrap()[index];
        write.sent.push(now);
        let mut answer = Answer::new(200);
        if let Some((ends_at, spent)) = self.windows.lock().unwrap().get_mut(&write.key) {
            if now >= *ends_at {
                (*ends_at, *spent) = (now + PERIOD_MS, 0);
            }
            *spent += 1;
            let seconds = (*ends_at - now).div_ceil(1_000);
            if *spent > 2 {
                let refusal = Answer::new(429).with("retry-after", seconds);
                return (self.tell(refusal, 0, seconds), Fate::Plain);
            }
            answer = self.tell(answer, 2 - *spent, seconds);
        }
        write.landed += 1;
        let answer = match write.fate {
            Fate::Redirect => Answer::new(429).with("retry-after", 60).redirected(),
            Fate::Error => Answer { status: 503, ..answer },
            Fate::Cached => Answer::new(200).with("ratelimit", "old;r=0;t=3600").with("age", 7200),
            _ => answer,
        };
        (answer, write.fate)
    }
}

#[async_trait::async_trait]
impl Middleware for RandomServer {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        if request.url().path() == "/xrpc/_budget" {
            let is_known = self.has_budget && request.headers().contains_key("authorization");
            let budget = json!({
                "ops": {"perHour": 60, "burst": 2, "remaining": 2},
                "routes": {"free": {"path": "/{version}/free", "payer": "nobody"}},
            });
            let answer = Answer::new(if is_known { 200 } else { 404 });
            return Ok(answer.give(&request, budget.to_string()).await);
        }
        match self.answer(request.headers()["x-index"].to_str().unwrap().parse().unwrap()) {
            (_, Fate::Lost) => Err(Error::middleware(std::io::Error::other("lost"))),
            (_, Fate::Silent) => pending().await,
            (answer, _) => Ok(answer.give(&request, String::new()).await),
        }
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn check(
    has_budget: bool,
    dialect: u8,
    limited: Vec<(&'static str, &'static str)>,
    writes: Vec<Write>,
) {
    let windows = Mutex::new(limited.iter().map(|&key| (key, (0, 0))).collect());
    let (start, script) = (Instant::now(), Mutex::new(writes.clone()));
    let server = Arc::new(RandomServer { start, has_budget, dialect, writes: script, windows });
    let pace = PaceMiddleware::new().with_max_resends(99);
    let client = ClientBuilder::new(reqwest::Client::new()).with(pace).with_arc(server.clone());
    let client = client.build();
    let sending = join_all(writes.iter().zip(0..).map(async |(write, index): (_, u64)| {
        sleep(1_000 * index).await;
        let (user, path) = write.key;
        let request = client.post(format!("http://127.0.0.1{path}")).header("x-index", index);
        let request = if path == "/login" { request } else { request.bearer_auth(user) };
        request.body(json!({"identifier": user}).to_string()).send().await
    }));
    // Some are never answered.
    _ = timeout(Duration::from_millis(25 * PERIOD_MS), sending).await;

    for (write, index) in server.writes.lock().unwrap().iter().zip(0..) {
        assert_eq!(write.landed, 1, "{write:?}");
        let has_limit = limited.contains(&write.key) || (has_budget && write.key.1 == "/notes");
        // An account's first request waits for its budget.
        assert!(has_limit || write.sent[0] <= 1_000 * index + ANSWER_MS, "{index}: {write:?}");
    }
}

fn write() -> impl Strategy<Value = Write> {
    use Fate::*;
    let fate = select(&[Plain, Plain, Plain, Redirect, Error, Lost, Silent, Cached][..]);
    ((select(USERS), select(PATHS)), fate).prop_map(|(key, fate)| Write {
        key,
        fate,
        sent: Vec::new(),
        landed: 0,
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn every_write_lands_once_and_only_a_request_with_a_limit_is_held(
        has_budget: bool,
        dialect in 0..4_u8,
        limited in vec((select(USERS), select(PATHS)), 0..5),
        writes in vec(write(), 1..40),
    ) {
        check(has_budget, dialect, limited, writes);
    }
}
