//! The form of a case. Its JSON is the format of `clients/vectors.json`. Times are milliseconds.

use std::collections::BTreeMap;

use reqwest::ResponseBuilderExt;
use serde::Serialize;
use serde_json::{Value, json};

use crate::pace::sleep;

/// How long the server takes to answer, unless an answer says otherwise.
pub const ANSWER_MS: u64 = 10;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Case {
    pub name: &'static str,
    pub margin_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_wait_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget_path: Option<&'static str>,
    /// A fetch gets the last of these whose time has come, or else a 404.
    pub budgets: Vec<ToldBudget>,
    pub requests: Vec<Request>,
    /// Result: when the budget was fetched.
    pub fetched: Vec<u64>,
}

#[derive(Clone, Serialize)]
pub struct ToldBudget {
    pub from: u64,
    pub budget: Value,
}

#[derive(Clone, Default, Serialize)]
pub struct Request {
    /// When the app makes it. Requests of the same moment are made in the order of the list.
    pub at: u64,
    /// Result: when it was sent, and resent.
    pub sent: Vec<u64>,
    /// Result: the status that the app got, or the limit that the pacer's error named.
    pub result: Value,
    pub method: &'static str,
    pub path: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<&'static str, String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub body: String,
    /// The answer to each sending. After these comes a 200 with no headers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<Answer>,
}

#[derive(Clone, Serialize)]
pub struct Answer {
    pub status: u16,
    pub after: u64,
    /// Whether the client gets it only after it has followed a redirect.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub redirected: bool,
    pub headers: BTreeMap<&'static str, String>,
}

impl Case {
    /// A case whose server tells no budget.
    pub fn new(name: &'static str) -> Self {
        Self { name, margin_ms: 100, ..Self::default() }
    }

    pub fn budget(self, budget: Value) -> Self {
        self.budget_from(0, budget)
    }

    pub fn budget_from(mut self, from: u64, budget: Value) -> Self {
        serde_json::from_value::<didbot_pace::Budget>(budget.clone()).unwrap();
        self.budgets.push(ToldBudget { from, budget });
        self
    }

    pub fn send(mut self, requests: impl IntoIterator<Item = Request>) -> Self {
        self.requests.extend(requests);
        self
    }
}

impl Request {
    pub fn get(path: &str) -> Self {
        Self { method: "GET", path: path.into(), ..Self::default() }
    }

    pub fn post(path: &str, body: impl ToString) -> Self {
        Self { method: "POST", body: body.to_string(), ..Self::get(path) }
    }

    /// A request of the method `com.atproto.repo.{name}`.
    pub fn repo(name: &str, body: impl ToString) -> Self {
        Self::post(&format!("/xrpc/com.atproto.repo.{name}"), body)
    }

    /// An `applyWrites` with a write in each of these collections.
    pub fn batch(collections: &[&str]) -> Self {
        let writes = collections.iter().map(|collection| json!({"collection": collection}));
        Self::repo("applyWrites", json!({"writes": Vec::from_iter(writes)}))
    }

    pub fn at(self, at: u64) -> Self {
        Self { at, ..self }
    }

    pub fn by(mut self, token: &str) -> Self {
        self.headers.insert("authorization", format!("Bearer {token}"));
        self
    }

    pub fn answer(mut self, answer: Answer) -> Self {
        self.answers.push(answer);
        self
    }

    pub fn times(self, count: usize) -> Vec<Self> {
        vec![self; count]
    }
}

impl Answer {
    pub fn new(status: u16) -> Self {
        Self { status, after: ANSWER_MS, redirected: false, headers: BTreeMap::new() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn after(self, after: u64) -> Self {
        Self { after, ..self }
    }

    pub fn redirected(self) -> Self {
        Self { redirected: true, ..self }
    }

    /// Answers `request` when the time has come.
    pub async fn give(self, request: &reqwest::Request, body: String) -> reqwest::Response {
        sleep(self.after).await;
        let url = request.url().join(if self.redirected { "/elsewhere" } else { "" }).unwrap();
        let mut response = http::Response::builder().status(self.status).url(url);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        response.body(body).unwrap().into()
    }
}
