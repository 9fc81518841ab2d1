//! The time of one decision, beside two governors.

use std::thread;

use didbot_serve::write_meter::WriteMeter;

use crate::{
    harness::{Target::AtMost, compare, medians, nanos, report},
    limiters::{Limiter, TwoGovernors, filled, traffic},
};

const ROUNDS: usize = 15;

pub fn run() {
    for (work, accounts, threads, target) in [
        ("a decision, one hot account", 1, 1, 1.1),
        ("the same, on two threads", 1, 2, 1.1),
        ("a decision, 10,000 accounts", 10_000, 1, 1.0),
        ("the same, on two threads", 10_000, 2, 1.0),
        ("a decision, 1,000,000 accounts", 1_000_000, 1, 0.55),
        ("the same, on two threads", 1_000_000, 2, 0.55),
    ] {
        let traffic = traffic(accounts, accounts.max(200_000));
        let (ours, peer) = (filled::<WriteMeter>(accounts), filled::<TwoGovernors>(accounts));
        let [ours, peer] = medians(
            ROUNDS,
            [&mut || round(&ours, &traffic, threads), &mut || round(&peer, &traffic, threads)],
        );
        compare(work, "ns", ours, ("two governors", peer), AtMost(target));
    }

    let (meter, traffic) = (filled::<WriteMeter>(10_000), traffic(10_000, 200_000));
    let counted = allocation_counter::measure(|| traffic.iter().for_each(|it| meter.admit(it)));
    report("allocations in 200,000 decisions for known accounts", counted.count_total, "");
}

/// The nanoseconds that a decision takes its thread.
pub fn round(limiter: &impl Limiter, traffic: &[String], threads: usize) -> f64 {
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
