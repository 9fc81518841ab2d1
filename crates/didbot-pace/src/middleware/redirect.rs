//! Tells whether an answer is that of a write, or of the request that its redirect caused.
//!
//! reqwest follows a 303 with a GET. A 429 of that GET must not have the write sent again. The
//! response's URL shows most redirects, but not one back to the same URL. That one shows in the
//! write's body: reqwest keeps it until the answer comes, unless a redirect makes it needless.

use std::{future::poll_fn, pin::pin, sync::Arc};

use bytes::Bytes;
use http::{Extensions, Method};
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Next, Result};

/// The host that reqwest gives a response which another middleware has made up.
const NO_HOST: &str = "no.url.provided.local";

struct WatchedBody {
    body: Body,
    _in_use: Arc<()>,
}

impl AsRef<[u8]> for WatchedBody {
    fn as_ref(&self) -> &[u8] {
        self.body.as_bytes().unwrap_or_default()
    }
}

/// Sends `request`, and says whether it is a write that was redirected.
pub(super) async fn send(
    mut request: Request,
    extensions: &mut Extensions,
    next: Next<'_>,
) -> Result<(Response, bool)> {
    if matches!(*request.method(), Method::GET | Method::HEAD) {
        return Ok((next.run(request, extensions).await?, false));
    }
    let (sent_to, in_use) = (request.url().clone(), Arc::new(()));
    let is_watched = request.body().is_none_or(|body| body.as_bytes().is_some());
    if is_watched {
        let body = request.body_mut().take().unwrap_or_default();
        let watched = WatchedBody { body, _in_use: in_use.clone() };
        *request.body_mut() = Some(Bytes::from_owner(watched).into());
    }

    let mut sending = pin!(next.run(request, extensions));
    let mut was_dropped = false;
    let response = poll_fn(|cx| {
        was_dropped = is_watched && Arc::strong_count(&in_use) == 1;
        sending.as_mut().poll(cx)
    })
    .await?;
    let url = response.url();
    let has_moved = (url.origin(), url.path(), url.query())
        != (sent_to.origin(), sent_to.path(), sent_to.query());
    let is_redirected = url.host_str() != Some(NO_HOST) && (was_dropped || has_moved);
    Ok((response, is_redirected))
}
