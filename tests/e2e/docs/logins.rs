//! The manual's recipe for logins, with its config and its lines for Caddy and nginx.

use std::net::{IpAddr, SocketAddr};

use axum::{Router, routing::post};
use http::StatusCode;
use tokio::net::TcpListener;

use crate::harness::{
    app::meter,
    front::{caddy, nginx},
};

const PAGE: &str = include_str!("../../../docs/recipes.md");
const HEADERS: [&str; 5] =
    ["x-forwarded-for", "x-real-ip", "forwarded", "cf-connecting-ip", "true-client-ip"];

fn block(language: &str) -> &'static str {
    let recipe = PAGE.split_once("## Logins").unwrap().1;
    recipe.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}

/// The callers are on loopback too, so only the one address that a front has is trusted.
async fn serve() -> String {
    let config = format!("addresses.trusted_proxies = ['127.0.0.1']\n{}", block("toml"));
    let log_in = async |password: String| {
        if password == "right" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
    };
    let app = Router::new().route("/login", post(log_in)).layer(meter(&config).0.layer());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

/// Logs in from 127.0.0.`host`, with every header claiming to be `claim`.
async fn log_in(url: &str, host: u8, claim: &str, password: &'static str) -> u16 {
    let client =
        reqwest::Client::builder().no_proxy().local_address(IpAddr::from([127, 0, 0, host]));
    let request = client.build().unwrap().post(format!("{url}/login")).body(password);
    let request = HEADERS.iter().fold(request, |request, name| request.header(*name, claim));
    let request = request.header("x-forwarded-for", format!("{claim}, 127.0.0.1"));
    request.send().await.unwrap().status().as_u16()
}

async fn assert_only_the_callers_own_failures_count(url: &str) {
    for _ in 0..6 {
        assert_eq!(log_in(url, 2, "127.0.0.3", "right").await, 200);
    }
    for claim in ["127.0.0.3", "127.0.0.1", "192.0.2.1", "unknown", ""] {
        assert_eq!(log_in(url, 2, claim, "wrong").await, 401);
    }
    assert_eq!(log_in(url, 2, "192.0.2.2", "right").await, 429);
    for _ in 0..5 {
        assert_eq!(log_in(url, 3, "127.0.0.2", "wrong").await, 401);
    }
}

#[tokio::test]
async fn no_header_changes_who_pays_behind_no_proxy() {
    assert_only_the_callers_own_failures_count(&format!("http://{}", serve().await)).await;
}

#[tokio::test]
#[ignore = "needs Caddy and nginx"]
async fn no_header_changes_who_pays_behind_caddy_or_nginx() {
    let lines = async |language| block(language).replace("127.0.0.1:3000", &serve().await);
    for front in [caddy(&lines("caddyfile").await).await, nginx("", &lines("nginx").await).await] {
        assert_only_the_callers_own_failures_count(&front.url).await;
    }
}
