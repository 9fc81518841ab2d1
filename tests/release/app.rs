// `run` puts the README's snippet above this, in a project of its own.

#[derive(serde::Deserialize)]
struct MyConfig {
    writes: WritesSection,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    use axum::{Extension, body::Body, http::Request};
    use didbot_serve::write_meter::Account;
    use tower::ServiceExt;

    let config: MyConfig = toml::from_str(&std::fs::read_to_string("app.toml")?)?;
    let app = app(config.writes)?.layer(Extension("alice".parse::<Account>()?));
    // Four of these are the whole burst of bytes.
    for status in [200, 200, 200, 200, 429] {
        let request = Request::post("/notes").body(Body::from(vec![0; 2 << 20]))?;
        assert_eq!(app.clone().oneshot(request).await?.status(), status);
    }
    Ok(())
}
