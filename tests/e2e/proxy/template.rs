//! What the figures of the config for a PDS promise, on a paused clock.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use axum::{
    body::{Body, Bytes},
    extract::{ConnectInfo, Request},
};
use didbot_serve::write_meter::{Clock, WriteMeter};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::Instant;

use super::*;
use crate::harness::app::{Answer, account};

const SIGN_UP: &str = "/xrpc/com.atproto.server.createAccount";
const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
const GB: u64 = 1_000_000_000;

/// The layer on the template, before a handler that reads each body.
struct Host {
    router: Router,
    /// When each call reached the handler.
    landed: Arc<Mutex<Vec<Instant>>>,
}

#[derive(Clone, Copy)]
enum Caller {
    Account(u32),
    Address(u32),
}

impl Host {
    fn new() -> Self {
        let config = init::recommended("enforce").parse().unwrap();
        let meter = WriteMeter::builder(&config).clock(Clock::tokio()).build().unwrap();
        let landed = Arc::<Mutex<Vec<_>>>::default();
        let times = Arc::clone(&landed);
        let handler = async move |request: Request| {
            times.lock().unwrap().push(Instant::now());
            request.into_body().into_data_stream().count().await;
        };
        Self { router: Router::new().fallback(handler).layer(meter.layer()), landed }
    }

    async fn post(&self, caller: Caller, path: &str, bytes: u64) -> u16 {
        static CHUNK: [u8; 1 << 20] = [0; _];
        let starts = (0..bytes as usize).step_by(CHUNK.len());
        let chunks = starts.map(move |start| {
            std::io::Result::Ok(Bytes::from_static(
                &CHUNK[..CHUNK.len().min(bytes as usize - start)],
            ))
        });
        let head = http::Request::post(path).header("content-length", bytes);
        let head = match caller {
            Caller::Account(number) => head.extension(account(&format!("did:plc:{number}"))),
            Caller::Address(number) => {
                let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number);
                head.extension(ConnectInfo(SocketAddr::from((address, 443))))
            }
        };
        Answer::of(&self.router, head, Body::from_stream(stream::iter(chunks))).await.status
    }

    /// The most calls that landed within any `span`.
    fn most_in(&self, span: Duration) -> usize {
        let landed = self.landed.lock().unwrap();
        let count = |(index, start): (usize, &Instant)| {
            landed.partition_point(|time| *time <= *start + span) - index
        };
        landed.iter().enumerate().map(count).max().unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_1_200_posts_is_never_refused_nor_held_until_httpx_gives_up() {
    let (host, start) = (Host::new(), Instant::now());
    for number in 0..1_200 {
        let sent = Instant::now();
        assert_eq!(host.post(Caller::Account(0), CREATE, 300).await, 200, "post {number}");
        assert!(sent.elapsed() < 5 * SECOND, "post {number} took {:?}", sent.elapsed());
    }
    println!("it took {:?}", start.elapsed());
    assert!(host.most_in(SECOND) <= 50);
}

#[tokio::test(start_paused = true)]
async fn an_account_moves_in_with_3_000_blobs_and_no_refusal() {
    for at_once in [1, 10] {
        let (host, mover, start) = (Host::new(), Caller::Account(0), Instant::now());
        assert_eq!(host.post(Caller::Address(0), SIGN_UP, 200).await, 200);
        assert_eq!(host.post(mover, "/xrpc/com.atproto.repo.importRepo", 300 << 20).await, 200);
        let upload_some = async || {
            for number in 0..3_000 / at_once {
                assert_eq!(host.post(mover, UPLOAD, 400_000).await, 200, "blob {number}");
            }
        };
        join_all((0..at_once).map(|_| upload_some())).await;
        for path in [
            "/xrpc/app.bsky.actor.putPreferences",
            "/xrpc/com.atproto.identity.submitPlcOperation",
            "/xrpc/com.atproto.server.activateAccount",
            CREATE,
        ] {
            assert_eq!(host.post(mover, path, 1_000).await, 200, "{path}");
        }
        println!("{at_once} at once took {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn writes_that_come_at_once_reach_the_relay_at_50_a_second_and_none_is_refused() {
    let host = Host::new();
    let posts = (0..400).map(|number| host.post(Caller::Account(number % 40), CREATE, 300));
    assert_eq!(join_all(posts).await, [200; 400]);
    assert!((25..=50).contains(&host.most_in(SECOND)), "{}", host.most_in(SECOND));
}

/// The bytes that `accounts` add in 30 days, if each uploads all that it may every six hours.
async fn blobs_in_30_days(accounts: u32) -> u64 {
    const BLOB: u64 = 50_000_000;
    let (host, end, mut added) = (Host::new(), Instant::now() + 30 * DAY, 0);
    while Instant::now() < end {
        for number in 0..accounts {
            while host.post(Caller::Account(number), UPLOAD, BLOB).await == 200 {
                added += BLOB;
            }
        }
        sleep(DAY / 4).await;
    }
    added
}

#[tokio::test(start_paused = true)]
async fn in_30_days_one_account_adds_at_most_10_gb_of_blobs_and_all_of_them_26() {
    let [one, all] = [blobs_in_30_days(1).await, blobs_in_30_days(20).await];
    assert!((9 * GB..=10 * GB).contains(&one), "{one}");
    assert!((20 * GB..=26 * GB).contains(&all), "{all}");
}

#[tokio::test(start_paused = true)]
async fn a_person_posts_nine_videos_of_the_largest_size_in_a_day_three_at_a_time() {
    let (host, person) = (Host::new(), Caller::Account(0));
    for video in 1..=9 {
        assert_eq!(host.post(person, UPLOAD, 300 << 20).await, 200, "video {video}");
        assert_eq!(host.post(person, CREATE, 500).await, 200);
        if video % 3 == 0 {
            sleep(DAY / 24).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_from_many_addresses_lands_at_most_100_accounts_in_any_day() {
    let host = Host::new();
    for number in 0..3_000 {
        let path = [SIGN_UP, "/@atproto/oauth-provider/~api/sign-up"][number as usize % 2];
        host.post(Caller::Address(number), path, 200).await;
        sleep(if number < 500 { SECOND / 100 } else { 60 * SECOND }).await;
    }
    assert!((90..=100).contains(&host.most_in(DAY)), "{}", host.most_in(DAY));
}

#[tokio::test(start_paused = true)]
async fn callers_with_no_account_cannot_take_the_relays_bucket_from_those_with_one() {
    let host = Host::new();
    for number in 0..2_000 {
        let endpoint = ["sign-up", "update-handle", "reactivate-account"][number as usize % 3];
        let path = format!("/@atproto/oauth-provider/~api/{endpoint}");
        host.post(Caller::Address(number), &path, 200).await;
    }
    assert!(host.most_in(DAY) > 50);
    let start = Instant::now();
    for _ in 0..300 {
        assert_eq!(host.post(Caller::Account(0), CREATE, 300).await, 200);
    }
    assert!(start.elapsed() < 15 * SECOND, "{:?}", start.elapsed());
}
