//! What `[calls]` and windows add to a decision.

use crate::{
    harness::{compare, figure, medians, nanos_each, report},
    limiters::{Limiter, charge, did, meter, send, windows},
};

const CALLS: usize = 100_000;

pub fn run() {
    let (alice, bob) = (did(1), did(2));
    let (plain, windowed) = (meter(""), meter(&windows("1ms")));
    let gated = meter("calls = { per_second = 1_000_000_000, in_flight = 32 }");
    let [plain, unused, beside, two, gated] = medians(
        21,
        [
            &mut || nanos_each(CALLS, |_| plain.admit(&alice)),
            &mut || nanos_each(CALLS, |_| windowed.admit(&bob)),
            &mut || nanos_each(CALLS, |_| windowed.admit(&alice)),
            &mut || nanos_each(CALLS, |_| charge(&windowed, &alice, &send(0))),
            &mut || nanos_each(CALLS, |_| gated.admit(&alice)),
        ],
    );
    let work = "a decision on a meter whose windows it does not spend";
    compare(work, "ns", unused, ("with no windows", plain), 1.05);
    let work = "the same, for an account whose other calls spend them";
    compare(work, "ns", beside, ("with no windows", plain), 1.05);
    report("a call that spends two scoped windows", format_args!("{} ns", figure(two)), "");
    report("a decision with `[calls]` on, in flight too", format_args!("{} ns", figure(gated)), "");
}
