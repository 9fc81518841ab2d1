//! Plans, from the config and from the host.

use std::time::{Duration, UNIX_EPOCH};

use didbot_serve::write_meter::{
    Account, Call, Clock, ManualClock, Permit, Refusal, RefusalKind, Spent, WriteMeter,
    WritesSection,
    config::{BucketFigures, PlanSection},
};

use crate::harness::app::{App, account, chunked, config, meter, ms, write};

const PLANS: &str = "buckets.daily = { per_day = 2_400, burst = 1_000 }
    plans.new = { ops_per_hour = 360, ops_burst = 100, buckets.daily = { per_hour = 10, burst = 100 } }
    plans.pro = { ops_per_hour = 36_000, ops_burst = 5_000, buckets.daily.burst = 5_000 }
    accounts.fixed.plan = 'new'
    accounts.own.ops_burst = 777\n";

async fn charge(meter: &WriteMeter, account: &Account, ops: u32) -> Result<Permit, Refusal> {
    meter.charge(account, &Call::new("import").with_ops(ops)).await
}

/// Of ops, and of `daily`.
async fn left(meter: &WriteMeter, account: &Account) -> [u64; 2] {
    let budget = meter.budget(account).await;
    [budget.ops().unwrap().remaining(), budget.named_limits().next().unwrap().remaining()]
        .map(Option::unwrap)
}

#[tokio::test]
async fn own_keys_beat_a_plan_and_the_configs_plan_beats_the_hosts() {
    let (meter, _clock) = meter(PLANS);
    for (name, host_plan, plan, figures) in [
        ("alice", "pro", Some("pro"), (36_000, 5_000)),
        ("fixed", "pro", Some("new"), (360, 100)),
        ("own", "pro", Some("pro"), (36_000, 777)),
        ("alice", "unknown", None, (3_600, 1_000)),
    ] {
        let budget = meter.budget(&account(name).with_plan(host_plan)).await;
        let ops = budget.ops().unwrap();
        assert_eq!((budget.plan(), (ops.per_hour(), ops.burst())), (plan, figures));
    }
}

#[tokio::test]
async fn a_change_of_plan_after_days_gives_no_fresh_burst_and_no_lock_out() {
    let (meter, clock) = meter(PLANS);
    let [new, pro] = ["new", "pro"].map(|plan| account("alice").with_plan(plan));
    clock.advance(Duration::from_secs(9 * 86_400));
    drop(charge(&meter, &new, 100).await.unwrap());
    assert_eq!(left(&meter, &pro).await, [4_900; 2]);
    drop(charge(&meter, &pro, 4_900).await.unwrap());

    // Down: it waits for one op at the new rates, and not for the 5,000 that it spent.
    let refusal = charge(&meter, &new, 1).await.unwrap_err();
    assert_eq!((refusal.limit(), refusal.wait()), (Some("daily"), Some(ms(360_000))));
    // Up again: going back and forth has gained it nothing.
    assert_eq!(left(&meter, &pro).await, [0; 2]);
    assert_eq!(left(&meter, &new).await, [0; 2]);
    clock.advance(ms(360_000));
    assert_eq!(left(&meter, &new).await, [36, 1]);
    drop(charge(&meter, &new, 1).await.unwrap());
}

#[tokio::test]
async fn a_quota_counts_what_was_spent_on_another_plan() {
    let (meter, clock) = meter(
        "windows.daily = { unit = 'ops', limit = 100, period = '1d' }
         plans.pro.windows.daily.limit = 500",
    );
    let (free, pro) = (account("alice"), account("alice").with_plan("pro"));
    drop(charge(&meter, &free, 100).await.unwrap());
    clock.advance(Duration::from_secs(43_200));
    assert_eq!(left(&meter, &pro).await[1], 400);
    drop(charge(&meter, &pro, 60).await.unwrap());

    let refusal = charge(&meter, &free, 40).await.unwrap_err();
    assert_eq!((refusal.limit(), refusal.wait()), (Some("daily"), Some(ms(43_200_000))));
    clock.advance(ms(43_200_000));
    assert_eq!([left(&meter, &free).await[1], left(&meter, &pro).await[1]], [40, 440]);
}

#[tokio::test]
async fn a_call_that_is_larger_than_its_plans_burst_names_the_limit() {
    let (meter, _clock) = meter(PLANS);
    let refusal = charge(&meter, &account("fixed"), 101).await.unwrap_err();
    assert_eq!(
        (refusal.kind(), refusal.limit(), refusal.wait()),
        (RefusalKind::InvalidRequest, Some("ops"), None)
    );
}

