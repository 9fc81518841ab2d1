//! Three `didbot-meter` processes on one store, on the real clock.

use std::time::Duration;

use didbot_serve::write_meter::{ManualClock, WriteMeter};
use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep},
};

use super::{charge, meter_on, section};
use crate::{
    harness::{
        app::batch,
        program::{Program, access_token},
        redis::Redis,
    },
    proxy::{ALICE, APPLY, CREATE, client, echo, post, stand_in},
};

/// Writes from 12 callers until each has been refused and `least` has passed. Gives the writes
/// that were admitted, and when the last caller's last write, which was refused, was sent.
async fn load(proxies: &[Program; 3], least: Duration) -> (f64, Instant) {
    let (start, token) = (Instant::now(), access_token(ALICE));
    let caller = async |proxy: &Program| {
        let (client, mut admitted) = (client(), 0.0);
        loop {
            let (sent, write) = (Instant::now(), client.post(format!("{}{CREATE}", proxy.url)));
            match write.bearer_auth(&token).send().await.unwrap().status().as_u16() {
                200 => admitted += 1.0,
                429 if sent >= start + least => return (admitted, sent),
                status => assert_eq!(status, 429),
            }
        }
    };
    let callers = join_all(proxies.iter().cycle().take(12).map(caller)).await;
    (
        callers.iter().map(|caller| caller.0).sum(),
        callers.iter().map(|caller| caller.1).max().unwrap(),
    )
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn three_replicas_admit_one_budget_across_restarts_and_a_change() {
    const PER_SECOND: f64 = 20.0;
    let (redis, upstream) = (Redis::start(), stand_in(echo()).await);
    let replicas = |burst: f64| {
        let config = format!("writes = {{ ops_per_hour = 72_000, ops_burst = {burst} }}");
        [(); 3].map(|()| Program::serve(&(config.clone() + &section(&redis)), &upstream))
    };

    // The refill starts with this batch, which is large so that the bucket is never full again.
    let first = replicas(400.0);
    let before = Instant::now();
    let response = post(&first[0], APPLY, ALICE).body(batch(200)).send().await.unwrap();
    let after = Instant::now();
    assert_eq!(response.status(), 200);

    let (mut admitted, mut running) = (200.0, Some(first));
    for (burst, seconds) in [(400.0, 2), (400.0, 0), (700.0, 0)] {
        let proxies = running.take().unwrap_or_else(|| replicas(burst));
        let (more, last_refused) = load(&proxies, Duration::from_secs(seconds)).await;
        admitted += more;
        let most = burst + PER_SECOND * before.elapsed().as_secs_f64();
        let least = burst + PER_SECOND * (last_refused - after).as_secs_f64() - 1.0;
        assert!((least..=most).contains(&admitted), "{admitted} is not from {least} to {most}");
    }
}

/// A port that leads to `redis`, and holds back each of its answers.
pub async fn far_away(redis: &Redis, delay: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (near, far) = (listener.local_addr().unwrap().port(), redis.port);
    tokio::spawn(async move {
        let (mut requests, mut answers) = listener.accept().await.unwrap().0.into_split();
        let (mut from, mut to) = TcpStream::connect(("127.0.0.1", far)).await.unwrap().into_split();
        tokio::spawn(async move { copy(&mut requests, &mut to).await });
        let mut answer = Vec::with_capacity(4_096);
        while from.read_buf(&mut answer).await.is_ok_and(|len| len > 0) {
            sleep(delay).await;
            answers.write_all(&answer).await.ok();
            answer.clear();
        }
    });
    near
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_meter_that_starts_far_from_its_store_hands_out_no_new_burst() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    drop(charge(&meter_on(&redis, "", &clock), "alice", 1_000).await.unwrap());
    let port = far_away(&redis, Duration::from_millis(400)).await;
    let config = format!("store = {{ url = 'redis://127.0.0.1:{port}', timeout = '1s' }}");
    let meter = WriteMeter::builder(&config.parse().unwrap()).clock(clock).build().unwrap();
    assert_eq!(charge(&meter, "alice", 1).await.unwrap_err().limit(), Some("ops"));
}
