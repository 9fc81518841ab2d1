//! The meter without HTTP.

use didbot_serve::write_meter::{
    Account, Call, Clock, Config, RefusalKind, WriteMeter, WriteMeterLayer, WritesSection,
};
use futures_util::FutureExt;
use http::Method;

use crate::harness::app::{account, meter, ms};

#[test]
fn in_memory_a_charge_is_ready_at_once_and_allocates_nothing() {
    fn sendable<T: Send>(value: T) -> T {
        value
    }
    let meter = WriteMeter::new(&"writes.ops_per_hour = 1".parse().unwrap()).unwrap();
    let decide = || {
        let account: Account = "did:plc:ewvi7nxzyoun6zhxrhs64oiz".parse().unwrap();
        let call = Call::new("send").with_bytes(120).with_scope("channel", "42");
        sendable(meter.charge(&account, &call)).now_or_never().unwrap().is_ok()
    };
    assert!(decide());
    let admitted = allocation_counter::measure(|| assert!((1..1_000).all(|_| decide())));
    assert!(!(0..50).any(|_| decide()));
    let refused = allocation_counter::measure(|| assert!(!decide()));
    assert_eq!((admitted.count_total, refused.count_total), (0, 0));
}

#[tokio::test]
async fn a_call_that_can_never_fit_has_no_wait_and_spends_nothing() {
    let (meter, _) = meter("routes.send = { max_bytes = 10, ops = 3 }");
    let alice = account("alice");
    for (call, kind, limit) in [
        (Call::new("import").with_ops(1_001), RefusalKind::InvalidRequest, Some("ops")),
        (Call::new("import").with_bytes(u64::MAX), RefusalKind::PayloadTooLarge, Some("bytes")),
        (Call::new("send").with_bytes(11), RefusalKind::PayloadTooLarge, Some("bytes")),
        (Call::new("applyWrites").with_ops(201), RefusalKind::InvalidRequest, None),
    ] {
        let refusal = meter.charge(&alice, &call).await.unwrap_err();
        assert_eq!((refusal.kind(), refusal.limit(), refusal.wait()), (kind, limit, None));
    }
    drop(meter.charge(&alice, &Call::new("send").with_bytes(10)).await.unwrap());
    assert_eq!(meter.budget(&alice).await.ops().unwrap().remaining(), Some(997));
}

#[tokio::test]
async fn frequent_calls_lose_no_fraction() {
    let (meter, clock) = meter("writes = { ops_per_hour = 25_200, ops_burst = 200 }");
    let alice = account("alice");
    drop(meter.charge(&alice, &Call::new("import").with_ops(200)).await.unwrap());
    let mut admitted = 0;
    while clock.elapsed() < ms(3_000) {
        clock.advance(std::time::Duration::from_nanos(333_333));
        admitted += u32::from(meter.charge(&alice, &Call::new("send")).await.is_ok());
    }
    assert_eq!(admitted, 21);
}

#[tokio::test(start_paused = true)]
async fn a_meter_can_follow_tokios_clock() {
    let meter = WriteMeter::builder(&Config::default()).clock(Clock::tokio()).build().unwrap();
    let (alice, all) = (account("alice"), Call::new("import").with_ops(1_000));
    drop(meter.charge(&alice, &all).await.unwrap());
    tokio::time::sleep(ms(999_999)).await;
    assert_eq!(meter.charge(&alice, &all).await.unwrap_err().wait(), Some(ms(1)));
    tokio::time::sleep(ms(1)).await;
    assert!(meter.charge(&alice, &all).await.is_ok());
}

