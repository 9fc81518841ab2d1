//! The questions that the proxy itself asks of the PDS.

use std::time::Duration;

use axum_core::body::Body;
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, header::AUTHORIZATION, request::Builder};
use http_body_util::{BodyExt, Limited};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::timeout;

use super::{
    client::{Client, X_FORWARDED_FOR},
    failure::Failure,
};

/// The most that `listRepos` gives at once.
const REPOS_PER_PAGE: usize = 1_000;
const UNRESOLVED: &str = "Could not resolve DID";
const MAX_ANSWER_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What `describeRepo` says of a handle or a DID.
pub(crate) enum Repo {
    Active(ActiveRepo),
    /// Deactivated or taken down. The PDS then tells neither its DID nor its handle.
    Inactive,
    NotFound,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ActiveRepo {
    pub(crate) did: String,
    pub(crate) handle: String,
    pub(crate) did_doc: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Server {
    pub(crate) did: String,
    pub(crate) blob_upload_limit: Option<u64>,
    /// Each starts with a dot.
    pub(crate) available_user_domains: Vec<String>,
}

/// The PDS lists repos by age, so new ones come after the last page's cursor.
#[derive(Deserialize)]
pub(crate) struct RepoPage {
    pub(crate) repos: Vec<ListedRepo>,
    pub(crate) cursor: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ListedRepo {
    pub(crate) did: String,
    pub(crate) active: Option<bool>,
}

impl RepoPage {
    pub(crate) fn is_last(&self) -> bool {
        self.cursor.is_none() || self.repos.len() < REPOS_PER_PAGE
    }
}

impl Client {
    /// The PDS limits requests by address. With `forwarded_for`, it counts this one against the
    /// caller who caused it.
    pub(crate) async fn describe_repo(
        &self,
        handle_or_did: &str,
        forwarded_for: Option<&HeaderValue>,
    ) -> Result<Repo, Failure> {
        let repo = utf8_percent_encode(handle_or_did, NON_ALPHANUMERIC);
        let mut request = Request::get(format!("/xrpc/com.atproto.repo.describeRepo?repo={repo}"));
        if let Some(addresses) = forwarded_for {
            request = request.header(X_FORWARDED_FOR, addresses);
        }
        let answer = self.ask(request).await?;
        if !matches!(answer.status, StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND) {
            return answer.parse("describeRepo").map(Repo::Active);
        }
        match answer.field("error").as_deref() {
            Some("RepoDeactivated" | "RepoTakendown") => Ok(Repo::Inactive),
            // The PDS has the account, but the directory of DIDs did not answer it.
            _ if answer.field("message").is_some_and(|text| text.starts_with(UNRESOLVED)) => {
                Err(Failure::broken("it could not resolve the account's DID"))
            }
            _ => Ok(Repo::NotFound),
        }
    }

    /// The handle's DID, wherever its account is hosted.
    pub(super) async fn resolve_handle(&self, handle: &str) -> Result<Option<String>, Failure> {
        let handle = utf8_percent_encode(handle, NON_ALPHANUMERIC);
        let target = format!("/xrpc/com.atproto.identity.resolveHandle?handle={handle}");
        Ok(self.ask(Request::get(target)).await?.field("did"))
    }

    pub(crate) async fn describe_server(&self) -> Result<Server, Failure> {
        let request = Request::get("/xrpc/com.atproto.server.describeServer");
        self.ask(request).await?.parse("describeServer")
    }

    pub(crate) async fn list_repos(&self, cursor: Option<&str>) -> Result<RepoPage, Failure> {
        let mut target = format!("/xrpc/com.atproto.sync.listRepos?limit={REPOS_PER_PAGE}");
        if let Some(cursor) = cursor {
            target += &format!("&cursor={}", utf8_percent_encode(cursor, NON_ALPHANUMERIC));
        }
        self.ask(Request::get(target)).await?.parse("listRepos")
    }

    /// The reference PDS answers 503 when it cannot reach its database.
    pub(crate) async fn health(&self) -> Result<StatusCode, Failure> {
        Ok(self.ask(Request::get("/xrpc/_health")).await?.status)
    }

    /// The name of the error that the PDS has for an access token.
    pub(super) async fn token_error(&self, token: &str) -> Result<Option<String>, Failure> {
        let request = Request::get("/xrpc/com.atproto.server.getSession");
        Ok(self.ask(request.header(AUTHORIZATION, format!("Bearer {token}"))).await?.field("error"))
    }

    async fn ask(&self, request: Builder) -> Result<Answer, Failure> {
        let answer = async {
            let request = request.body(Body::empty()).map_err(Failure::broken)?;
            let (head, body) = self.send(request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
            Ok(Answer { status: head.status, body: body.map_err(Failure::broken)?.to_bytes() })
        };
        timeout(TIMEOUT, answer).await.map_err(|_| Failure::Silent)?
    }
}

struct Answer {
    status: StatusCode,
    body: Bytes,
}

impl Answer {
    fn parse<T: DeserializeOwned>(&self, method: &str) -> Result<T, Failure> {
        if self.status != StatusCode::OK {
            return Err(Failure::broken(format!("{method} answered {}", self.status)));
        }
        serde_json::from_slice(&self.body).map_err(Failure::broken)
    }

    fn field(&self, name: &str) -> Option<String> {
        Some(serde_json::from_slice::<Value>(&self.body).ok()?[name].as_str()?.to_owned())
    }
}
