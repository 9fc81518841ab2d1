//! The time of one decision, beside governor.

use std::{num::NonZeroU32, thread};

use didbot_serve::write_meter::WriteMeter;
use governor::{Quota, RateLimiter, clock::FakeRelativeClock};

use crate::{
    harness::{compare, medians, nanos, report},
    limiters::{Limiter, SHARED, TwoGovernors, filled, grow_and_shrink, longest, meter, traffic},
};

const ROUNDS: usize = 15;

pub fn run() {
    for (work, accounts, threads, target) in [
        ("a decision, one hot account", 1, 1, 1.3),
        ("the same, on two threads", 1, 2, 1.3),
        ("a decision, 10,000 accounts", 10_000, 1, 1.0),
        ("the same, on two threads", 10_000, 2, 1.0),
        ("a decision, 1,000,000 accounts", 1_000_000, 1, 0.75),
        ("the same, on two threads", 1_000_000, 2, 0.75),
    ] {
        let traffic = traffic(accounts, accounts.max(200_000));
        let (ours, peer) = (filled::<WriteMeter>(accounts), filled::<TwoGovernors>(accounts));
        let [ours, peer] = medians(
            ROUNDS,
            [&mut || round(&ours, &traffic, threads), &mut || round(&peer, &traffic, threads)],
        );
        compare(work, "ns", ours, ("two governors", peer), target);
    }

    with_a_shared_bucket();
    longest_pause();
}

/// The nanoseconds that a decision takes its thread.
fn round(limiter: &impl Limiter, traffic: &[String], threads: usize) -> f64 {
    let share = traffic.len() / threads;
    let elapsed = nanos(|| {
        thread::scope(|scope| {
            for accounts in traffic.chunks(share) {
                scope.spawn(move || accounts.iter().for_each(|account| limiter.admit(account)));
            }
        });
    });
    elapsed / share as f64
}

fn with_a_shared_bucket() {
    let traffic = traffic(10_000, 200_000);
    for (work, threads) in [("a decision with a shared bucket", 1), ("the same, on two threads", 2)]
    {
        let [shared, plain] = [SHARED, ""].map(meter);
        let [shared, plain] = medians(
            15,
            [&mut || round(&shared, &traffic, threads), &mut || round(&plain, &traffic, threads)],
        );
        report(work, format!("{shared:.0} ns"), format!("with none: {plain:.0} ns"));
    }
}

fn longest_pause() {
    let accounts = traffic(1_000_000, 1_000_000);
    let [ours, peer] =
        medians(5, [&mut || grow_and_shrink(&accounts).1, &mut || governors_pause(&accounts)]);
    let work = "the longest call while the table grows or shrinks";
    compare(work, "µs", ours / 1e3, ("one governor", peer / 1e3), 0.1);
}

/// Its sweep is not one call's pause, since it locks a shard at a time; so only growth counts.
fn governors_pause(accounts: &[String]) -> f64 {
    let quota = Quota::per_hour(NonZeroU32::MIN);
    let limiter = RateLimiter::dashmap_with_clock(quota, FakeRelativeClock::default());
    longest(accounts, |account| assert!(limiter.check_key(account).is_ok()))
}