#[tokio::test]
async fn overrides_inherit_the_rest_and_exempt_accounts_keep_only_the_limits() {
    let (meter, _) = meter(
        "accounts = { importer.ops_burst = 50_000, ours.exempt = true }
         calls = { per_second = 2 }
         windows.one = { limit = 1, routes = ['putRecord'] }",
    );
    let large = Call::new("import").with_ops(50_000);
    drop(meter.charge(&account("importer"), &large).await.unwrap());
    let refusal = meter.charge(&account("importer"), &Call::new("send")).await.unwrap_err();
    assert_eq!(refusal.wait(), Some(ms(1_000)));
    assert!(meter.charge(&account("Importer"), &large).await.is_err());

    let put = Call::new("putRecord").with_ops(1_000_000);
    let tracked = meter.accounts_tracked();
    for _ in 0..5 {
        meter.charge(&account("ours"), &put).await.unwrap().refund().await;
    }
    assert_eq!(meter.accounts_tracked(), tracked);
    let refusal = meter.charge(&account("ours"), &put.with_bytes(3 << 20)).await.unwrap_err();
    assert_eq!(refusal.kind(), RefusalKind::PayloadTooLarge);
}

#[tokio::test]
async fn made_up_scopes_stop_at_max_scopes_and_hinder_nobody_else_in_memory() {
    let (meter, clock) = meter(
        "limits.max_scopes = 100
         routes.send.ops = 0
         windows.lines = { limit = 5, scope = 'channel', routes = ['send'] }",
    );
    let send = async |name, channel: usize| {
        let call = Call::new("send").with_scope("channel", format!("{channel:>5000}"));
        meter.charge(&account(name), &call).await.map(drop)
    };
    let held = allocation_counter::measure(|| {
        (0..100).for_each(|channel| send("alice", channel).now_or_never().unwrap().unwrap());
    });
    assert!(held.bytes_current < 100 * 500, "{held:?}");
    assert_eq!(send("alice", 100).await.unwrap_err().limit(), Some("scopes"));
    assert_eq!((send("alice", 7).await, send("bob", 100).await), (Ok(()), Ok(())));
    clock.advance(ms(1_000));
    assert_eq!(send("alice", 100).await, Ok(()));
}

#[tokio::test]
async fn the_longest_wait_is_named_and_of_equals_the_bucket() {
    for (period, named) in [(999, "ops"), (1_000, "ops"), (1_001, "puts")] {
        let (meter, _) = meter(&format!(
            "windows.puts = {{ limit = 1, period = '{period}ms', routes = ['putRecord'] }}"
        ));
        let (alice, put) = (account("alice"), Call::new("putRecord"));
        drop(meter.charge(&alice, &Call::new("import").with_ops(999)).await.unwrap());
        drop(meter.charge(&alice, &put).await.unwrap());
        assert_eq!(meter.charge(&alice, &put).await.unwrap_err().limit(), Some(named));
    }
}

#[tokio::test]
async fn a_meter_tells_its_routes_and_its_mode_and_prints_no_account() {
    let [meter, shadow] = ["accounts.alice.ops_burst = 500", "meter.mode = 'shadow'"]
        .map(|config| WriteMeter::new(&config.parse().unwrap()).unwrap());
    let path = "/xrpc/com.atproto.repo.putRecord";
    let routes = [Method::POST, Method::GET].map(|method| meter.route(&method, path));
    assert_eq!(routes, [Some("putRecord"), None]);
    assert_eq!([meter.is_enforced(), shadow.is_enforced()], [true, false]);
    assert_eq!(meter.is_store_up(), None);

    let permit = meter.charge(&account("alice"), &Call::new("send")).await.unwrap();
    let printed = format!("{permit:?} {meter:?}");
    assert!(printed.starts_with("Permit { .. } WriteMeter {"), "{printed}");
    assert!(!printed.contains("alice"), "{printed}");
}

#[test]
fn a_bad_config_stops_startup_with_the_key_and_the_fix() {
    let writes = WritesSection { ops_burst: Some(199), ..Default::default() };
    let error = WriteMeterLayer::new(&writes).unwrap_err().to_string();
    assert!(error.contains("writes.ops_burst: 199") && error.contains("passes is 200"), "{error}");
    assert!(error.ends_with("meter.builtin_routes = false"), "{error}");
}

#[test]
fn the_commented_config_holds_the_defaults() {
    let file = Config::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../config/didbot.toml")).unwrap();
    let told = |config| WriteMeter::new(config).unwrap().default_budget();
    assert_eq!(told(&file), told(&Config::default()));
}
