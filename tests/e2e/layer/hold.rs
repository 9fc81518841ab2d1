//! `[meter] hold`, on tokio's paused clock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Extension, Router};
use didbot_serve::write_meter::{Call, Clock, Config, RefusalKind, WriteMeter};
use futures_util::future::{join, join_all};
use tokio::time::{Instant, sleep, timeout};

use crate::harness::app::{self, Answer, account, ms};

/// One op a second, two at once.
const SLOW: &str = "meter = { hold = '5s', builtin_routes = false }
    writes = { ops_per_hour = 3_600, ops_burst = 2 }\n";

fn config(text: &str) -> Config {
    text.parse().unwrap()
}

fn meter(text: &str) -> WriteMeter {
    WriteMeter::builder(&config(text)).clock(Clock::tokio()).build().unwrap()
}

/// The milliseconds after which a call was admitted, or after which it was refused, with its wait.
async fn send(meter: &WriteMeter, name: &str, call: Call) -> Result<u128, (u128, u128)> {
    let start = Instant::now();
    let outcome = meter.charge(&account(name), &call).await;
    let took = start.elapsed().as_millis();
    outcome.map(|_| took).map_err(|refusal| (took, refusal.wait().unwrap().as_millis()))
}

fn write() -> Call {
    Call::new("write")
}

#[tokio::test(start_paused = true)]
async fn a_plain_loop_slows_to_the_refill_and_is_counted_as_held() {
    let held = Arc::new(AtomicU64::new(0));
    let seen = held.clone();
    let builder = WriteMeter::builder(&config(SLOW)).clock(Clock::tokio());
    let count = move |time: Duration| seen.fetch_add(time.as_secs(), Relaxed);
    let meter =
        builder.on_decision(move |decision| _ = decision.held().map(&count)).build().unwrap();
    for expected in [0, 0, 1_000, 1_000, 1_000] {
        assert_eq!(send(&meter, "alice", write()).await, Ok(expected));
    }
    assert_eq!(held.load(Relaxed), 3);
}

#[tokio::test(start_paused = true)]
async fn calls_pass_in_order_and_one_that_would_wait_too_long_is_refused_at_once() {
    let meter = meter(SLOW);
    let calls = [2, 2, 1, 2, 1].map(|ops| send(&meter, "alice", write().with_ops(ops)));
    assert_eq!(join_all(calls).await, [Ok(0), Ok(2_000), Ok(3_000), Ok(5_000), Err((0, 6_000))]);
}

