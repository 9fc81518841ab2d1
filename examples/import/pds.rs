//! A paced, logged-in client of a PDS.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use didbot_pace::{Budget, PaceMiddleware, Pacer, Wait};
use http::{Extensions, StatusCode, header};
use reqwest::{Client, Request, Response, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

/// A batch is charged once all of it has arrived, and that may take a while.
const MARGIN: Duration = Duration::from_secs(2);
/// A wait from this length on is announced.
const LONG_WAIT: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_mins(5);

pub(crate) struct Pds {
    pub(crate) did: String,
    pub(crate) pacer: Pacer,
    url: Url,
    client: ClientWithMiddleware,
}

impl Pds {
    pub(crate) async fn log_in(
        url: Url,
        account: &str,
        password: &str,
        on_wait: impl Fn(&Wait) + Send + Sync + 'static,
    ) -> Result<Self> {
        let http = Client::builder().timeout(TIMEOUT).build()?;
        let login = http.post(url.join("/xrpc/com.atproto.server.createSession")?);
        let login = login.json(&json!({"identifier": account, "password": password}));
        let session = async { anyhow::Ok(success(login.send().await?).await?.json().await?) };
        let session: Session = session.await.with_context(|| format!("cannot log in to {url}"))?;

        let told =
            http.get(url.join("/xrpc/_budget")?).bearer_auth(&session.access_jwt).send().await?;
        let budget = match told.status() {
            StatusCode::OK => told.json().await.context("cannot read the budget")?,
            _ => Budget::builder().build()?,
        };
        let (did, pacer) = (session.did.clone(), Pacer::new(budget).with_margin(MARGIN));
        let refresh = url.join("/xrpc/com.atproto.server.refreshSession")?;
        let signer = Signer { http: http.clone(), refresh, session: Mutex::new(session) };
        // The pacer goes first: a token may expire while a request waits for its turn.
        let client = ClientBuilder::new(http)
            .with(PaceMiddleware::new().with_pacer(pacer.clone()).on_wait(LONG_WAIT, on_wait))
            .with(signer)
            .build();
        Ok(Self { did, pacer, url, client })
    }

    pub(crate) async fn apply_writes(&self, body: String) -> Result<()> {
        let request = self.client.post(self.url.join("/xrpc/com.atproto.repo.applyWrites")?);
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body);
        success(request.send().await?).await?;
        Ok(())
    }

    pub(crate) async fn record(&self, collection: &str, rkey: &str) -> Result<Option<Value>> {
        let mut url = self.url.join("/xrpc/com.atproto.repo.getRecord")?;
        let query = [("repo", &*self.did), ("collection", collection), ("rkey", rkey)];
        url.query_pairs_mut().extend_pairs(query);
        match success(self.client.get(url).send().await?).await {
            Err(failure) if failure.error == "RecordNotFound" => Ok(None),
            found => Ok(Some(found?.json::<Value>().await?["value"].take())),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Session {
    did: String,
    access_jwt: String,
    refresh_jwt: String,
}

/// Signs each request, and renews the session when it has expired: an import can take days.
struct Signer {
    http: Client,
    refresh: Url,
    session: Mutex<Session>,
}

#[async_trait::async_trait]
impl Middleware for Signer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let signed = |session: &Session| {
            let request = request.try_clone().ok_or_else(|| anyhow!("the body is a stream"))?;
            let request = reqwest::RequestBuilder::from_parts(self.http.clone(), request);
            Ok::<_, Error>(request.bearer_auth(&session.access_jwt).build()?)
        };
        let mut session = self.session.lock().await;
        let response = next.clone().run(signed(&session)?, extensions).await?;
        if response.status() != StatusCode::BAD_REQUEST {
            return Ok(response);
        }
        let body = response.bytes().await?;
        if Failure::read(StatusCode::BAD_REQUEST, &body).error != "ExpiredToken" {
            let mut response = http::Response::new(body);
            *response.status_mut() = StatusCode::BAD_REQUEST;
            return Ok(response.into());
        }
        let refresh = self.http.post(self.refresh.clone()).bearer_auth(&session.refresh_jwt);
        *session = success(refresh.send().await?).await.map_err(Error::middleware)?.json().await?;
        next.run(signed(&session)?, extensions).await
    }
}

/// An XRPC error.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("the PDS answered {error}: {message}")]
struct Failure {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    #[serde(default)]
    message: String,
}

impl Failure {
    fn read(status: StatusCode, body: &[u8]) -> Self {
        let other =
            |_| Self { status, error: status.to_string(), message: "not an XRPC error".into() };
        Self { status, ..serde_json::from_slice(body).unwrap_or_else(other) }
    }
}

/// Whether the PDS rejected a write for what is in it.
pub(crate) fn is_invalid(error: &anyhow::Error) -> bool {
    let statuses = [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE];
    error.downcast_ref::<Failure>().is_some_and(|failure| statuses.contains(&failure.status))
}

async fn success(response: Response) -> Result<Response, Failure> {
    match response.status() {
        status if status.is_success() => Ok(response),
        status => Err(Failure::read(status, &response.bytes().await.unwrap_or_default())),
    }
}
