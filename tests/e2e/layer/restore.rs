//! Charging the calls of an earlier run again.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use didbot_serve::write_meter::{Call, Clock, WriteMeter};

use crate::harness::app::{account, ms};

#[tokio::test]
async fn a_restored_call_counts_at_its_time_is_never_refused_and_makes_no_debt() {
    let config = "calls = { per_second = 1, burst = 1, in_flight = 1 }
        buckets.host = { shared = true, per_hour = 3_600, burst = 8_000 }";
    let millis = Arc::new(AtomicU64::new(0));
    let clock = Clock::from_fn({
        let millis = millis.clone();
        move || ms(millis.load(Relaxed))
    });
    let builder = WriteMeter::builder(&config.parse().unwrap()).clock(clock);
    let meter =
        builder.on_decision(|decision| assert_eq!(decision.call().name(), "live")).build().unwrap();
    millis.store(1_800_000_000_000, Relaxed);
    let (alice, past) = (account("alice"), Call::new("past").with_ops(2_000));
    let _held = [meter.restore(&alice, &past), meter.restore(&alice, &past)];
    millis.fetch_add(7_000, Relaxed);

    let budget = meter.budget(&alice).await;
    assert_eq!(budget.ops().unwrap().remaining(), Some(7));
    assert_eq!(budget.named_limits().next().unwrap().remaining(), Some(4_007 - 3_999));
    drop(meter.charge(&alice, &Call::new("live").with_ops(7)).await.unwrap());
}