#[tokio::test]
async fn figures_from_code_beat_a_plan_and_the_config_beats_them() {
    let (meter, _clock) = meter(PLANS);
    let daily = BucketFigures { burst: Some(40.into()), ..Default::default() };
    let buckets = [("daily".into(), daily)].into();
    let limits = PlanSection { ops_burst: Some(75), buckets, ..Default::default() };
    for (name, figures) in [("alice", [75, 40]), ("own", [777, 40]), ("fixed", [100, 100])] {
        let account = account(name).with_plan("pro").with_limits(limits.clone());
        assert_eq!(left(&meter, &account).await, figures, "{name}");
    }
}

#[tokio::test]
async fn any_figures_from_code_are_safe_and_a_refill_of_0_closes() {
    let (meter, _clock) = meter(PLANS);
    let with = |ops_per_hour, bytes_burst| {
        let bytes_per_hour = Some(1);
        account("a").with_limits(WritesSection {
            ops_per_hour,
            ops_burst: None,
            bytes_per_hour,
            bytes_burst,
        })
    };
    let closed = charge(&meter, &with(Some(0), None), 1).await.unwrap_err();
    assert_eq!((closed.kind(), closed.limit()), (RefusalKind::Forbidden, Some("ops")));
    let vast = with(Some(u32::MAX), Some(u64::MAX));
    drop(charge(&meter, &vast, 1).await.unwrap());
    assert_eq!(meter.budget(&vast).await.bytes().unwrap().burst(), 876_600);
}

#[tokio::test]
async fn each_of_many_distinct_rates_is_exact() {
    let (meter, _clock) = meter("");
    for burst in 1..300 {
        let limits = WritesSection { ops_burst: Some(burst), ..Default::default() };
        let account = account(&burst.to_string()).with_limits(limits);
        drop(charge(&meter, &account, burst).await.unwrap());
        assert_eq!(charge(&meter, &account, 1).await.unwrap_err().wait(), Some(ms(1_000)));
    }
}

#[tokio::test]
async fn a_figure_of_0_refuses_what_spends_it_with_403_and_no_wait() {
    let app = App::new(
        "windows.puts = { limit = 5, routes = ['putRecord'] }
         accounts.alice = { windows.puts.limit = 0, ops_burst = 1 }\n",
    );
    let closed = app.send(write("putRecord"), "{}").await;
    assert!(closed.refused(403, "Forbidden").contains("`puts`"));
    assert_eq!(app.send(write("createRecord"), "{}").await.status, 200);
    assert_eq!(app.handled(), 1);
}

#[tokio::test]
async fn an_accounts_section_ends_at_its_until_and_what_was_exempt_is_never_charged() {
    let text = "accounts.a = { exempt = true, until = 1970-01-01T00:01:00Z }";
    let (clock, a) = (ManualClock::new(), account("a"));
    let moving = clock.clone();
    let dated = Clock::from(clock.clone()).with_wall_time(move || UNIX_EPOCH + moving.elapsed());
    let meter = WriteMeter::builder(&text.parse().unwrap()).clock(dated).build().unwrap();
    clock.advance(ms(59_999));
    drop(charge(&meter, &a, 5_000).await.unwrap());
    clock.advance(ms(1));
    drop(charge(&meter, &a, 1_000).await.unwrap());
    assert_eq!(charge(&meter, &a, 1).await.unwrap_err().limit(), Some("ops"));
}

#[tokio::test]
async fn settling_a_call_of_an_earlier_plan_does_not_bring_its_refill_back() {
    let (meter, clock) = meter(PLANS);
    let [new, pro] = ["new", "pro"].map(|plan| account("alice").with_plan(plan));
    let [refunded, raised] = [charge(&meter, &pro, 1).await, charge(&meter, &pro, 1).await];
    drop(charge(&meter, &new, 90).await.unwrap());
    refunded.unwrap().refund().await;
    raised.unwrap().settle(Spent::ops(4)).await;
    clock.advance(ms(360_000));
    assert_eq!(left(&meter, &new).await, [5 + 36, 5 + 1]);
}

#[tokio::test]
async fn a_reset_during_an_exemption_lasts_beyond_it() {
    let (meter, _clock) = meter(PLANS);
    drop(charge(&meter, &account("alice"), 600).await.unwrap());
    meter.reload(&config(&format!("{PLANS}accounts.alice.exempt = true"))).unwrap();
    assert!(meter.reset(&account("alice")).await);
    meter.reload(&config(PLANS)).unwrap();
    assert_eq!(left(&meter, &account("alice")).await, [1_000; 2]);
}

#[tokio::test]
async fn closed_bytes_refuse_a_body_with_no_length_as_closed_too() {
    let app = App::new("accounts.alice.bytes_burst = 0");
    for body in ["x".into(), chunked("x")] {
        let answer = app.send(write("createRecord"), body).await;
        answer.refused(403, "Forbidden");
        assert_eq!(answer.header("ratelimit-name"), Some("bytes"));
    }
}
