//! The meter's heap and allocations. It is a program of its own, because the allocator that counts
//! them makes every allocation slower.

use std::{hint::black_box, time::Duration};

use allocation_counter::measure;
use axum::http::Method;
use didbot_benches::{
    harness::{self, compare, figure, medians, nanos, nanos_each, report},
    limiters::{
        Limiter, SHARED, TwoGovernors, charge, config, did, filled, grow_and_shrink, meter, send,
        traffic, windows,
    },
};
use didbot_serve::write_meter::{Account, ManualClock, WriteMeter};
use futures_util::FutureExt;

const ACCOUNTS: usize = 1_000_000;
const CALLS: usize = 100_000;

fn main() {
    harness::print_head();
    table();
    named_limits();
    made_up_scopes();
    tenfold("scope values in use", 10_000, scopes);
    tenfold("overrides", 10_000, overrides);
    tenfold("routes", 1_000, routes);
}

fn table() {
    let heap_each = |fill: fn(usize) -> Box<dyn Send>| {
        let mut kept = None;
        measure(|| kept = Some(fill(ACCOUNTS))).bytes_current as f64 / ACCOUNTS as f64
    };
    let ours = heap_each(|accounts| Box::new(filled::<WriteMeter>(accounts)));
    let peer = heap_each(|accounts| Box::new(filled::<TwoGovernors>(accounts)));
    compare("heap for an account, at 1,000,000", "B", ours, ("two governors", peer), 0.5);

    let (accounts, mut kept) = (traffic(ACCOUNTS, ACCOUNTS), None);
    let heap = measure(|| kept = Some(grow_and_shrink(&accounts)));
    let [kept, peak] = [heap.bytes_current as f64, heap.bytes_max as f64].map(|bytes| bytes / 1e6);
    compare("heap kept once 1% of them stay active", "MB", kept, ("our peak", peak), 0.25);

    let (meter, traffic) = (filled::<WriteMeter>(10_000), traffic(10_000, 200_000));
    let counted = measure(|| traffic.iter().for_each(|account| meter.admit(account)));
    report("allocations in 200,000 decisions for known accounts", counted.count_total, "");
}

fn quota(limit: u64) -> String {
    format!("windows.daily = {{ unit = 'ops', limit = {limit}, period = '1d' }}\n")
}

fn named_limits() {
    let both = quota(10_000) + SHARED;
    let [(few, _), (many, idle)] =
        [100_000, 1_000_000].map(|accounts| heap_each(&both, accounts, 1));
    let work = "heap for an account with a quota and a shared bucket, at 1,000,000";
    compare(work, "B", many, ("at 100,000", few), 1.25);
    compare("the same, once they are idle", "B", idle, ("while active", many), 0.01);

    let [(small, _), (large, _)] =
        [1_000, 100_000].map(|limit| heap_each(&quota(limit), 50, limit));
    let work = "heap for an account that spends a quota of 100,000 ops, one at a time";
    compare(work, "B", large, ("a quota of 1,000", small), 1.05);
}

/// The heap for each account after they spread so many calls over a day, and then once they are idle.
fn heap_each(more: &str, accounts: usize, calls: u64) -> (f64, f64) {
    const DAY: Duration = Duration::from_secs(86_400);
    let (clock, dids) = (ManualClock::new(), Vec::from_iter((0..accounts).map(did)));
    let meter = WriteMeter::builder(&config(more)).clock(clock.clone()).build().expect("a meter");
    let active = measure(|| {
        for _ in 0..calls {
            dids.iter().for_each(|account| meter.admit(account));
            clock.advance(DAY.div_f64(calls as f64));
        }
    });
    let freed = measure(|| {
        clock.advance(DAY * 100_000);
        (0..500).for_each(|_| meter.admit(&dids[0]));
    });
    let each = |bytes: i64| bytes as f64 / accounts as f64;
    (each(active.bytes_current), each(active.bytes_current + freed.bytes_current))
}

fn made_up_scopes() {
    let (alice, clock): (Account, _) = (did(1).parse().expect("an account"), ManualClock::new());
    let meter = WriteMeter::builder(&config(&windows("1s"))).clock(clock.clone()).build();
    let meter = meter.expect("a meter");
    let heap = measure(|| {
        for channel in 0..1_000_000 {
            clock.advance(Duration::from_micros(10));
            let call = send(0).with_scope("channel", format!("{channel:>200}"));
            black_box(meter.charge(&alice, &call).now_or_never());
        }
    });
    let [kept, peak] =
        [heap.bytes_current as f64, heap.bytes_max as f64].map(|bytes| figure(bytes / 1e6));
    let work = "heap after one account makes up 1,000,000 scope values";
    report(work, format_args!("{kept} MB, peak {peak} MB"), "");
}

/// Sets up so many of something, and gives the call to time.
type Setup = fn(usize) -> Box<dyn Fn(usize)>;

/// Reports the set-up time, the heap and a call's time with `usual` of something, and ten times that.
fn tenfold(what: &str, usual: usize, setup: Setup) {
    let [(few, few_cost), (many, many_cost)] = [usual, usual * 10].map(|count| {
        let (mut call, mut time) = (None, 0.0);
        let heap = measure(|| time = nanos(|| call = Some(setup(count)))).bytes_current;
        let (time, heap) = (figure(time / 1e6), figure(heap as f64 / 1e6));
        (call.expect("it was set up"), format!("{time} ms to set up, {heap} MB"))
    });
    let times = medians(9, [&mut || nanos_each(CALLS, &few), &mut || nanos_each(CALLS, &many)]);
    let [few, many] = times.map(figure);
    let ours = format_args!("{many} ns a call, {many_cost}");
    report(&format!("{} {what}", usual * 10), ours, format_args!("{usual}: {few} ns, {few_cost}"));
}

fn scopes(count: usize) -> Box<dyn Fn(usize)> {
    let meter = meter(&format!(
        "limits.max_scopes = {count}
         routes.send.ops = 0
         windows.channel = {{ limit = 1_000, period = '1h', scope = 'channel', routes = ['send'] }}"
    ));
    let call = move |n: usize| charge(&meter, "alice", &send(n * 618_041 % count));
    (0..count).for_each(&call);
    Box::new(call)
}

fn overrides(count: usize) -> Box<dyn Fn(usize)> {
    let line = |n| format!("accounts.'{}'.ops_burst = 50_000\n", did(n));
    let (meter, accounts) =
        (meter(&String::from_iter((0..count).map(line))), traffic(count, count));
    Box::new(move |n| meter.admit(&accounts[n % count]))
}

fn routes(count: usize) -> Box<dyn Fn(usize)> {
    let line = |n| format!("routes.r{n}.path = '/v1/kind{n}/{{id}}'\n");
    let meter = meter(&String::from_iter((0..count).map(line)));
    let paths = Vec::from_iter((0..count).map(|n| format!("/v1/kind{}/42", n * 618_041 % count)));
    Box::new(move |n| assert!(meter.route(&Method::POST, &paths[n % count]).is_some()))
}
