//! Decisions on a Redis on loopback, beside plain `INCR` through the same client.

#![allow(dead_code, clippy::unwrap_used, reason = "the tests' harness starts the servers")]

#[path = "../../tests/e2e/harness/process.rs"]
mod process;
#[path = "../../tests/e2e/harness/redis.rs"]
mod server;

use std::{sync::Arc, time::Duration};

use didbot_serve::write_meter::{Account, Call, WriteMeter};
use redis::{AsyncConnectionConfig, InfoDict, IntoConnectionInfo, io::tcp::TcpSettings};
use tokio::{runtime::Runtime, task::JoinSet};

use self::server::{REDIS, Redis};
use crate::harness::{figure, medians, nanos, report};

const ACCOUNTS: usize = 10_000;
const CALLS: usize = 100_000;
const CALLERS: usize = 256;

/// Every call is admitted, which is the dearer outcome, and no key expires during a run.
const CONFIG: &str = "writes = { ops_per_hour = 600, ops_burst = 100_000 }
    routes.send = {}
    windows.lines = { limit = 1_000, period = '1m', scope = 'channel', routes = ['send'] }";

struct Bench {
    runtime: Runtime,
    accounts: Arc<[Account]>,
}

impl Bench {
    /// Calls a second, with `callers` at once, each of which waits for its answer.
    fn rate<F>(
        &self,
        callers: usize,
        calls: usize,
        call: impl Fn(Account) -> F + Clone + Send + 'static,
    ) -> f64
    where
        F: Future<Output = ()> + Send,
    {
        let caller = |first| {
            let (accounts, call) = (self.accounts.clone(), call.clone());
            async move {
                for n in (first..calls).step_by(callers) {
                    call(accounts[n % ACCOUNTS].clone()).await;
                }
            }
        };
        let all = async { JoinSet::from_iter((0..callers).map(caller)).join_all().await };
        calls as f64 * 1e9 / nanos(|| drop(self.runtime.block_on(all)))
    }

    fn incr(&self, redis: &Redis, callers: usize, calls: usize) -> f64 {
        let info = redis.url().into_connection_info().unwrap();
        let client =
            redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
                .unwrap();
        let config =
            AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(10)));
        let connect = client.get_multiplexed_async_connection_with_config(&config);
        let connection = self.runtime.block_on(connect).unwrap();
        self.rate(callers, calls, move |account| {
            let mut connection = connection.clone();
            async move {
                redis::cmd("INCR").arg(account.as_str()).exec_async(&mut connection).await.unwrap()
            }
        })
    }

    fn decide(&self, redis: &Redis, call: &Call, callers: usize, calls: usize) -> f64 {
        let store = format!(
            "store = {{ url = '{}', timeout = '10s', on_failure = 'refuse' }}",
            redis.url()
        );
        let meter = WriteMeter::new(&format!("{CONFIG}\n{store}").parse().unwrap()).unwrap();
        self.runtime.block_on(meter.budget(&self.accounts[0]));
        let shared = Arc::new((meter, call.clone()));
        self.rate(callers, calls, move |account| {
            let shared = shared.clone();
            async move { drop(shared.0.charge(&account, &shared.1).await.unwrap()) }
        })
    }
}

/// How much the sum of some `INFO` fields grows over all `nodes` during `work`.
fn growth(nodes: &[Redis], fields: &[&str], work: impl FnOnce() -> f64) -> f64 {
    let of_node = |node: &Redis| {
        let info: InfoDict = node.run("INFO");
        fields.iter().map(|field| info.get::<f64>(field).unwrap()).sum::<f64>()
    };
    let before: f64 = nodes.iter().map(of_node).sum();
    work();
    nodes.iter().map(of_node).sum::<f64>() - before
}

pub fn run() {
    let account = |n| format!("did:plc:{n:024}").parse().unwrap();
    let bench = Bench {
        runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
        accounts: (0..ACCOUNTS).map(account).collect(),
    };
    let write = Call::new("createRecord").with_bytes(300);
    let send = Call::new("send").with_bytes(300).with_scope("channel", "42");

    let redis = Redis::start();
    for (callers, calls) in [(CALLERS, CALLS), (50, CALLS), (1, CALLS / 20)] {
        let [ours, incr] = medians(
            5,
            [&mut || bench.decide(&redis, &write, callers, calls), &mut || {
                bench.incr(&redis, callers, calls)
            }],
        );
        let work = format!("store: decisions, {callers} at once");
        if callers > 1 {
            let rate = |rate| format!("{} a second", figure(rate));
            report(&work, rate(ours), format_args!("INCR: {}", rate(incr)));
        } else {
            report(
                &work,
                format!("{} µs each", figure(1e6 / ours)),
                format!("INCR: {} µs", figure(1e6 / incr)),
            );
        }
    }

    // A node runs scripts on one core, so this is what it can take when its callers are elsewhere.
    for (name, call) in [("buckets", &write), ("buckets and a window", &send)] {
        let (single, cluster) = ([Redis::start()], Redis::cluster(REDIS));
        // The script and the first connection take memory too.
        bench.decide(&single[0], call, 1, 1);
        let bytes =
            growth(&single, &["used_memory"], || bench.decide(&single[0], call, 1, ACCOUNTS));
        report(
            &format!("store: memory for an account, {name}"),
            format!("{:.0} B", bytes / ACCOUNTS as f64),
            "",
        );
        for (kind, nodes) in [("a single server", &single[..]), ("a cluster", &cluster)] {
            let cpu = ["used_cpu_user", "used_cpu_sys"];
            let seconds = growth(nodes, &cpu, || bench.decide(&nodes[0], call, CALLERS, CALLS / 2));
            let work = format!("store: decisions for each core of {kind}, {name}");
            report(&work, format!("{:.0} a second", (CALLS / 2) as f64 / seconds), "");
        }
    }
}
