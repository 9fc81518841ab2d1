//! The admin listener: `/health`, `/metrics` and the status page.

mod chart;
mod history;
mod page;

use std::sync::Arc;

use axum_core::body::Body;
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY},
};
use hyper::body::Incoming;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::runtime::RuntimeMetrics;

pub(crate) use self::history::History;
use crate::{answer, proxy::Shared};

pub(crate) struct Admin {
    shared: Arc<Shared>,
    metrics: PrometheusHandle,
    workers: Vec<RuntimeMetrics>,
}

impl Admin {
    pub(crate) fn new(
        shared: Arc<Shared>,
        metrics: PrometheusHandle,
        workers: Vec<RuntimeMetrics>,
    ) -> Self {
        Self { shared, metrics, workers }
    }

    pub(crate) fn handle(&self, request: &Request<Incoming>) -> Response<Body> {
        let Shared { meter, history, .. } = &*self.shared;
        let ok = |content_type, text| answer::with_type(StatusCode::OK, content_type, text);

        let mut response = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                let mut response =
                    answer::error(StatusCode::METHOD_NOT_ALLOWED, "InvalidRequest", "Use GET");
                response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
                response
            }
            "/" => ok("text/html; charset=utf-8", page::render(meter, &history.last_hour())),
            "/health" => {
                let mode = if meter.is_enforced() { "enforce" } else { "shadow" };
                let mut health = serde_json::json!({ "status": "ok", "mode": mode });
                // Still 200: reads pass, and every replica that could take over has the same store.
                if let Some(is_up) = meter.is_store_up() {
                    health["status"] = if is_up { "ok" } else { "degraded" }.into();
                    health["store"] = if is_up { "up" } else { "down" }.into();
                }
                ok("application/json", health.to_string())
            }
            "/metrics" => {
                let tasks: usize = self.workers.iter().map(RuntimeMetrics::num_alive_tasks).sum();
                metrics::gauge!("didbot_proxy_tasks").set(tasks as f64);
                ok("text/plain; version=0.0.4; charset=utf-8", self.metrics.render())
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
}
