//! The pacer beside a client that only retries, and the cost of a slot as the queue grows.

use std::{cell::Cell, time::Duration};

use didbot_pace::{Budget, Call, Pacer, WindowBudget};
use didbot_serve::write_meter::{Clock, WriteMeter};
use futures_util::future::join_all;
use tokio::{
    runtime::{Builder, Runtime},
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::harness::{compare, medians, nanos, report};

const TASKS: usize = 32;

pub fn run() {
    let lines = "routes.send = { ops = 0 }\nwindows.lines = { limit = 5, routes = ['send'] }\n\
                 calls = { per_second = 100, burst = 500 }";
    let jobs = [
        ("37,642 records, one a call", "", Call::new("createRecord"), 37_642),
        ("37,600 records, 200 a call", "", Call::new("applyWrites").with_ops(200), 188),
        ("1,000 lines at 5 a second", lines, Call::new("send"), 1_000),
    ];
    for (work, config, call, count) in jobs {
        let [paced, retried] = [true, false].map(|is_paced| {
            let (refusals, time) = paused().block_on(send(config, &call, count, is_paced));
            format!("{refusals} refusals, {:.1} s", time.as_secs_f64())
        });
        let work = format!("{work}, from {TASKS} tasks in virtual time");
        report(&work, paced, format_args!("retrying after `Retry-After`: {retried}"));
    }

    for (work, channels) in [("one channel", 1), ("a channel each", usize::MAX)] {
        let cost = |waiting| move || slot_nanos(waiting, channels);
        let [longest, long, short] =
            medians(5, [&mut cost(100_000), &mut cost(10_000), &mut cost(1_000)]);
        for (waiting, nanos, bound) in [("10,000", long, 1.0), ("100,000", longest, 2.0)] {
            let work = format!("a slot with {waiting} calls waiting, {work}");
            compare(&work, "ns", nanos, ("1,000 waiting", short), bound);
        }
    }
}

fn paused() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().expect("a runtime")
}

/// Makes `count` calls, each 10 to 90 ms from the meter, and gives the refusals and the time.
async fn send(config: &str, call: &Call, count: u64, is_paced: bool) -> (u64, Duration) {
    let config = config.parse().expect("a config");
    let meter = WriteMeter::builder(&config).clock(Clock::tokio()).build().expect("a meter");
    let account = "did:plc:bench".parse().expect("an account");
    let pacer =
        is_paced.then_some(Pacer::new(meter.budget(&account).await).on_wait(Duration::MAX, |_| ()));
    let (start, left, attempts) = (Instant::now(), Cell::new(count), Cell::new(0));
    let deliver = async || loop {
        let _slot = match &pacer {
            Some(pacer) => Some(pacer.slot(call).await.expect("the call fits")),
            None => None,
        };
        attempts.update(|attempts| attempts + 1);
        let trip = Duration::from_millis(10 + attempts.get() * 37 % 81);
        sleep(trip).await;
        let answer = meter.charge(&account, call).await.map(drop);
        sleep(trip).await;
        let Err(refusal) = answer else { return };
        let wait = refusal.wait().expect("the call fits");
        match &pacer {
            Some(pacer) => pacer.limited(call, refusal.limit(), wait),
            None => sleep(Duration::from_secs_f64(wait.as_secs_f64().ceil())).await,
        }
    };
    let task = async || {
        while let Some(rest) = left.get().checked_sub(1) {
            left.set(rest);
            deliver().await;
        }
    };
    join_all((0..TASKS).map(|_| task())).await;
    (attempts.get() - count, start.elapsed())
}

/// The real time of a slot, from asking to going, among tasks that each ask again at once. Two
/// windows that they all share bind by turns, and each channel has its own.
fn slot_nanos(waiting: usize, channels: usize) -> f64 {
    const SLOTS: usize = 200_000;
    let window =
        |limit, millis| WindowBudget::new(limit, Duration::from_millis(millis), ["putRecord"]);
    let budget = Budget::builder()
        .window("channel", window(5, 1_000).with_scope("channel"))
        .window("long", window(50, 1_000))
        .window("short", window(20, 300));
    let (runtime, (went, mut slots)) = (paused(), mpsc::unbounded_channel());
    let _entered = runtime.enter();
    let pacer = Pacer::new(budget.build().expect("a budget"));
    for task in 0..waiting {
        let call = Call::new("putRecord").with_scope("channel", (task % channels).to_string());
        let (pacer, went) = (pacer.clone(), went.clone());
        runtime.spawn(
            async move { while pacer.slot(&call).await.is_ok() && went.send(()).is_ok() {} },
        );
    }
    let mut pass = |count| {
        runtime.block_on(async {
            for _ in 0..count {
                slots.recv().await;
            }
        });
    };
    // By then every task has asked.
    pass(1_000);
    nanos(|| pass(SLOTS)) / SLOTS as f64
}
