//! The admin listener: `/health`, `/metrics` and the status page.

pub(crate) mod handles;
mod health;
pub(crate) mod history;
mod page;

use std::{sync::Arc, time::Duration};

use axum_core::body::Body;
use didbot_serve::write_meter::config::Settings;
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY},
};
use hyper::body::Incoming;
use metrics_exporter_prometheus::PrometheusHandle;
use percent_encoding::percent_decode_str;
use tokio::{runtime::RuntimeMetrics, sync::watch, time::sleep};

use self::health::Health;
use crate::{
    admin::{handles::Handles, history::History},
    answer,
    journal::Journal,
    pds::Client,
    proxy::Shared,
};

/// The PDS takes 10 requests a second from one address, and this leaves it half of them.
const HANDLES_PER_SECOND: usize = 5;

/// What the proxy runs on now. A reload replaces it.
#[derive(Clone)]
pub(crate) struct Current {
    pub(crate) shared: Arc<Shared>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) upstream: Arc<Client>,
    /// Whether the last reload failed, so that the file is not what the proxy runs on.
    pub(crate) is_stale: bool,
}

pub(crate) struct Admin {
    pub(crate) current: watch::Receiver<Current>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) history: Arc<History>,
    pub(crate) handles: Handles,
}

/// What `/metrics` is made from.
pub(crate) struct Metrics {
    pub(crate) exporter: PrometheusHandle,
    pub(crate) workers: Vec<RuntimeMetrics>,
}

impl Admin {
    pub(crate) async fn handle(
        self: &Arc<Self>,
        request: Request<Incoming>,
        metrics: &Metrics,
    ) -> Response<Body> {
        const HTML: &str = "text/html; charset=utf-8";
        let current = self.current.borrow().clone();
        let health = Health::check(&current, &self.journal);
        let ok = |content_type, text| answer::with_type(StatusCode::OK, content_type, text);

        let mut response = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                let mut response =
                    answer::error(StatusCode::METHOD_NOT_ALLOWED, "InvalidRequest", "Use GET");
                response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
                response
            }
            "/" => ok(HTML, page::overview(self, &current, &health.await).await),
            "/account" => {
                let name = searched_name(request.uri().query().unwrap_or_default());
                ok(HTML, page::account(self, &current, &name).await)
            }
            // It is 200 even when degraded. A replica that took over would have the same PDS and
            // the same store, and a restart would only add an outage.
            "/health" => ok("application/json", health.await.to_json().to_string()),
            "/metrics" => {
                health.await.set_gauges();
                let tasks: usize =
                    metrics.workers.iter().map(RuntimeMetrics::num_alive_tasks).sum();
                metrics::gauge!("didbot_proxy_tasks").set(tasks as f64);
                ok("text/plain; version=0.0.4; charset=utf-8", metrics.exporter.render())
            }
            _ => answer::error(StatusCode::NOT_FOUND, "NotFound", "Try /, /health or /metrics"),
        };
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(
            CONTENT_SECURITY_POLICY,
            HeaderValue::from_static(
                "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
            ),
        );
        response
    }

    /// Keeps learning the handles of the accounts that write, so that the journal has them.
    pub(crate) async fn collect_handles(self: Arc<Self>) {
        loop {
            sleep(Duration::from_secs(1)).await;
            let ([_, day], now) = (self.history.periods(), self.journal.timeline.now());
            let recent = day.slots(now).rev().take(2).flatten().flat_map(|slot| slot.accounts());
            let due =
                Vec::from_iter(recent.filter(|it| self.handles.claim(it)).take(HANDLES_PER_SECOND));
            let upstream = Arc::clone(&self.current.borrow().upstream);
            for account in due {
                self.handles.refresh(account, &upstream).await;
            }
        }
    }
}

/// The field `q` of a form, without the `@` that people write before a handle.
fn searched_name(query: &str) -> String {
    let field = query.split('&').find_map(|field| field.strip_prefix("q=")).unwrap_or_default();
    let field = field.replace('+', " ");
    percent_decode_str(&field).decode_utf8_lossy().trim().trim_start_matches('@').into()
}
