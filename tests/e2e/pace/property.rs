//! For any budget and any mix of calls, the meter refuses nothing that the pacer let go.

use std::{fmt::Write, time::Duration};

use didbot_pace::{Call, Pacer};
use futures_util::future::join_all;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::RngSeed,
};
use tokio::time::timeout;

use super::{Server, sleep};

const ROUTES: [&str; 4] = ["applyWrites", "putRecord", "free", "dear"];
const SCOPES: [&str; 2] = ["x", "y"];
const MAX_OPS: u32 = 8;
const MAX_BYTES: u64 = 1_000;

prop_compose! {
    /// A named bucket, or a window of amounts, that admits the largest call.
    fn named_limit()(
        is_bucket in any::<bool>(),
        (counts, least) in select(&[
            ("unit = 'ops'", MAX_OPS as u64),
            ("collections = ['a.b.*']", MAX_OPS as u64),
            ("unit = 'bytes'", MAX_BYTES),
            ("unit = 'calls'\nroutes = ['free', 'dear']\nweights = { dear = 3 }", 3),
        ][..]),
        scope in select(&["", "", "scope = 'x'"][..]),
        size in 100..400_u64,
        millis in 10..5_000_u64,
    ) -> (&'static str, String) {
        let size = least * size / 100;
        let (section, figures) = match is_bucket {
            true => ("buckets", format!("burst = {size}\nper_day = {}", size * 86_400_000 / millis)),
            false => ("windows", format!("limit = {size}\nperiod = '{millis}ms'")),
        };
        (section, format!("{figures}\n{counts}\n{scope}"))
    }
}

prop_compose! {
    fn config()(
        ops in (1_000..400_000_u32, MAX_OPS..40),
        bytes in (100_000..90_000_000_u64, MAX_BYTES..6_000),
        calls in option::of((1..60_u32, 1..12_u32)),
        in_flight in option::of(1..6_u32),
        line in option::of(select(&SCOPES[..])),
        windows in vec(
            (1..6_u32, 1..1_500_u32, option::of(select(&SCOPES[..])), subsequence(&ROUTES, 1..=4)),
            0..4,
        ),
        named in vec(named_limit(), 0..3),
    ) -> String {
        let scope = |scope: Option<_>| scope.map_or(String::new(), |name| format!("scope = {name:?}\n"));
        // Three values of two scopes: the calls use all that max_scopes allows.
        let mut config = format!(
            "[writes]\nops_per_hour = {}\nops_burst = {}\nbytes_per_hour = {}\nbytes_burst = {}\n\
             [limits]\nmax_batch_writes = {MAX_OPS}\nmax_body_bytes = {MAX_BYTES}\nmax_scopes = 6\n\
             [routes.free]\nops = 0\ncount_bytes = false\n[routes.dear]\nops = 5\n[calls]\n",
            ops.0, ops.1, bytes.0, bytes.1,
        );
        if let Some((per_second, burst)) = calls {
            writeln!(config, "per_second = {per_second}\nburst = {burst}").unwrap();
        }
        if let Some(in_flight) = in_flight {
            writeln!(config, "in_flight = {in_flight}\n{}", scope(line)).unwrap();
        }
        for (index, (limit, millis, by, routes)) in windows.into_iter().enumerate() {
            let window = format!("limit = {limit}\nperiod = \"{millis}ms\"\nroutes = {routes:?}");
            writeln!(config, "[windows.w{index}]\n{window}\n{}", scope(by)).unwrap();
        }
        for (index, (section, keys)) in named.into_iter().enumerate() {
            writeln!(config, "[{section}.n{index}]\n{keys}").unwrap();
        }
        config
    }
}

/// One call and its timing, in milliseconds.
#[derive(Debug)]
struct Attempt {
    call: Call,
    starts: u64,
    gives_up_after: Option<u64>,
    /// As a percentage of the margin.
    trip: u64,
    work: u64,
    /// Whether the budget is told again afterwards, and takes as long to come back.
    retells: bool,
}

prop_compose! {
    fn attempt()(
        route in select(&["applyWrites", "putRecord", "free", "dear", "undeclared"][..]),
        ops in option::of(0..=MAX_OPS),
        bytes in prop_oneof![Just(0), 0..=MAX_BYTES],
        collection in select(&["a.b.c", "A.b.d", "a.x.y"][..]),
        values in [option::weighted(0.8, 0..3_u8), option::weighted(0.8, 0..3_u8)],
        starts in prop_oneof![Just(0), 0..20_000_u64],
        gives_up_after in option::weighted(0.15, 0..3_000_u64),
        trip in prop_oneof![Just(0), Just(100), 0..=100_u64],
        work in 0..50_u64,
        retells in prop::bool::weighted(0.05),
    ) -> Attempt {
        let call = Call::new(route).with_bytes(bytes).with_collection(collection, ops.unwrap_or(0));
        let call = ops.into_iter().fold(call, Call::with_ops);
        let scopes = SCOPES.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)));
        let call = scopes.fold(call, |call, (name, value)| call.with_scope(name, [value]));
        Attempt { call, starts, gives_up_after, trip, work, retells }
    }
}

async fn run(config: &str, margin: u64, spent: u32, attempts: &[Attempt]) {
    let server = Server::new(config);
    server.call(&Call::new("earlier").with_ops(spent), 0, 0).await.unwrap();
    // What remains of the calls bucket is not told, so it must be full again.
    sleep(1_000).await;
    let pacer = Pacer::new(server.budget().await).with_margin(Duration::from_millis(margin));
    let all = join_all(attempts.iter().map(async |attempt| {
        sleep(attempt.starts).await;
        let patience = attempt.gives_up_after.map_or(Duration::MAX, Duration::from_millis);
        let Ok(slot) = timeout(patience, pacer.slot(&attempt.call)).await else { return };
        let _slot = slot.unwrap();
        server.call(&attempt.call, attempt.trip * margin / 100, attempt.work).await.unwrap();
        if attempt.retells {
            let told = server.budget().await;
            sleep(attempt.trip * margin / 100).await;
            pacer.update(told);
        }
    }));
    timeout(Duration::from_hours(24), all).await.expect("every call gets its turn");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_meter_refuses_nothing_that_the_pacer_let_go(
        config in config(),
        margin in prop_oneof![Just(100), 0..2_000_u64],
        spent in 0..=MAX_OPS,
        attempts in vec(attempt(), 1..120),
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run(&config, margin, spent, &attempts));
    }
}
