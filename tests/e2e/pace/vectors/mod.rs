//! Makes `clients/vectors.json`, which every pacer must reproduce, from the Rust middleware.
//!
//! A case is a scripted server and some requests. Its results are the milliseconds at which the
//! pacer sends each request and fetches the budget. `UPDATE_VECTORS=1` rewrites the file.

mod cases;
mod rule;
mod script;

use std::{
    env, fs,
    sync::{Arc, Mutex},
};

use axum::http::Extensions;
use didbot_pace::{PaceError, PaceMiddleware};
use futures_util::future::join_all;
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next};
use serde_json::{Value, json};
use tokio::time::Instant;

use self::script::{ANSWER_MS, Answer, Case};
use super::sleep;
use crate::harness::app::ms;

const FILE: &str = "../clients/vectors.json";

/// Answers as a case says, and records in it when it was asked.
struct ScriptedServer {
    case: Mutex<Case>,
    start: Instant,
}

impl ScriptedServer {
    fn answer(&self, request: &reqwest::Request) -> (Answer, String) {
        let (now, case) =
            (self.start.elapsed().as_millis() as u64, &mut *self.case.lock().unwrap());
        if request.url().path() == case.budget_path.unwrap_or("/xrpc/_budget") {
            case.fetched.push(now);
            return match case.budgets.iter().rfind(|told| told.from <= now) {
                Some(told) => (Answer::new(200), told.budget.to_string()),
                None => (Answer::new(404), String::new()),
            };
        }
        let index: usize = request.headers()["x-index"].to_str().unwrap().parse().unwrap();
        let script = &mut case.requests[index];
        script.sent.push(now);
        let answer = script.answers.get(script.sent.len() - 1).cloned();
        (answer.unwrap_or(Answer::new(200)), String::new())
    }
}

#[async_trait::async_trait]
impl Middleware for ScriptedServer {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let (answer, body) = self.answer(&request);
        Ok(answer.give(&request, body).await)
    }
}

/// Runs a case, and fills in its results.
async fn run(case: Case) -> Case {
    let mut pace = PaceMiddleware::new().with_margin(ms(case.margin_ms));
    pace = case.max_wait_ms.map(ms).into_iter().fold(pace, PaceMiddleware::with_max_wait);
    pace = case.budget_path.into_iter().fold(pace, PaceMiddleware::with_budget_path);
    let requests = case.requests.clone();
    let server = Arc::new(ScriptedServer { case: Mutex::new(case), start: Instant::now() });
    let client = ClientBuilder::new(reqwest::Client::new()).with(pace).with_arc(server.clone());
    let client = client.build();
    join_all(requests.into_iter().enumerate().map(async |(index, script)| {
        sleep(script.at).await;
        let url = format!("http://127.0.0.1{}", script.path);
        let mut request = client.request(script.method.parse().unwrap(), url);
        for (name, value) in script.headers {
            request = request.header(name, value);
        }
        let result = match request.header("x-index", index).body(script.body).send().await {
            Ok(response) => json!(response.status().as_u16()),
            Err(Error::Middleware(error)) => json!(error.downcast::<PaceError>().unwrap().limit()),
            Err(error) => panic!("{error}"),
        };
        server.case.lock().unwrap().requests[index].result = result;
    }))
    .await;
    server.case.lock().unwrap().clone()
}

/// A case as JSON, with a line for each key and each request, so that a diff is easy to read.
fn to_text(case: &Case) -> String {
    let Value::Object(mut keys) = json!(case) else { unreachable!() };
    let name = format!("\"name\": {}", keys.remove("name").unwrap());
    keys.remove("requests");
    let keys = keys.iter().map(|(key, value)| format!("\"{key}\": {value}"));
    let requests = case.requests.iter().map(|request| serde_json::to_string(request).unwrap());
    let requests =
        format!("\"requests\": [\n    {}\n  ]", Vec::from_iter(requests).join(",\n    "));
    let lines = [name].into_iter().chain(keys).chain([requests]);
    format!("{{\n  {}\n}}", Vec::from_iter(lines).join(",\n  "))
}

#[tokio::test(start_paused = true)]
async fn the_shared_vectors_are_what_the_rust_pacer_does() {
    let mut cases = Vec::new();
    for case in cases::all() {
        cases.push(to_text(&run(case).await));
    }
    let made = format!("{{\"answerMs\": {ANSWER_MS}, \"cases\": [{}]}}\n", cases.join(", "));
    if env::var_os("UPDATE_VECTORS").is_some() {
        fs::write(FILE, &made).unwrap();
    }
    let stored = fs::read_to_string(FILE).unwrap();
    let difference = stored.lines().zip(made.lines()).find(|(stored, made)| stored != made);
    assert!(
        stored.lines().eq(made.lines()),
        "{FILE} is stale; run this test with UPDATE_VECTORS=1. First difference: {difference:#?}"
    );
}
