//! What named and shared buckets and windows of amounts cost, in time and in memory.

use std::time::Duration;

use allocation_counter::measure;
use didbot_serve::write_meter::{ManualClock, WriteMeter};

use crate::{
    decision::round,
    harness::{Target::AtMost, compare, medians},
    limiters::{Limiter, config, did, meter, traffic},
};

const ACCOUNTS: usize = 10_000;
const SHARED: &str =
    "buckets.host = { shared = true, per_hour = 200_000, burst = 1_000_000_000 }\n";

fn quota(limit: u64) -> String {
    format!("windows.daily = {{ unit = 'ops', limit = {limit}, period = '1d' }}\n")
}

pub fn run() {
    let traffic = traffic(ACCOUNTS, 200_000);
    for (work, threads) in [("a decision with a shared bucket", 1), ("the same, on two threads", 2)]
    {
        let [shared, plain] = [SHARED, ""].map(meter);
        let [shared, plain] = medians(
            15,
            [&mut || round(&shared, &traffic, threads), &mut || round(&plain, &traffic, threads)],
        );
        compare(work, "ns", shared, ("with none", plain), AtMost(2.0));
    }

    let both = quota(10_000) + SHARED;
    let [(few, _), (many, idle)] = [100_000, 1_000_000].map(|it| heap_each(&both, it, 1));
    let work = "heap for an account with a quota and a shared bucket, at 1,000,000";
    compare(work, "B", many, ("at 100,000", few), AtMost(1.25));
    compare("the same, once they are idle", "B", idle, ("while active", many), AtMost(0.01));

    let [(small, _), (large, _)] = [1_000, 100_000].map(|it| heap_each(&quota(it), 50, it));
    let work = "heap for an account that spends a quota of 100,000 ops, one at a time";
    compare(work, "B", large, ("a quota of 1,000", small), AtMost(1.05));
}

/// The heap for each account after they spread so many calls over a day, and then once they are idle.
fn heap_each(more: &str, accounts: usize, calls: u64) -> (f64, f64) {
    const DAY: Duration = Duration::from_secs(86_400);
    let (clock, dids) = (ManualClock::new(), Vec::from_iter((0..accounts).map(did)));
    let meter = WriteMeter::builder(&config(more)).clock(clock.clone()).build().expect("a meter");
    let active = measure(|| {
        for _ in 0..calls {
            dids.iter().for_each(|account| meter.admit(account));
            clock.advance(DAY.div_f64(calls as f64));
        }
    });
    let freed = measure(|| {
        clock.advance(DAY * 100_000);
        (0..500).for_each(|_| meter.admit(&dids[0]));
    });
    let each = |bytes: i64| bytes as f64 / accounts as f64;
    (each(active.bytes_current), each(active.bytes_current + freed.bytes_current))
}
