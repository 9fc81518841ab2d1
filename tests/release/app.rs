// `run` puts the README's snippet above this, in a project of its own.

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    use axum::{body::Body, middleware::map_request, routing::post};
    use tower::ServiceExt;

    let auth = async |mut request: Request| {
        identify(&mut request, "alice").expect("it is an account");
        request
    };
    let router = Router::new().route("/projects/{project}/items", post(async || "added"));
    let app = metered(router)?.layer(map_request(auth));
    let batch = format!(r#"{{"items": {:?}}}"#, [0; 200]);
    for status in [200, 200, 200, 200, 200, 429] {
        let request = Request::post("/projects/7/items").body(Body::from(batch.clone()))?;
        assert_eq!(app.clone().oneshot(request).await?.status(), status);
    }
    Ok(())
}
