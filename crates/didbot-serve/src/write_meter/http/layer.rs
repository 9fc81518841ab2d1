use std::sync::Arc;

use axum_core::extract::FromRequestParts;
use didbot_config::{ConfigError, WritesSection};
use tower_layer::Layer;

use super::{admit::Admitter, auth::Extractor, service::WriteMeterService};
use crate::write_meter::{account::Account, meter::WriteMeter};

impl WriteMeter {
    /// A layer that meters requests with this meter.
    pub fn layer(&self) -> WriteMeterLayer {
        WriteMeterLayer(Admitter { meter: self.clone(), auth: None })
    }
}

/// Meters the writes that reach a service, and answers `GET /xrpc/_budget`.
///
/// It works under axum's `Router::layer`, `route_layer` and `nest`, and in a `ServiceBuilder` on
/// plain hyper, within a tokio runtime. All services made from one layer share its meter.
///
/// It sees only what axum routes to it. For the budget request to reach it, add it to the outermost
/// router with `layer`, after any `fallback`. See the [module docs](crate::write_meter) for an example.
#[derive(Clone, Debug)]
pub struct WriteMeterLayer(Admitter);

impl WriteMeterLayer {
    /// A layer with a meter of its own, from the four keys of `[writes]` and the default limits.
    /// Fails if they do not pass the startup checks.
    pub fn new(writes: &WritesSection) -> Result<Self, ConfigError> {
        Ok(WriteMeter::new(&writes.clone().into())?.layer())
    }

    /// Finds the account by running the host's own axum extractor, `A`, with `state`.
    ///
    /// It runs once, for metered routes and the budget route only, and its rejection is the
    /// response, in shadow mode too. Its value is left in the request's extensions: let handlers
    /// take `Extension<A>`, so that a single-use proof is not checked twice. A value that does not
    /// convert to an [`Account`] counts as none.
    ///
    /// ```
    /// use axum::http::{StatusCode, request::Parts};
    /// use axum::{Extension, Router, extract::FromRequestParts, routing::post};
    /// use didbot_serve::write_meter::{Account, AccountError, Config, WriteMeter};
    ///
    /// #[derive(Clone)]
    /// struct User {
    ///     did: String,
    /// }
    ///
    /// # #[derive(Clone)] struct Sessions;
    /// # impl Sessions { fn verify(&self, _: &Parts) -> Option<User> { None } }
    /// impl FromRequestParts<Sessions> for User {
    ///     type Rejection = StatusCode;
    ///
    ///     async fn from_request_parts(parts: &mut Parts, state: &Sessions) -> Result<Self, StatusCode> {
    ///         state.verify(parts).ok_or(StatusCode::UNAUTHORIZED)
    ///     }
    /// }
    ///
    /// impl TryFrom<User> for Account {
    ///     type Error = AccountError;
    ///
    ///     fn try_from(user: User) -> Result<Self, AccountError> {
    ///         user.did.parse()
    ///     }
    /// }
    ///
    /// # let sessions = Sessions;
    /// let meter = WriteMeter::new(&Config::default())?;
    /// let create = async |Extension(user): Extension<User>| user.did;
    /// let app: Router = Router::new()
    ///     .route("/xrpc/com.atproto.repo.createRecord", post(create))
    ///     .layer(meter.layer().authenticate::<User, _>(sessions));
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    #[must_use]
    pub fn authenticate<A, S>(self, state: S) -> Self
    where
        A: FromRequestParts<S> + TryInto<Account> + Clone + Send + Sync + 'static,
        S: Send + Sync + 'static,
    {
        Self(Admitter { auth: Some(Arc::new(Extractor::<A, S>::new(state))), ..self.0 })
    }
}

impl<S> Layer<S> for WriteMeterLayer {
    type Service = WriteMeterService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        WriteMeterService { inner, admitter: self.0.clone() }
    }
}
