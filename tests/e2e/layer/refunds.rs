//! Refunds that come late, overlap, or outlive their account's entry.

use didbot_serve::write_meter::{Call, Permit, WriteMeter};

use crate::harness::app::{account, meter, ms};

async fn charge(meter: &WriteMeter, ops: u32) -> Permit {
    meter.charge(&account("alice"), &Call::new("import").with_ops(ops)).await.unwrap()
}

async fn ops_left(meter: &WriteMeter) -> u64 {
    meter.budget(&account("alice")).await.ops().unwrap().remaining().unwrap()
}

/// Enough of another account's calls to sweep the whole table.
async fn sweep(meter: &WriteMeter) {
    for _ in 0..300 {
        drop(meter.charge(&account("bob"), &Call::new("import").with_ops(1)).await);
    }
}

#[tokio::test]
async fn a_late_refund_gives_back_only_what_time_has_not() {
    let (meter, clock) = meter("");
    let permit = charge(&meter, 100).await;
    clock.advance(ms(60_000));
    drop(charge(&meter, 500).await);
    permit.refund().await;
    assert_eq!(ops_left(&meter).await, 500);
}

#[tokio::test]
async fn calls_that_are_all_refunded_leave_the_bucket_full_in_any_order() {
    for (calls, ops, stride) in [(2, 500, 1), (64, 15, 1), (64, 15, 7), (64, 15, 64)] {
        let (meter, _clock) = meter("");
        let mut permits = Vec::new();
        for _ in 0..calls {
            permits.push(charge(&meter, ops).await);
        }
        while !permits.is_empty() {
            permits.remove((permits.len() * 64 - stride) % permits.len()).refund().await;
        }
        assert_eq!(ops_left(&meter).await, 1_000, "{calls} calls, by {stride}");
    }
}

#[tokio::test]
async fn a_full_bucket_forgets_no_refund_while_an_earlier_charge_could_claim_it() {
    let (meter, clock) = meter("");
    let (first, second) = (charge(&meter, 100).await, charge(&meter, 10).await);
    first.refund().await;
    clock.advance(ms(20_000));
    assert_eq!(ops_left(&meter).await, 1_000);
    sweep(&meter).await;
    drop(charge(&meter, 1_000).await);
    second.refund().await;
    assert_eq!(ops_left(&meter).await, 0);
}

#[tokio::test]
async fn a_refund_after_its_entry_was_dropped_gives_back_nothing_in_memory() {
    let (meter, clock) = meter("");
    charge(&meter, 5).await.refund().await;
    let permit = charge(&meter, 100).await;
    clock.advance(ms(99_999));
    sweep(&meter).await;
    assert_eq!(meter.accounts_tracked(), 2);
    clock.advance(ms(1_000));
    sweep(&meter).await;
    assert_eq!(meter.accounts_tracked(), 1);
    drop(charge(&meter, 1_000).await);
    permit.refund().await;
    assert_eq!(ops_left(&meter).await, 0);
}

#[tokio::test]
async fn an_entry_stays_while_its_bytes_a_window_or_its_own_rate_need_it_in_memory() {
    let (meter, clock) = meter(
        "accounts.slow.ops_per_hour = 1
         windows.hourly = { limit = 1, period = '1h', routes = ['putRecord'] }",
    );
    let calls = [
        ("slow", Call::new("import")),
        ("heavy", Call::new("import").with_bytes(8 << 20)),
        ("windowed", Call::new("putRecord")),
        ("idle", Call::new("import")),
    ];
    for (name, call) in calls {
        drop(meter.charge(&account(name), &call).await.unwrap());
    }
    for (advance, tracked) in [(ms(60_000), 4), (ms(3_600_000), 1)] {
        clock.advance(advance);
        sweep(&meter).await;
        assert_eq!(meter.accounts_tracked(), tracked);
    }
}

#[tokio::test]
async fn a_refund_as_its_slot_comes_free_brings_back_no_scope() {
    let (meter, clock) = meter(
        "limits.max_scopes = 1
         windows.puts = { limit = 5, scope = 'channel', routes = ['putRecord'] }",
    );
    let put = async |channel| {
        let call = Call::new("putRecord").with_scope("channel", channel);
        meter.charge(&account("alice"), &call).await.unwrap()
    };
    let old = put("old").await;
    clock.advance(ms(1_000));
    drop(put("new").await);
    old.refund().await;
    drop(put("new").await);
}
