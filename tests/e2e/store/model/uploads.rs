//! A body that is charged as it arrives costs what one call of the bytes that the handler got would.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, body::Body, middleware::map_request};
use bytes::Bytes;
use didbot_serve::write_meter::Outcome;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use proptest::{option, prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner};

use super::{
    rules::{Counts, Figures, HOUR, Limit, Per, Rules, Unit},
    scenario::{ACCOUNTS, Attempt},
    trace::Trace,
};
use crate::harness::app::{Answer, auth};

static ZEROS: [u8; 400_000] = [0; 400_000];

#[derive(Clone, Debug)]
struct Upload {
    after: Duration,
    account: usize,
    pieces: Vec<usize>,
    is_stated: bool,
    /// It breaks off after so many pieces, if it has more.
    breaks_after: usize,
}

impl Upload {
    fn bytes(&self) -> u64 {
        self.pieces.iter().sum::<usize>() as u64
    }

    fn body(&self) -> Body {
        let piece = |(number, &bytes): (usize, &usize)| match number < self.breaks_after {
            true => Ok(Bytes::from_static(&ZEROS[..bytes])),
            false => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
        };
        Body::from_stream(stream::iter(Vec::from_iter(self.pieces.iter().enumerate().map(piece))))
    }
}

fn rules() -> impl Strategy<Value = Rules> {
    let limit = |name, unit, per, figures, counts| Limit {
        name,
        unit,
        routes: &[],
        per,
        figures: [figures; 3],
        counts,
    };
    let bucket = || {
        let figures = (1_000_000..100_000_000_u64, 1_500_000..4_000_000_u64);
        figures.prop_map(|(rate, burst)| Figures::Bucket { rate, period: HOUR, burst })
    };
    let counts = || select(vec![Counts::All, Counts::Successes]);
    let window = (1_500_000..4_000_000_u64, counts()).prop_map(move |(size, counts)| {
        let figures = Figures::Window { limit: size, period: HOUR / 10 };
        limit("volume", Unit::Bytes, Per::Account, figures, counts)
    });
    let shared = (bucket(), counts()).prop_map(move |(figures, counts)| {
        limit("host_bytes", Unit::Bytes, Per::Host, figures, counts)
    });
    (bucket(), option::of(shared), option::of(window)).prop_map(move |(bytes, shared, window)| {
        let ops = Figures::Bucket { rate: 7, period: HOUR, burst: 100 };
        let own = [("ops", Unit::Ops, ops), ("bytes", Unit::Bytes, bytes)]
            .map(|(name, unit, figures)| limit(name, unit, Per::Account, figures, Counts::All));
        let limits = own.into_iter().chain(shared).chain(window).collect();
        Rules { limits, calls: None, in_flight: None, max_scopes: 1 }
    })
}

fn upload() -> impl Strategy<Value = Upload> {
    let pieces = prop::collection::vec(1..=ZEROS.len(), 1..8);
    (0..100_000_000_u64, 0..2_usize, pieces, any::<bool>(), 1..16_usize).prop_map(
        |(micros, account, pieces, is_stated, breaks_after)| Upload {
            after: Duration::from_micros(micros),
            account,
            pieces,
            is_stated,
            breaks_after,
        },
    )
}

/// Sends `upload`, and gives the answer's status and the bytes that the handler got, if it ran.
async fn send(trace: &Trace, upload: &Upload) -> (u16, Option<u64>) {
    let received = Arc::new(Mutex::new(None));
    let counted = received.clone();
    let count = async move |body: Body| {
        let (mut pieces, mut bytes, mut status) = (body.into_data_stream(), 0, StatusCode::OK);
        while let Some(piece) = pieces.next().await {
            let Ok(piece) = piece else {
                status = StatusCode::BAD_REQUEST;
                break;
            };
            bytes += piece.len() as u64;
        }
        *counted.lock().unwrap() = Some(bytes);
        status
    };
    let router = Router::new().fallback(count).layer(trace.meter.layer());
    let mut head = Request::put("/file").header("x-account", ACCOUNTS[upload.account]);
    if upload.is_stated {
        head = head.header("content-length", upload.bytes());
    }
    let answer = Answer::of(&router.layer(map_request(auth::<Body>)), head, upload.body()).await;
    (answer.status, *received.lock().unwrap())
}

/// Runs seeded uploads, with what `more_config` gives for each config added to it.
pub async fn assert_uploads_follow_model(more_config: impl Fn(usize) -> String) {
    let strategy = (rules(), prop::collection::vec(upload(), 12));
    let (mut runner, mut endings) = (TestRunner::deterministic(), BTreeSet::new());
    for number in 0..20 {
        let (rules, uploads) = strategy.new_tree(&mut runner).unwrap().current();
        let mut trace = Trace::new(&rules, &more_config(number));
        for upload in uploads {
            trace.clock.advance(upload.after);
            let (account, now) = (upload.account, trace.now());
            let left = trace.model.remaining(account, now);
            let (status, received) = send(&trace, &upload).await;
            endings.insert((status, received.is_some()));

            // In a shared bucket, each step must leave more than the one before.
            let fits = left.iter().all(|(&limit, &left)| limit == "ops" || upload.bytes() <= left);
            if upload.breaks_after >= upload.pieces.len() && !left.contains_key("host_bytes") {
                assert_eq!(status == 200, fits, "{upload:?} with {left:?} left");
            }
            if let Some(bytes) = received {
                assert!(status != 200 || bytes == upload.bytes(), "{upload:?}");
                let (route, cost) = ("other", [1, bytes]);
                let attempt =
                    Attempt { account, route, cost, follows: 0, channel: None, line: None };
                let call = trace.model.charge(&attempt, now).expect("the handler got too much");
                let outcome = if status == 200 { Outcome::Success } else { Outcome::Failure };
                trace.model.settle(call, Some([None; 2]), Some(outcome), now);
            }
            trace.assert_budgets(&(&rules, &upload)).await;
        }
        trace.model.assert_bound(trace.now());
    }
    // Whole, broken off, cut off, and refused before the handler ran.
    assert!(endings.is_superset(&[(200, true), (400, true), (429, true), (429, false)].into()));
}

#[tokio::test]
async fn an_upload_costs_what_its_handler_got_however_it_arrives_and_ends() {
    assert_uploads_follow_model(|_| String::new()).await;
}
