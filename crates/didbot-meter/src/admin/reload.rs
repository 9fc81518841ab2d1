//! `POST /reload`, through which the `account` and `reload` commands reach the proxy.
//!
//! The caller must name the config by its hash. So it learns if the proxy runs on another file, and
//! whoever cannot read the file cannot have it reloaded.

use std::{fs, sync::Arc};

use axum::extract::State;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{
    HeaderMap, StatusCode,
    header::{IF_MATCH, ORIGIN},
};
use sha2::{Digest, Sha256};
use tokio::{sync::oneshot, task::spawn_blocking};

use super::state::Admin;

/// The `If-Match` that names a config.
pub(crate) fn entity_tag(config: &[u8]) -> String {
    format!("\"{}\"", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(config)))
}

pub(super) async fn reload(
    State(admin): State<Arc<Admin>>,
    headers: HeaderMap,
) -> Result<StatusCode, (StatusCode, String)> {
    // A browser sends `Origin` with every POST, and a script cannot remove it.
    let Some(tag) = headers.get(IF_MATCH).filter(|_| !headers.contains_key(ORIGIN)) else {
        return Err((StatusCode::FORBIDDEN, "use `didbot-meter reload`".into()));
    };
    let file = admin.config_file.clone().unwrap_or_default();
    let shown = file.display().to_string();
    let config = spawn_blocking(|| fs::read(file)).await.unwrap_or_else(|panic| Err(panic.into()));
    let config = config
        .map_err(|error| (StatusCode::CONFLICT, format!("it cannot read {shown}: {error}")))?;
    if *tag != entity_tag(&config) {
        let reason = format!(
            "it runs on {shown}, and sees other text there; a container must mount the config's \
             folder, not the file"
        );
        return Err((StatusCode::PRECONDITION_FAILED, reason));
    }

    let (request, outcome) = oneshot::channel();
    admin.reloads.send(request).await.ok();
    let outcome = outcome.await.unwrap_or_else(|_| Err("it is stopping".into()));
    outcome.map(|()| StatusCode::NO_CONTENT).map_err(|reason| (StatusCode::CONFLICT, reason))
}
