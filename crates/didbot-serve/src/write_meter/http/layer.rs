use std::sync::Arc;

use crate::write_meter::config::{ConfigError, WritesSection};
use axum_core::{extract::FromRequestParts, response::IntoResponse};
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
/// ```
/// use axum::{Router, routing::post};
/// use didbot_serve::write_meter::{WriteMeterLayer, WritesSection};
///
/// let app: Router = Router::new()
///     .route("/notes", post(async || "noted"))
///     .layer(WriteMeterLayer::new(&WritesSection::default())?);
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
///
/// A `POST`, `PUT`, `PATCH` or `DELETE` costs one op and its bytes, unless one of the config's routes
/// says otherwise. The layer works on an axum router, on a tonic server and on plain hyper, within a
/// tokio runtime. All services made from one layer share its meter.
///
/// # Who pays
///
/// The request's [`Account`] does. Without one, a route of the config answers 401, and any other
/// write passes.
///
/// | Your auth is | What to do |
/// |---|---|
/// | an extractor that your handlers take | Call [`authenticate_with`](Self::authenticate_with). |
/// | an extractor, and your handlers take an `Extension` | Call [`authenticate`](Self::authenticate). |
/// | a layer | Have it put the `Account` into the request's extensions. |
///
/// The caller's address pays for a route with `payer = "address"`, and with `[addresses]` for an
/// unlisted write that has no account. The layer takes the peer from axum's `ConnectInfo<SocketAddr>`,
/// or from a `SocketAddr` in the request's extensions.
///
/// # What a handler can say
///
/// A response's extensions can hold a [`Refund`](super::Refund), a
/// [`Spent`](crate::write_meter::Spent) or an [`Outcome`](crate::write_meter::Outcome). With no
/// outcome, a 4xx is a failure.
///
/// # Layer order
///
/// ```
/// # use didbot_serve::write_meter::{Config, WriteMeter};
/// # let meter = WriteMeter::new(&Config::default())?;
/// # let (auth, cors) = (axum::Extension(()), axum::Extension(()));
/// # let router: axum::Router = axum::Router::new();
/// let app = router.layer(meter.layer()).layer(auth).layer(cors);
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
///
/// On an axum router, the layer that is added last runs first. Add the meter after your routes and
/// any `fallback`, as it sees no others. Add your auth layer after the meter.
///
/// A meter that is layered twice charges a request once. Two different meters both charge it. If the
/// inner one refuses, the outer one refunds.
///
/// # CORS
///
/// Add your CORS layer after the meter. Otherwise a refusal has no CORS headers, and the page sees
/// only a network error.
///
/// The meter lists its headers in `Access-Control-Expose-Headers`. If you set `expose_headers` on
/// tower-http's `CorsLayer`, your list replaces the meter's. Add `Retry-After`, `Retry-After-Ms` and
/// `RateLimit-Name` to it.
#[derive(Clone, Debug)]
pub struct WriteMeterLayer(Admitter);

impl WriteMeterLayer {
    /// A layer with a meter of its own, from the four keys of `[writes]` and the default limits.
    /// Fails if they do not pass the startup checks.
    pub fn new(writes: &WritesSection) -> Result<Self, ConfigError> {
        Ok(WriteMeter::new(&writes.clone().into())?.layer())
    }

    /// Finds the account with your axum extractor `A`, for handlers that take `Extension<A>`.
    ///
    /// If your handlers take `A` itself, use [`authenticate_with`](Self::authenticate_with).
    ///
    /// The layer runs the extractor with `state`, and leaves its value in the request's extensions.
    /// A value that does not convert to an [`Account`] means no account. All else is as with
    /// `authenticate_with`.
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
    /// Pass the state that your handlers have, since they trust what was extracted with it. The
    /// layer runs the extractor only for metered requests and for the budget. The account is this
    /// layer's alone: it neither reads nor changes one in the request's extensions.
    ///
    /// On a route that needs an account, the extractor's rejection is the response, in shadow mode
    /// too, and `None` from `account` gets 401. On any other, both mean that there is no account.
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

    /// Answers refusals in your own error format, in place of the AT Protocol's JSON.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, Refusal, WriteMeter};
    /// # let meter = WriteMeter::new(&Config::default())?;
    /// let layer = meter.layer().on_refusal(|refusal| (refusal.status(), refusal.to_string()));
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    ///
    /// `respond` gets every [kind](crate::write_meter::RefusalKind) of refusal, but not your
    /// extractor's rejections. Keep [`Refusal::status`] if you can, because clients wait and retry
    /// on a 429.
    ///
    /// The layer still adds `Retry-After` and its other headers. With or without this option, the
    /// response's extensions hold the [`Refusal`].
    #[must_use]
    pub fn on_refusal<R: IntoResponse>(
        self,
        respond: impl Fn(&Refusal) -> R + Send + Sync + 'static,
    ) -> Self {
        let respond = move |refusal: &Refusal| respond(refusal).into_response();
        Self(Admitter { on_refusal: Some(Arc::new(respond)), ..self.0 })
    }

    /// A service that tells callers their [`Budget`](crate::write_meter::Budget) as JSON, to mount
    /// at a path of your choice.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, WriteMeter};
    /// use axum::{Router, routing::get_service};
    ///
    /// let layer = WriteMeter::new(&Config::default())?.layer();
    /// let usage = get_service(layer.budget_service());
    /// let app: Router = Router::new().route("/v1/usage", usage).layer(layer);
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    ///
    /// It finds the account as this layer does, so call it after
    /// [`authenticate_with`](Self::authenticate_with). The extractor's rejection is the response. A
    /// caller who is let through with no account is told the defaults.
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
