//! Format v1, spelled out. Every release must read these values, so they are never edited.

use std::time::Duration;

use didbot_serve::write_meter::{Call, ManualClock, WriteMeter};
use sha2::{Digest, Sha256};

use super::{charge, keys::ALICE, meter_on, ops_left};
use crate::harness::{
    app::{account, ms},
    redis::Redis,
};

const CONFIG: &str = "routes.send.ops = 0
    windows.lines = { limit = 1, period = '30s', scope = 'channel', routes = ['send'] }";

/// At 1 s, with the default budget, 10 ops and 1 byte are spent. A remainder in either bucket
/// rounds `idle_at` up by a microsecond.
fn state(idle_at: f64, amendments: &[f64]) -> Vec<u8> {
    let times = [1e6, idle_at, 1e6];
    let ops = [11e6, 0., 3600., 1e9];
    let bytes = [1_000_053., 43_230_208., 67_108_864., 45e7];
    [&times[..], &ops, &bytes, amendments].concat().into_iter().flat_map(f64::to_le_bytes).collect()
}

/// Then 5 more ops are spent and refunded.
const REFUNDED: [f64; 8] = [5e6, 0., 0., 0., 0., 0., 0., 0.];
/// The length of those of ops, and that refund's position and amount. Release 0.1 stored none here.
const LATEST_REFUNDS: [f64; 5] = [32., 16e6, 0., 5e6, 0.];

/// Then a line is sent to the channel `news`.
fn members(amendments: &[f64]) -> [Vec<u8>; 3] {
    let digest = Sha256::digest([&7_u64.to_be_bytes()[..], b"channel", b"news"].concat());
    let (scope, free_at) = (&digest[..16], &31e6_f64.to_be_bytes()[..]);
    [
        [b"b", &state(31e6, amendments)[..]].concat(),
        [b"i", free_at, scope].concat(),
        [b"w", scope, b"lines\0", free_at, &[0; 8]].concat(),
    ]
}

fn meter_at_one_second(redis: &Redis) -> WriteMeter {
    let clock = ManualClock::new();
    clock.advance(ms(1_000));
    meter_on(redis, CONFIG, &clock)
}

fn send() -> Call {
    Call::new("send").with_scope("channel", "news")
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_meter_writes_v1() {
    let (redis, alice) = (Redis::start(), account("alice"));
    let meter = meter_at_one_second(&redis);
    drop(meter.charge(&alice, &Call::new("import").with_ops(10).with_bytes(1)).await.unwrap());
    assert_eq!(redis.run::<Vec<u8>>(&format!("GET {ALICE}")), state(11e6 + 1., &[]));
    charge(&meter, "alice", 5).await.unwrap().refund().await;
    let refunded = [&REFUNDED[..], &LATEST_REFUNDS].concat();
    assert_eq!(redis.run::<Vec<u8>>(&format!("GET {ALICE}")), state(16e6 + 1., &refunded));
    drop(meter.charge(&alice, &send()).await.unwrap());
    assert_eq!(redis.run::<Vec<Vec<u8>>>(&format!("ZRANGE {ALICE} 0 -1")), members(&refunded));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_meter_reads_v1() {
    let (redis, alice) = (Redis::start(), account("alice"));
    let meter = meter_at_one_second(&redis);
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    for (write, wait) in [
        (redis::Cmd::set(ALICE, state(11e6 + 1., &[])), None),
        (redis::Cmd::set(ALICE, state(16e6 + 1., &REFUNDED)), None),
        (
            redis::Cmd::zadd_multiple(ALICE, &members(&REFUNDED).map(|member| (0, member))),
            Some(ms(30_000)),
        ),
    ] {
        redis.run::<()>("FLUSHALL");
        write.exec(&mut connection).unwrap();
        assert_eq!(ops_left(&meter, "alice").await, Some(990));
        assert_eq!(meter.budget(&alice).await.bytes().unwrap().remaining(), Some((8 << 20) - 1));
        assert_eq!(
            meter.charge(&alice, &send()).await.err().and_then(|refusal| refusal.wait()),
            wait
        );
    }
}

/// Loads all that release 0.1.1 wrote under the fixture's config, and stops the clock where it did.
///
/// Alice had a refund and sent three lines, `lowered` moved to the small plan, `reset` was reset,
/// `debtor` settled for 1,200 ops, and `heavy` made 900 calls that cost nothing else.
fn meter_on_released_state(redis: &Redis) -> (WriteMeter, ManualClock) {
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    for line in include_str!("../../fixtures/redis-0.1/state.txt").lines() {
        let (command, hex) = line.rsplit_once(' ').unwrap();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let value = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        let words = Vec::from_iter(command.split(' '));
        redis::Cmd::new().arg(words).arg(value).exec(&mut connection).unwrap();
    }
    let clock = ManualClock::new();
    clock.advance(Duration::from_secs(1_790_000_000));
    (meter_on(redis, include_str!("../../fixtures/redis-0.1/config.toml"), &clock), clock)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_kind_of_counter_that_release_0_1_stored_opens_whole() {
    let redis = Redis::start();
    let (meter, clock) = meter_on_released_state(&redis);
    let remaining = async |name| {
        let budget = meter.budget(&account(name)).await;
        let named = |name| budget.named_limits().find(|limit| limit.name() == name)?.remaining();
        let [ops, bytes] = [budget.ops(), budget.bytes()].map(|bucket| bucket?.remaining());
        [ops, bytes, named("posts"), named("daily"), named("volume"), named("relay")]
            .map(Option::unwrap)
    };
    // That release told the same figures, except that its rule made `heavy` leave 562 and not 214.
    assert_eq!(remaining("alice").await, [940, 8_383_608, 40, 1_940, 9_995_000, 589]);
    assert_eq!(remaining("lowered").await, [910, 8_388_607, 10, 1_910, 9_999_999, 592]);
    assert_eq!(remaining("reset").await, [996, 8_388_568, 96, 1_996, 9_999_960, 591]);
    assert_eq!(remaining("debtor").await, [0, 8_388_607, 0, 800, 9_999_999, 592]);
    assert_eq!(remaining("heavy").await, [1_000, 8_388_608, 100, 2_000, 10_000_000, 592 - 214]);
    for (name, call, limit, wait) in [
        ("alice", send(), "lines", 600_000),
        ("alice", send().with_ops(30), "channel", 1_234_286),
        ("debtor", Call::new("createRecord"), "posts", 66_060_000),
    ] {
        let refusal = meter.charge(&account(name), &call).await.unwrap_err();
        assert_eq!((refusal.limit(), refusal.wait()), (Some(limit), Some(ms(wait))));
    }

    // New charges and refunds go on from there.
    charge(&meter, "alice", 10).await.unwrap().refund().await;
    drop(charge(&meter, "alice", 5).await.unwrap());
    assert_eq!(remaining("alice").await, [935, 8_383_608, 35, 1_935, 9_995_000, 587]);
    clock.advance(Duration::from_secs(30 * 86_400));
    assert_eq!(remaining("heavy").await, remaining("new").await);
}
