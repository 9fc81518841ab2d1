//! Bounding waits, hearing of them, and estimating them.

use std::sync::{Arc, Mutex, OnceLock};

use didbot_pace::{KeepNewest, Outcome};

use super::*;

const FIVE_SECONDS: Duration = Duration::from_secs(5);

/// The milliseconds after which a call failed, and the wait that its error tells.
async fn failure(pacer: &Pacer, call: &Call) -> (u128, Option<Duration>) {
    let start = Instant::now();
    let error = pacer.slot(call).await.unwrap_err();
    assert!(error.is_timeout(), "{error}");
    (start.elapsed().as_millis(), error.wait())
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_certain_to_pass_the_bound_fails_at_once_and_holds_nobody_back() {
    let pacer = pacer(ten_ops(0)).with_max_wait(FIVE_SECONDS);
    let (large, small) = (write(6), write(5));
    let ended = tokio::join!(biased; failure(&pacer, &large), wait(&pacer, &small));
    assert_eq!(ended, ((0, Some(Duration::from_secs(6))), 5_000));
    let error = pacer.slot(&large).await.unwrap_err();
    assert_eq!(error.to_string(), "the call would have to wait over 5s for the limit `ops`");
    assert!(!pacer.slot(&write(11)).await.unwrap_err().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn a_wait_of_unknown_length_fails_at_the_bound() {
    let pacer = pacer(json!({"calls": {"inFlight": 1}})).with_max_wait(FIVE_SECONDS);
    let (call, _slot) = (write(1), pacer.slot(&write(1)).await.unwrap());
    assert_eq!(join_all([&call; 2].map(|call| failure(&pacer, call))).await, [(5_000, None); 2]);
}

#[tokio::test(start_paused = true)]
async fn only_waits_from_the_threshold_on_are_reported_and_each_once() {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let heard = reports.clone();
    let pacer = pacer(ten_ops(0)).on_wait(FIVE_SECONDS, move |wait| {
        heard.lock().unwrap().push(format!("{} {:?}", wait.limit(), wait.duration()));
    });
    let wake_all = async {
        sleep(1_000).await;
        pacer.update(budget(ten_ops(1)));
    };
    let calls = [write(9), write(4), write(5)];
    tokio::join!(waits(&pacer, &calls), wake_all);
    assert_eq!(*reports.lock().unwrap(), ["ops 9s", "ops 5s"]);
}

#[tokio::test(start_paused = true)]
async fn the_hook_may_set_a_newer_value() {
    let handle = Arc::new(OnceLock::<Mutex<Option<KeepNewest<(), u32>>>>::new());
    let held = handle.clone();
    let pacer = pacer(ten_ops(0)).on_wait(FIVE_SECONDS, move |_| {
        held.get().unwrap().lock().unwrap().take().unwrap().set((), write(9), 2).unwrap();
    });
    let sent = &Mutex::new(Vec::new());
    let (newest, sender) = pacer.keep_newest(|(), value| async move {
        sent.lock().unwrap().push(value);
        Outcome::Done
    });
    newest.set((), write(9), 1).unwrap();
    handle.set(Some(newest).into()).unwrap();
    sender.await.unwrap();
    assert_eq!(*sent.lock().unwrap(), [2]);
}

#[tokio::test(start_paused = true)]
async fn an_estimate_for_calls_is_that_of_their_slowest_limit() {
    let mut told = ten_ops(10);
    told["buckets"] = json!({"follows": {"collections": ["a.b.follow"], "perDay": 24, "burst": 2}});
    told["windows"] = json!({
        "lines": {"limit": 2, "periodMs": 60_000, "scope": "channel", "routes": ["putRecord"]},
    });
    let pacer = pacer(told);
    let seconds = |calls: &[Call]| pacer.estimate_for(calls).map(|time| time.as_secs());
    let follows = |count| write(count).with_collection("a.b.follow", count);
    let put = |channel| Call::new("putRecord").with_scope("channel", channel);

    assert_eq!(seconds(&[]).unwrap(), 0);
    assert_eq!(seconds(&[write(10), follows(2)]).unwrap(), 2);
    assert_eq!(seconds(&[follows(2), follows(2)]).unwrap(), 7_200);
    assert_eq!(seconds(&["a", "a", "a", "a", "a", "b", "b"].map(put)).unwrap(), 120);
    let error = seconds(&[follows(3)]).unwrap_err();
    assert_eq!(error.to_string(), "the call is 3 ops, and the limit `follows` admits at most 2");
}
