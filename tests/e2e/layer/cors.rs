//! What a page from another origin can read of a refusal, in a real browser.

use axum::{Extension, Router, response::Html, routing::post};
use http::HeaderName;
use serde_json::{Value, json};
use tokio::{net::TcpListener, process::Command};
use tower_http::cors::{Any, CorsLayer};

use crate::harness::{
    app::{account, meter},
    chromium,
};

const CONFIG: &str = "
    routes.add = { path = '/{order}/notes' }
    windows.one = { limit = 1, period = '1m', scope = 'order', routes = ['add'] }";

/// Writes twice under each prefix, with a header that needs a preflight, and shows what it can read
/// of the second answer.
const PAGE: &str = r#"<script type="module">
    const read = async (order) => {
        const write = () => fetch(`API/${order}/notes`, { method: "POST", headers: { "x-api-key": "k" } });
        const admitted = (await write()).headers.get("ratelimit-remaining");
        const refused = await write().catch(() => null);
        if (!refused) return { admitted, refused };
        const waits = ["retry-after", "retry-after-ms", "ratelimit-name"].map((name) => refused.headers.get(name));
        return { admitted, refused: [refused.status, (await refused.json()).error], waits };
    };
    const seen = {};
    for (const order of ["outside", "inside", "own-list", "whole-list"]) seen[order] = await read(order);
    document.documentElement.innerHTML = `<pre>${JSON.stringify(seen)}</pre>`;
</script>"#;

async fn serve(router: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

/// What the page at `url` has put into its `pre`.
async fn browse(url: &str) -> Value {
    let dir = tempfile::TempDir::new().unwrap();
    let output = Command::from(chromium(dir.path()))
        // Virtual time stands still while a fetch is under way.
        .args(["--virtual-time-budget=10000", "--dump-dom", url])
        .output();
    let dom = String::from_utf8(output.await.expect("chromium is on PATH").stdout).unwrap();
    let shown = dom.split_once("<body><pre>").and_then(|(_, rest)| rest.split_once("</pre>"));
    shown.unwrap_or_else(|| panic!("the page did not finish: {dom}")).0.parse().unwrap()
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_page_reads_the_refusal_and_its_wait_only_if_cors_is_added_after_the_meter() {
    let meter = meter(CONFIG).0.layer();
    let notes = |order| Router::new().route(&format!("/{order}/notes"), post(async || "noted"));
    let cors = CorsLayer::new().allow_origin(Any).allow_headers(Any);
    let exposing = |names: &[&'static str]| {
        cors.clone()
            .expose_headers(Vec::from_iter(names.iter().copied().map(HeaderName::from_static)))
    };
    let whole_list = exposing(&["x-request-id", "retry-after", "retry-after-ms", "ratelimit-name"]);
    let api = Router::new()
        .merge(notes("outside").layer(meter.clone()).layer(cors.clone()))
        .merge(notes("inside").layer(cors.clone()).layer(meter.clone()))
        .merge(notes("own-list").layer(meter.clone()).layer(exposing(&["x-request-id"])))
        .merge(notes("whole-list").layer(meter).layer(whole_list))
        .layer(Extension(account("alice")));
    let page = PAGE.replace("API", &serve(api).await);

    let seen = browse(&serve(Router::new().fallback(Html(page))).await).await;
    let (refused, waits) = (json!([429, "RateLimitExceeded"]), json!(["60", "60000", "one"]));
    assert_eq!(
        seen,
        json!({
            "outside": {"admitted": "0", "refused": refused, "waits": waits},
            "inside": {"admitted": "0", "refused": null},
            // tower-http puts its own list of exposed headers in place of the meter's.
            "own-list": {"admitted": null, "refused": refused, "waits": [null, null, null]},
            "whole-list": {"admitted": null, "refused": refused, "waits": waits},
        })
    );
}
