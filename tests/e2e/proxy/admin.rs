//! Shadow mode, and the admin listener that an operator watches it on.

use serde_json::json;

use super::*;

const ADMIN: &str = "proxy.admin_listen = '127.0.0.1:0'";
const MARKUP: &str = "did:x:</code><img src=x onerror=alert(1)>&amp;";

/// Three writes that fit, two that do not, and one with no token.
async fn write_too_much(proxy: &Program) -> Vec<u16> {
    let anonymous = client().post(format!("{}{CREATE}", proxy.url));
    let mut statuses = Vec::new();
    for request in (0..5).map(|_| post(proxy, CREATE, MARKUP)).chain([anonymous]) {
        statuses.push(json_of(request.body("{}")).await.0);
    }
    statuses
}

async fn get(proxy: &Program, path: &str) -> String {
    let response = client().get(format!("{}{path}", proxy.admin_url)).send().await.unwrap();
    response.error_for_status().unwrap().text().await.unwrap()
}

#[track_caller]
fn assert_totals(page: &str, refused: &str, totals: [u32; 3]) {
    for (id, total) in ["admitted", refused, "unidentified"].into_iter().zip(totals) {
        assert!(page.contains(&format!(r#"<dd id="{id}">{total}</dd>"#)), "{id} in {page}");
    }
}

#[tokio::test]
async fn shadow_mode_counts_what_enforcing_counts_but_forwards_it_all() {
    for (mode, statuses) in [("enforce", [200, 200, 200, 429, 429, 401]), ("shadow", [200; 6])] {
        let proxy =
            in_front_of(echo(), &frozen(3, &format!("{ADMIN}\nmeter.mode = '{mode}'"))).await;
        assert_eq!(write_too_much(&proxy).await, statuses);

        let page = get(&proxy, "/").await;
        assert_totals(&page, if mode == "shadow" { "shadow" } else { "refused" }, [3, 2, 1]);
        assert!(page.contains("&lt;img src=x") && !page.contains("<img"), "{page}");
        let health: Value = serde_json::from_str(&get(&proxy, "/health").await).unwrap();
        assert_eq!((&health["status"], &health["mode"]), (&json!("ok"), &json!(mode)));

        let metrics = get(&proxy, "/metrics").await;
        let has =
            |part, value| metrics.lines().any(|line| line.contains(part) && line.ends_with(value));
        assert!(has(r#"limit="ops""#, " 2") && has("unidentified_writes_total", " 1"), "{metrics}");
        assert!(has("upstream_failures_total", " 0"), "{metrics}");
        assert!(!metrics.contains("did:"), "{metrics}");
    }
}

#[tokio::test]
async fn the_admin_pages_are_not_on_the_public_listener() {
    let proxy = in_front_of(Router::new(), ADMIN).await;
    let response = client().get(format!("{}/metrics", proxy.url)).send().await.unwrap();
    assert_eq!(response.status(), 404);
}

#[tokio::test]
async fn pages_answer_only_to_known_names_and_monitors_to_any() {
    let proxy = in_front_of(echo(), ADMIN).await;
    let status = async |host: &str, path: &str| {
        let request = client().get(format!("{}{path}", proxy.admin_url)).header("host", host);
        request.send().await.unwrap().status()
    };
    for path in ["/", "/account?q=did:plc:alice", "/wrong"] {
        assert_eq!(status("meter.test:3002", path).await, 403, "{path}");
    }
    for path in ["/health", "/health/strict", "/metrics"] {
        assert_eq!(status("meter.test:3002", path).await, 200, "{path}");
    }
    assert_eq!(status("localhost:9000", "/").await, 200);
    assert!(proxy.reload(&format!("{ADMIN}\nproxy.admin_hosts = ['meter.test']")).await);
    assert_eq!(status("meter.test:3002", "/").await, 200);
}
