//! What the store holds.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
};

use didbot_serve::write_meter::{Call, ManualClock, WriteMeter};

use super::{alike::assert_traces_follow_model, charge, meter_on, section};
use crate::{
    harness::{
        app::{account, ms},
        redis::{REDIS, Redis},
    },
    proxy::until,
};

/// `printf alice | sha256sum | cut -c-32`
pub const ALICE: &str = "didbot:v1:{2bd806c97f0e00af1a1fc3328fa763a9}";

const LINES: &str = "routes.send.ops = 0
    windows.lines = { limit = 1, period = '300ms', scope = 'channel', routes = ['send'] }";

fn send(channel: impl AsRef<[u8]>) -> Call {
    Call::new("send").with_scope("channel", channel)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn idle_accounts_leave_no_keys() {
    let redis = Redis::start();
    let config = format!("writes.ops_per_hour = 36_000\n{LINES}{}", section(&redis));
    let meter = WriteMeter::new(&config.parse().unwrap()).unwrap();
    meter.budget(&account("looker")).await;
    drop(charge(&meter, "free", 0).await.unwrap());
    assert_eq!(redis.run::<usize>("DBSIZE"), 0);

    drop(charge(&meter, "alice", 1_000).await.unwrap());
    assert!((80_000..=100_001).contains(&redis.run::<u64>(&format!("PTTL {ALICE}"))));
    for n in 0..20 {
        drop(charge(&meter, &format!("writer{n}"), 3).await.unwrap());
        charge(&meter, &format!("refunded{n}"), 3).await.unwrap().refund().await;
        drop(meter.charge(&account(&format!("talker{n}")), &send("a")).await.unwrap());
    }
    until("only alice is left", async || redis.run::<Vec<String>>("KEYS *") == [ALICE]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_account_that_makes_up_scopes_holds_only_those_in_use() {
    let (redis, clock, alice) = (Redis::start(), ManualClock::new(), account("alice"));
    let meter = meter_on(&redis, &format!("limits.max_scopes = 50\n{LINES}"), &clock);
    for round in 0..10 {
        for channel in 0..50 {
            drop(meter.charge(&alice, &send([round, channel])).await.unwrap());
        }
        let refusal = meter.charge(&alice, &send("one more")).await.unwrap_err();
        assert_eq!((refusal.limit(), refusal.wait()), (Some("scopes"), Some(ms(300))));
        assert_eq!(redis.run::<usize>(&format!("ZCARD {ALICE}")), 1 + 2 * 50);
        clock.advance(ms(300));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_text_of_an_account_or_a_scope_reaches_a_key() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let meter = meter_on(&redis, LINES, &clock);
    let long = "x".repeat(2_048);
    let texts = ["alice", "Alice", "{alice}", "a}:{b", "a\r\nb", "\0", "*", "é", ALICE, &long];
    for is_free in [true, false] {
        for name in texts {
            for channel in texts.iter().chain(&[""]) {
                assert_eq!(meter.charge(&account(name), &send(channel)).await.is_ok(), is_free);
            }
        }
    }
    let shape = |key: &str| key.replace(|letter: char| letter.is_ascii_hexdigit(), "0");
    let keys: Vec<String> = redis.run("KEYS *");
    assert_eq!(Vec::from_iter(keys.iter().map(|key| shape(key))), vec![shape(ALICE); texts.len()]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_another_program_overwrote_fails_its_account_alone() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let meter = meter_on(&redis, "", &clock);
    for command in ["SET", "LPUSH"] {
        redis.run::<()>("FLUSHALL");
        redis.run::<()>(&format!("{command} {ALICE} junk"));
        let (alice, bob) = tokio::join!(charge(&meter, "alice", 1), charge(&meter, "bob", 1));
        assert_eq!((alice.is_ok(), bob.is_ok(), meter.is_store_up()), (false, true, Some(true)));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_script_declares_every_key_that_it_touches() {
    let nodes = [Redis::start(), Redis::cluster_node(REDIS)];
    Redis::join(&nodes[1..], &[0..=16_383]);
    for redis in &nodes {
        let mut monitor = BufReader::new(TcpStream::connect(("127.0.0.1", redis.port)).unwrap());
        monitor.get_mut().write_all(b"MONITOR\r\n").unwrap();
        monitor.skip_until(b'\n').unwrap();
        assert_traces_follow_model(redis, 8).await;
        redis.run::<()>("ECHO end");

        let (mut call, mut touched) = (String::new(), 0);
        for line in monitor.lines().map(Result::unwrap).take_while(|line| !line.contains("ECHO")) {
            if !line.contains(" lua] ") {
                call = line;
                continue;
            }
            for key in line.split(' ').filter(|word| word.starts_with("\"trace")) {
                assert!(call.contains(key), "{line}");
                touched += 1;
            }
        }
        assert!(touched > 1_000, "{touched}");
    }
}
