//! The admin listener: the status page, `/health`, `/metrics` and `/reload`.

mod access;
mod census;
pub(crate) mod handles;
mod health;
pub(crate) mod history;
mod page;
mod reload;
mod search;
mod standing;
mod state;

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{RawQuery, State},
    middleware::{from_fn_with_state, map_response},
    response::{Html, IntoResponse},
    routing::{get, post},
};
use http::{StatusCode, Uri, header::CONTENT_TYPE};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::runtime::RuntimeMetrics;

use self::{
    health::Health,
    page::Page,
    search::{Search, search},
};
pub(crate) use self::{
    reload::entity_tag,
    state::{Admin, Current, ReloadRequest},
};

/// What `/metrics` is made from.
pub(crate) struct Metrics {
    pub(crate) exporter: PrometheusHandle,
    pub(crate) workers: Vec<RuntimeMetrics>,
}

/// The listener's routes. This also starts to count the PDS's accounts, which they report.
pub(crate) fn router(admin: Arc<Admin>, sources: Metrics) -> Router {
    tokio::spawn(Arc::clone(&admin).count_accounts());
    Router::new()
        .route("/", get(overview))
        .route("/account", get(account))
        .route("/refresh.mjs", get(refresh_script))
        .route("/reload", post(reload::reload))
        .fallback(not_found)
        .layer(from_fn_with_state(Arc::clone(&admin), access::require_known_host))
        // These name no account, so a monitor may ask for them by any name.
        .route("/health", get(health))
        .route("/health/strict", get(strict_health))
        .route("/metrics", get(metrics).layer(Extension(Arc::new(sources))))
        .layer(map_response(access::add_headers))
        .with_state(admin)
}

async fn overview(State(admin): State<Arc<Admin>>) -> Html<String> {
    Html(page::overview(&Page::new(admin).await).await.into_string())
}

async fn account(State(admin): State<Arc<Admin>>, RawQuery(query): RawQuery) -> Html<String> {
    let mut fields = form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    let pasted = fields.find(|(name, _)| name == "q").unwrap_or_default().1;
    // Both may have to wait for a PDS that hangs.
    let (page, found) = tokio::join!(Page::new(Arc::clone(&admin)), search(&admin, &pasted));
    let markup = match found {
        Search::Found(payer) => page::payer(&page, &pasted, &payer).await,
        Search::Missed { miss, similar } => page::missed(&page, &pasted, miss, &similar).await,
    };
    Html(markup.into_string())
}

async fn not_found(State(admin): State<Arc<Admin>>, uri: Uri) -> impl IntoResponse {
    (StatusCode::NOT_FOUND, Html(Page::new(admin).await.not_found(uri.path()).into_string()))
}

async fn refresh_script() -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/javascript; charset=utf-8")], page::REFRESH_SCRIPT)
}

/// It is 200 even when degraded. A replica that took over would have the same PDS and the same
/// store, and a restart would only add an outage.
async fn health(state: State<Arc<Admin>>) -> impl IntoResponse {
    (StatusCode::OK, strict_health(state).await)
}

async fn strict_health(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    let health = Health::check(&admin, &admin.current()).await;
    let status = if health.is_ok() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, [(CONTENT_TYPE, "application/json")], health.to_json().to_string())
}

async fn metrics(
    State(admin): State<Arc<Admin>>,
    Extension(sources): Extension<Arc<Metrics>>,
) -> impl IntoResponse {
    Health::check(&admin, &admin.current()).await.set_gauges();
    let tasks: usize = sources.workers.iter().map(RuntimeMetrics::num_alive_tasks).sum();
    metrics::gauge!("didbot_proxy_tasks").set(tasks as f64);
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], sources.exporter.render())
}
