use std::sync::Arc;

use axum_core::{extract::FromRequestParts, response::IntoResponse};
use didbot_config::{ConfigError, WritesSection};
use tower_layer::Layer;

use super::{admit::Admitter, auth, budget::BudgetService, service::WriteMeterService};
use crate::write_meter::{account::Account, meter::WriteMeter, refusal::Refusal};

impl WriteMeter {
    /// A layer that meters requests with this meter.
    pub fn layer(&self) -> WriteMeterLayer {
        WriteMeterLayer(Admitter { meter: self.clone(), auth: None, on_refusal: None })
    }
}

/// Meters the writes that reach a service, and answers `GET /xrpc/_budget`.
///
/// It works under axum's `Router::layer`, `route_layer` and `nest`, and in a `ServiceBuilder` on
/// plain hyper, within a tokio runtime. All services made from one layer share its meter.
///
/// It sees only what axum routes to it. For the budget request to reach it, add it to the outermost
/// router with `layer`, after any `fallback`. Or serve the budget elsewhere, with
/// [`budget_service`](Self::budget_service). See the [module docs](crate::write_meter) for an example.
///
/// # Layer order
///
/// In axum, a layer that is added later runs earlier. Add your auth layer after this one. Add a CORS
/// layer after it too, or a browser will not let its page read a refusal.
///
/// A meter that is layered twice charges a request once. Two different meters both charge it. If the
/// inner one refuses, the outer one refunds.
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
    /// If your handlers already take `A` itself, use [`authenticate_with`](Self::authenticate_with).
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
        Self(Admitter { auth: Some(Arc::new(auth::as_extension::<A, S>(state))), ..self.0 })
    }

    /// Finds the account with the extractor that your handlers already take. They stay as they are.
    ///
    /// The layer runs the extractor `A` with `state`, and asks `account` who pays. Start the
    /// extractor with [`take_authenticated`](super::take_authenticated). The handler then gets the
    /// value that the layer extracted, and nothing is looked up twice.
    ///
    /// ```
    /// use axum::http::{StatusCode, request::Parts};
    /// use axum::{Router, extract::FromRequestParts, routing::post};
    /// use didbot_serve::write_meter::{Config, WriteMeter, take_authenticated};
    ///
    /// struct User {
    ///     did: String,
    /// }
    ///
    /// # #[derive(Clone)] struct Database;
    /// # impl Database { async fn user(&self, _: &Parts) -> Option<User> { None } }
    /// impl FromRequestParts<Database> for User {
    ///     type Rejection = StatusCode;
    ///
    ///     async fn from_request_parts(parts: &mut Parts, db: &Database) -> Result<Self, StatusCode> {
    ///         if let Some(user) = take_authenticated(parts) {
    ///             return Ok(user);
    ///         }
    ///         db.user(parts).await.ok_or(StatusCode::UNAUTHORIZED)
    ///     }
    /// }
    ///
    /// # let db = Database;
    /// let meter = WriteMeter::new(&Config::default())?;
    /// let app: Router = Router::new()
    ///     .route("/xrpc/com.atproto.repo.createRecord", post(async |user: User| user.did))
    ///     .layer(meter.layer().authenticate_with(db.clone(), |user: &User| user.did.parse().ok()))
    ///     .with_state(db);
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    ///
    /// The extractor runs for metered routes and the budget route only. Its rejection is the
    /// response, in shadow mode too.
    #[must_use]
    pub fn authenticate_with<A, S>(
        self,
        state: S,
        account: impl Fn(&A) -> Option<Account> + Send + Sync + 'static,
    ) -> Self
    where
        A: FromRequestParts<S> + Send + 'static,
        S: Send + Sync + 'static,
    {
        Self(Admitter { auth: Some(Arc::new(auth::for_taking(state, account))), ..self.0 })
    }

    /// Makes the status and the body of a refusal, in place of the AT Protocol's JSON.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, Refusal, WriteMeter};
    /// # let meter = WriteMeter::new(&Config::default())?;
    /// let layer = meter.layer().on_refusal(|refusal: &Refusal| (refusal.status(), refusal.to_string()));
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    ///
    /// The layer still adds `Retry-After` and its other headers. With or without this, the
    /// response's extensions hold the [`Refusal`].
    #[must_use]
    pub fn on_refusal<R: IntoResponse>(
        self,
        respond: impl Fn(&Refusal) -> R + Send + Sync + 'static,
    ) -> Self {
        let respond = move |refusal: &Refusal| respond(refusal).into_response();
        Self(Admitter { on_refusal: Some(Arc::new(respond)), ..self.0 })
    }

    /// A service that tells callers their budget, to mount at a path of your choice. It finds the
    /// account as this layer does.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, WriteMeter};
    /// use axum::{Router, routing::get_service};
    ///
    /// let layer = WriteMeter::new(&Config::default())?.layer();
    /// let app: Router = Router::new().route("/v1/usage", get_service(layer.budget_service())).layer(layer);
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn budget_service(&self) -> BudgetService {
        BudgetService(self.0.clone())
    }
}

impl<S> Layer<S> for WriteMeterLayer {
    type Service = WriteMeterService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        WriteMeterService { inner, admitter: self.0.clone() }
    }
}
