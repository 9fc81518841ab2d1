use std::error::Error;

use didbot_serve::write_meter::{Account, Refusal, RefusalKind, WriteMeter};
use tonic::{
    Code, Request, Status,
    body::Body,
    service::{InterceptorLayer, Routes},
    transport::{Server, server::TcpIncoming},
};
use tower::util::MapRequestLayer;

pub async fn serve(
    services: Routes,
    meter: WriteMeter,
    incoming: TcpIncoming,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    Server::builder()
        .layer(MapRequestLayer::new(as_post)) // in tonic, the first layer runs first
        .layer(InterceptorLayer::new(authenticate))
        .layer(meter.layer().on_refusal(as_status))
        .add_routes(services)
        .serve_with_incoming(incoming)
        .await?;
    Ok(())
}

/// tonic serves every HTTP method, and a `GET` would not be metered.
fn as_post(mut request: http::Request<Body>) -> http::Request<Body> {
    *request.method_mut() = http::Method::POST;
    request
}

fn authenticate(mut request: Request<()>) -> Result<Request<()>, Status> {
    let key = request.metadata().get("x-api-key").and_then(|key| key.to_str().ok());
    let account = key.and_then(look_up).ok_or_else(|| Status::unauthenticated("unknown key"))?;
    request.extensions_mut().insert(account);
    Ok(request)
}

fn look_up(key: &str) -> Option<Account> {
    if key == "alices-key" { "alice".parse().ok() } else { None }
}

fn as_status(refusal: &Refusal) -> http::Response<Body> {
    let code = match refusal.kind() {
        RefusalKind::RateLimitExceeded | RefusalKind::PayloadTooLarge => Code::ResourceExhausted,
        RefusalKind::AuthMissing => Code::Unauthenticated,
        RefusalKind::Forbidden => Code::PermissionDenied,
        RefusalKind::RequestTimeout => Code::DeadlineExceeded,
        RefusalKind::ServiceUnavailable => Code::Unavailable,
        _ => Code::InvalidArgument,
    };
    let mut status = Status::new(code, refusal.to_string());
    let wait = refusal.wait().map_or(-1, |wait| wait.as_millis() as i64);
    status.metadata_mut().insert("grpc-retry-pushback-ms", wait.into());
    status.into_http()
}
