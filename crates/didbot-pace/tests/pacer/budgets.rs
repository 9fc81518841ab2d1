//! What the pacer makes of a budget, and of a new one.

use super::*;

#[tokio::test(start_paused = true)]
async fn the_margin_delays_a_full_buckets_refill_once() {
    let pacer = Pacer::new(budget(ten_ops(10)));
    assert_eq!(waits(&pacer, &[write(10), write(1), write(1)]).await, [0, 1_100, 2_100]);
}

#[tokio::test(start_paused = true)]
async fn the_estimate_is_that_of_the_slower_bucket_from_what_remains() {
    let mut told = ten_ops(4);
    told["bytes"] = json!({"perHour": 36_000, "burst": 100});
    let pacer = pacer(told);
    let seconds = |ops, bytes| pacer.estimate(ops, bytes).as_secs_f64();
    assert_eq!([seconds(4, 100), seconds(100, 100), seconds(5, 155)], [0.0, 96.0, 5.5]);
    sleep(2_000).await;
    assert_eq!(seconds(100, 0), 94.0);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_can_never_fit_is_an_error() {
    let mut told = ten_ops(10);
    told["limits"] = json!({"maxBodyBytes": 50});
    let pacer = pacer(told);
    let error = pacer.slot(&write(11)).await.unwrap_err();
    assert_eq!(error.to_string(), "the call is 11 ops, and the limit `ops` admits at most 10");
    assert_eq!(pacer.slot(&write(1).with_bytes(51)).await.unwrap_err().limit(), "bytes");
    assert_eq!(wait(&pacer, &write(10)).await, 0);
}

#[tokio::test(start_paused = true)]
async fn nothing_waits_in_shadow_mode_or_for_an_exempt_account() {
    for (key, value) in [("enforced", false), ("exempt", true)] {
        let mut told = chat();
        (told["ops"], told[key]) = (ten_ops(0)["ops"].take(), json!(value));
        let pacer = pacer(told);
        assert_eq!(waits(&pacer, &vec![line("a").with_ops(11); 9]).await, [0; 9]);
        assert_eq!(pacer.estimate(100, 0), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_budget_reprices_those_who_wait_and_keeps_their_order() {
    let pacer = pacer(ten_ops(0));
    let retell = async {
        sleep(1_000).await;
        pacer.update(budget(json!({"ops": {"perHour": 36_000, "burst": 5, "remaining": 3}})));
    };
    let (large, small) = (write(10), [write(5), write(1), write(2)]);
    let (large, small, ()) =
        tokio::join!(biased; pacer.slot(&large), waits(&pacer, &small), retell);
    assert_eq!(large.unwrap_err().limit(), "ops");
    assert_eq!(small, [1_200, 1_300, 1_500]);
}

#[tokio::test(start_paused = true)]
async fn what_was_spent_stays_spent_under_a_new_budget() {
    let mut told = chat();
    told["ops"] = json!({"perHour": 3600, "burst": 10});
    let pacer = pacer(told.clone());
    waits(&pacer, &vec![line("a").with_ops(2); 5]).await;

    told["ops"]["burst"] = json!(12);
    told["windows"]["added"] = json!({"limit": 1, "periodMs": 9, "routes": ["read"]});
    pacer.update(budget(told));
    assert_eq!(waits(&pacer, &[line("a"), write(2), write(2)]).await, [1_000, 0, 2_000]);
}

#[tokio::test(start_paused = true)]
async fn what_remains_is_believed_once_the_last_call_must_be_counted_in_it() {
    for (age, waited) in [(200, 4_900), (201, 0)] {
        let pacer = Pacer::new(budget(ten_ops(10)));
        wait(&pacer, &write(5)).await;
        sleep(age).await;
        pacer.update(budget(ten_ops(10)));
        assert_eq!(wait(&pacer, &write(10)).await, waited);
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_figures_give_a_slot_or_an_error_but_no_panic_or_endless_wait() {
    let extremes = || [1, u64::MAX].into_iter();
    for (rate, burst) in extremes().flat_map(|rate| extremes().map(move |burst| (rate, burst))) {
        for (remaining, span) in [(0, Duration::ZERO), (u64::MAX, Duration::MAX)] {
            let bucket = json!({"perHour": rate, "burst": burst, "remaining": remaining});
            let told = budget(json!({
                "ops": bucket,
                "bytes": bucket,
                "calls": {"perSecond": rate as u32, "burst": burst as u32, "inFlight": rate as u32},
                "windows": {"w": {"limit": rate as u32, "periodMs": burst, "routes": ["putRecord"]}},
            }));
            let pacer = Pacer::new(told.clone()).with_margin(span);
            let small = Call::new("putRecord");
            let large = write(burst as u32).with_bytes(burst);
            for call in [&small, &small, &large, &large] {
                for name in [Some("w"), Some("bytes"), None] {
                    let ended =
                        tokio::time::timeout(Duration::from_hours(24 * 800), pacer.slot(call));
                    assert!(ended.await.is_ok());
                    pacer.limited(call, name, span);
                    pacer.estimate(u64::MAX, u64::MAX);
                    pacer.update(told.clone());
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_over_a_year_is_an_error_that_names_the_limit() {
    let window = json!({"limit": 1, "periodMs": u64::MAX, "routes": ["applyWrites"]});
    let pacer = pacer(json!({"windows": {"once": window}}));
    assert_eq!(wait(&pacer, &write(1)).await, 0);
    let error = pacer.slot(&write(1)).await.unwrap_err();
    assert_eq!(error.to_string(), "the call would have to wait over a year for the limit `once`");
}

#[tokio::test(start_paused = true)]
async fn what_was_spent_stays_spent_when_a_bucket_goes_from_hours_to_days() {
    let pacer = pacer(json!({"buckets": {"b": {"perHour": 3600, "burst": 10}}}));
    wait(&pacer, &write(10)).await;
    pacer.update(budget(json!({"buckets": {"b": {"perDay": 8640, "burst": 10}}})));
    assert_eq!(wait(&pacer, &write(2)).await, 20_000);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_another_limit_refused_spends_a_quota_only_once() {
    let mut told = ten_ops(10);
    told["windows"] = json!({"daily": {"unit": "ops", "limit": 5, "periodMs": 86_400_000}});
    let pacer = pacer(told);
    wait(&pacer, &write(5)).await;
    pacer.limited(&write(5), Some("ops"), Duration::from_secs(3));
    assert_eq!(wait(&pacer, &write(5)).await, 3_000);
}