#[tokio::test(start_paused = true)]
async fn a_window_holds_as_many_as_its_next_period_admits() {
    let meter = meter(
        "meter.hold = '5s'\nwindows.w = { limit = 2, period = '4s', routes = ['putRecord'] }",
    );
    let calls = [(); 5].map(|()| send(&meter, "alice", Call::new("putRecord")));
    assert_eq!(join_all(calls).await, [Ok(0), Ok(0), Ok(4_000), Ok(4_000), Err((0, 8_000))]);
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_only_behind_those_that_wait_for_one_of_its_own_counters() {
    let window = "windows.w = { limit = 1, period = '4s', routes = ['putRecord'], scope = 'room' }";
    let meter = meter(&format!("meter.hold = '5s'\n{window}"));
    let put = |room| Call::new("putRecord").with_scope("room", room);
    let calls = [put("a"), put("a"), put("b"), write()].map(|call| send(&meter, "alice", call));
    assert_eq!(join_all(calls).await, [Ok(0), Ok(4_000), Ok(0), Ok(0)]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_hangs_up_is_charged_nothing_and_the_next_moves_up() {
    let meter = meter(SLOW);
    send(&meter, "alice", write().with_ops(2)).await.unwrap();
    let impatient = timeout(ms(500), send(&meter, "alice", write().with_ops(2)));
    let (gone, next) = join(impatient, send(&meter, "alice", write())).await;
    assert_eq!((gone.is_err(), next), (true, Ok(1_000)));
}

#[tokio::test(start_paused = true)]
async fn the_bucket_of_attempts_holds_too_but_the_cap_on_calls_in_flight_does_not() {
    let meter = meter("meter.hold = '2s'\ncalls = { per_second = 1, in_flight = 1 }");
    let calls = [(); 4].map(|()| send(&meter, "alice", write()));
    assert_eq!(join_all(calls).await, [Ok(0), Ok(1_000), Ok(2_000), Err((0, 3_000))]);
    let _in_flight = meter.charge(&account("bob"), &write()).await.unwrap();
    sleep(ms(1_000)).await;
    assert_eq!(send(&meter, "bob", write()).await.map_err(|(took, _)| took), Err(0));
}

#[tokio::test(start_paused = true)]
async fn a_reload_loses_no_held_call_and_a_block_binds_it() {
    let meter = meter(SLOW);
    let held = async |name| {
        send(&meter, name, write().with_ops(2)).await.unwrap();
        meter.charge(&account(name), &write()).await.map(drop).map_err(|refusal| refusal.kind())
    };
    let block = async { meter.reload(&config(&format!("{SLOW}accounts.spam.ops_burst = 0"))) };
    let (outcomes, reloaded) = join(join_all(["alice", "spam"].map(held)), block).await;
    assert_eq!((outcomes, reloaded.is_ok()), (vec![Ok(()), Err(RefusalKind::Forbidden)], true));
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_tells_of_a_hold_but_makes_nobody_wait() {
    let shadow = config(&SLOW.replace("hold =", "mode = 'shadow', hold ="));
    let (sender, decisions) = std::sync::mpsc::channel();
    let builder = WriteMeter::builder(&shadow).clock(Clock::tokio());
    let hook =
        builder.on_decision(move |of| sender.send((of.held(), of.refusal().is_some())).unwrap());
    let meter = hook.build().unwrap();
    for _ in 0..2 {
        assert_eq!(send(&meter, "alice", write().with_ops(2)).await, Ok(0));
    }
    assert!(decisions.try_iter().eq([(None, false), (Some(ms(2_000)), false)]));
}

#[tokio::test(start_paused = true)]
async fn a_crowd_is_held_up_to_the_bounds_and_makes_few_attempts() {
    let (readings, start) = (Arc::new(AtomicU64::new(0)), Instant::now());
    let counted = readings.clone();
    // Each attempt reads the clock once.
    let clock = Clock::from_fn(move || {
        counted.fetch_add(1, Relaxed);
        start.elapsed()
    });
    let text = "meter.hold = '60s'\nwrites.ops_burst = 5_000
        buckets.all = { shared = true, unit = 'calls', per_hour = 3_600_000, burst = 1_000 }";
    let meter = WriteMeter::builder(&config(text)).clock(clock).build().unwrap();
    let refused_of = async |names: Vec<String>| {
        let tasks = names.into_iter().map(|name| {
            let meter = meter.clone();
            tokio::spawn(async move { send(&meter, &name, write()).await })
        });
        let refusals = join_all(tasks).await.into_iter().filter_map(|task| task.unwrap().err());
        refusals.inspect(|(took, _)| assert_eq!(*took, 0, "none was held in vain")).count()
    };
    assert_eq!(refused_of(Vec::from_iter((0..11_500).map(|n| n.to_string()))).await, 500);
    assert!(readings.load(Relaxed) < 20 * 11_500, "{readings:?}");

    let at_once = meter.budget(&account("alice")).await.named_limits().next().unwrap().remaining();
    let refused = refused_of(vec!["alice".into(); 2_500]).await;
    assert!((1_500 - at_once.unwrap() as usize..=1_500).contains(&refused), "{refused}");
}

#[tokio::test(start_paused = true)]
async fn an_account_gets_half_of_a_lower_maximum_and_a_maximum_of_0_refuses_the_held_at_once() {
    let meter = meter(SLOW);
    meter.set_max_held(4);
    let calls = join_all([(); 5].map(|()| send(&meter, "alice", write())));
    let shut_down = async {
        sleep(ms(400)).await;
        meter.set_max_held(0);
    };
    let ends = join(calls, shut_down).await.0;
    let ends = Vec::from_iter(ends.into_iter().map(|end| end.map_err(|(took, _)| took)));
    assert_eq!(ends, [Ok(0), Ok(0), Err(400), Err(400), Err(0)]);
}

#[tokio::test(start_paused = true)]
async fn scripts_leave_places_for_an_account_that_has_none() {
    let meter = meter(SLOW);
    meter.set_max_held(8);
    let senders = ["a", "b", "c"].iter().flat_map(|name| [name; 6]).chain([&"person"; 3]);
    let ends = join_all(senders.map(|name| send(&meter, name, write()))).await;
    assert_eq!(ends[18..], [Ok(0), Ok(0), Ok(1_000)]);
}

#[tokio::test(start_paused = true)]
async fn the_wait_behind_held_calls_follows_a_windows_own_calls() {
    let meter = meter(
        "meter.hold = '5s'\nwindows.w = { limit = 2, period = '4s', routes = ['putRecord'] }",
    );
    send(&meter, "alice", Call::new("putRecord")).await.unwrap();
    sleep(ms(3_000)).await;
    let calls = [(); 5].map(|()| send(&meter, "alice", Call::new("putRecord")));
    assert_eq!(join_all(calls).await, [Ok(0), Ok(1_000), Ok(4_000), Ok(5_000), Err((0, 8_000))]);
}

#[tokio::test(start_paused = true)]
async fn a_held_call_passes_soon_after_a_refund_has_made_room() {
    let meter = meter(
        "meter.hold = '20s'\nwindows.w = { limit = 1, period = '15s', routes = ['putRecord'] }",
    );
    let first = meter.charge(&account("alice"), &Call::new("putRecord")).await.unwrap();
    let refund = async {
        sleep(ms(250)).await;
        first.refund().await;
    };
    assert_eq!(join(send(&meter, "alice", Call::new("putRecord")), refund).await.0, Ok(300));
}

#[tokio::test(start_paused = true)]
async fn a_body_is_not_parsed_before_its_attempt_is_paid_for() {
    let meter = meter("meter.hold = '20s'\ncalls.per_second = 1");
    let app = Router::new().fallback("").layer(meter.layer()).layer(Extension(account("alice")));
    let start = Instant::now();
    for _ in 0..3 {
        let answer = Answer::of(&app, app::write("applyWrites"), "no batch").await;
        answer.refused(400, "InvalidRequest");
    }
    assert_eq!(start.elapsed(), ms(2_000));
}
