//! The README's first code, which is the start of this file.

use axum::{Router, routing::post};
use didbot_serve::write_meter::{ConfigError, WriteMeterLayer, WritesSection};

fn app(writes: WritesSection) -> Result<Router, ConfigError> {
    Ok(Router::new().route("/notes", post("noted")).layer(WriteMeterLayer::new(&writes)?))
}

#[tokio::test]
async fn the_one_line_meters_an_ordinary_router() {
    use axum::{body::Body, http::Request};
    use didbot_serve::write_meter::Account;
    use tower::ServiceExt;

    let shown = include_str!("../../../README.md").split("```").nth(1).unwrap();
    assert!(include_str!("readme.rs").contains(shown.strip_prefix("rust\n").unwrap()));

    let app = app(WritesSection { ops_per_hour: Some(1), ..Default::default() }).unwrap();
    let add_note = async |account: &str| {
        let request = Request::post("/notes").extension(account.parse::<Account>().unwrap());
        app.clone().oneshot(request.body(Body::from("hello")).unwrap()).await.unwrap().status()
    };
    for _ in 0..1_000 {
        assert_eq!(add_note("alice").await, 200);
    }
    assert_eq!([add_note("alice").await, add_note("bob").await], [429, 200]);
}
