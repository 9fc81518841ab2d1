//! The time that the layer adds to an axum request, beside tower_governor.

use std::hint::black_box;

use axum::{Router, body::Body, extract::Request, http, routing::post};
use didbot_serve::write_meter::{Account, Call, WriteMeter};
use futures_util::FutureExt;
use tower::Service;
use tower_governor::{
    GovernorError, GovernorLayer, governor::GovernorConfigBuilder, key_extractor::KeyExtractor,
};

use crate::{
    harness::{compare, figure, medians, nanos_each, report},
    limiters::{charge, did, meter},
};

const PATH: &str = "/xrpc/com.atproto.repo.createRecord";

#[derive(Clone)]
struct ByAccount;

impl KeyExtractor for ByAccount {
    type Key = Account;

    fn extract<B>(&self, request: &http::Request<B>) -> Result<Account, GovernorError> {
        request.extensions().get().cloned().ok_or(GovernorError::UnableToExtractKey)
    }
}

fn governed(app: Router, burst: u32, has_headers: bool) -> Router {
    let mut builder = GovernorConfigBuilder::default().key_extractor(ByAccount);
    let builder = builder.per_second(600).burst_size(burst);
    match has_headers {
        true => app.layer(GovernorLayer::new(builder.use_headers().finish().expect("a quota"))),
        false => app.layer(GovernorLayer::new(builder.finish().expect("a quota"))),
    }
}

fn status(app: &mut Router, account: &Account) -> u16 {
    let request = Request::post(PATH).header("content-type", "application/json");
    let request = request.extension(account.clone()).body(Body::from(r#"{"record":{}}"#));
    let response = app.call(request.expect("a request")).now_or_never().expect("ready at once");
    black_box(response).expect("infallible").status().as_u16()
}

pub fn run() {
    let account: Account = did(1).parse().expect("an account");
    let bare = || Router::new().route(PATH, post(async || "{}"));
    let (plenty, spent) = (
        10_000_000,
        WriteMeter::new(&"writes.ops_per_hour = 1".parse().expect("TOML")).expect("a meter"),
    );
    charge(&spent, account.as_str(), &Call::new("all").with_ops(1_000));
    let mut refusing = governed(bare(), 1, false);
    status(&mut refusing, &account);

    let mut rounds = [
        (bare(), 200),
        (bare().layer(meter("meter.headers = 'none'").layer()), 200),
        (governed(governed(bare(), plenty, false), plenty, false), 200),
        (bare().layer(meter("").layer()), 200),
        (governed(bare(), plenty, true), 200),
        (bare().layer(spent.layer()), 429),
        (refusing, 429),
    ]
    .map(|(app, expected)| {
        let (mut app, account) = (app.with_state(()), &account);
        move || nanos_each(10_000, |_| assert_eq!(status(&mut app, account), expected))
    });
    let [bare, off, two, on, one, refusal, theirs] =
        medians(41, rounds.each_mut().map(|round| round as &mut dyn FnMut() -> f64));

    report("an axum request with no layer", format_args!("{} ns", figure(bare)), "");
    let two = ("two tower_governor layers", two - bare);
    compare("the layer adds, headers off", "ns", off - bare, two, 1.15);
    let one = ("one, with headers", one - bare);
    compare("the layer adds, headers on", "ns", on - bare, one, 1.25);
    let theirs = ("tower_governor", theirs - bare);
    compare("the layer adds, refusing", "ns", refusal - bare, theirs, 0.45);
}
