//! Accounts come and go, are refused, hang up and dawdle, and the proxy keeps nothing of it. Its
//! journal is on, and it reloads in the middle of each round.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use axum::{body::Bytes, http::HeaderMap};
use proptest::{
    prelude::*,
    test_runner::{TestRng, TestRunner},
};
use tokio::{io::AsyncWriteExt, sync::oneshot, task::JoinSet};

use super::*;

const ROUNDS: u32 = 10;
const WRITES_PER_SECOND: u32 = 200;
/// The ops bucket and the bytes bucket of [`CONFIG`]: a burst, and a second's refill.
const BUCKETS: [(f64, f64); 2] = [(5.0, 5.0), (8_000.0, 5_000.0)];
const CONFIG: &str = "
    writes = { ops_burst = 5, ops_per_hour = 18_000, bytes_burst = 8_000, bytes_per_hour = 18_000_000 }
    limits = { max_batch_writes = 3, max_body_bytes = 4_000, body_timeout = '150ms' }
    buckets.host = { shared = true, unit = 'calls', per_hour = 720_000, burst = 200 }
    windows.quota = { unit = 'ops', limit = 60, period = '10s' }
    proxy = { admin_listen = '127.0.0.1:0', state_dir = 'state' }";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Manner {
    KeepsAlive,
    Prompt,
    Slow,
    Stalls,
    HangsUpInBody,
    HangsUpAfterBody,
}

/// A write that reached the PDS whole. It was decided between its two times, which are in seconds.
struct Landed {
    sent: f64,
    arrived: f64,
    cost: [f64; 2],
}

type Ledger = Arc<Mutex<BTreeMap<String, Vec<Landed>>>>;

/// A PDS that notes what lands, by the account and time that a write names in its headers.
fn pds(ledger: Ledger, start: Instant) -> Router {
    let note = async move |headers: HeaderMap, body: Bytes| {
        let header = |name| headers[name].to_str().unwrap();
        let ops =
            serde_json::from_slice::<Value>(&body).unwrap()["writes"].as_array().unwrap().len();
        let (sent, arrived) = (header("sent").parse().unwrap(), start.elapsed().as_secs_f64());
        let landed = Landed { sent, arrived, cost: [ops as f64, body.len() as f64] };
        ledger.lock().unwrap().entry(header("account").into()).or_default().push(landed);
    };
    Router::new().fallback_service(axum::routing::post(note))
}

/// The `n`th write, which ends with its status unless it hangs up.
fn write(
    n: u32,
    rng: &mut TestRng,
    (url, client): (String, Client),
    sent: f64,
) -> impl Future<Output = (Manner, Option<u16>)> + use<> {
    use Manner::*;
    let mut pick = |choices: u32| rng.next_u32() % choices;
    // One account stays, some write once, and the rest stay for a few hundred writes.
    let account = match pick(5) {
        0 => ALICE.to_owned(),
        1 => format!("did:plc:once{n}"),
        _ => format!("did:plc:{}", n / 100 + pick(3)),
    };
    let manners = [KeepsAlive, KeepsAlive, Prompt, Slow, Stalls, HangsUpInBody, HangsUpAfterBody];
    let manner = manners[pick(7) as usize];
    let (path, writes) = [(CREATE, "1"), (UPLOAD, "1"), (APPLY, "1,2,3")][pick(3) as usize];
    let body = format!(r#"{{"writes":[{writes}]}}{}"#, " ".repeat(pick(4_400) as usize));
    let encoding = ["identity", "identity", "gzip", "br"][pick(4) as usize];
    let body = wire::encode(encoding, body.as_bytes());

    async move {
        let sent = sent.to_string();
        let headers = [("account", &*account), ("sent", &sent), ("content-encoding", encoding)];
        if manner == KeepsAlive {
            let request = client.post(url + path).bearer_auth(access_token(&account));
            let request =
                headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
            return (manner, Some(request.body(body).send().await.unwrap().status().as_u16()));
        }
        let headers = headers.map(|(name, value)| format!("{name}: {value}\r\n")).concat();
        let head = wire::head(path, &account, &headers, body.len());
        let (first, rest) = body.split_at(body.len() / 2);
        let mut stream = wire::send(&url, &[head.as_bytes(), first]).await;
        if manner == Slow {
            sleep(Duration::from_millis(50)).await;
        }
        if !matches!(manner, Stalls | HangsUpInBody) {
            // On a busy machine it may have timed out already.
            stream.write_all(rest).await.ok();
        }
        let waits = !matches!(manner, HangsUpInBody | HangsUpAfterBody);
        (manner, if waits { wire::status(stream).await } else { None })
    }
}

/// The most that landed in any span of time, as a share of the bucket's burst and refill.
fn fullest(writes: &[Landed], bucket: usize) -> f64 {
    let (burst, per_second) = BUCKETS[bucket];
    let spans = writes.iter().flat_map(|first| {
        writes.iter().filter(|write| write.sent >= first.sent).scan(0.0, move |sum, last| {
            *sum += last.cost[bucket];
            Some(*sum / (burst + per_second * (last.arrived - first.sent)))
        })
    });
    spans.fold(0.0, f64::max)
}

fn files(proxy: &Program) -> usize {
    fs::read_dir(format!("/proc/{}/fd", proxy.process.0.id())).unwrap().count()
}

async fn gauge(proxy: &Program, name: &str) -> usize {
    let metrics = client().get(format!("{}/metrics", proxy.admin_url)).send().await.unwrap();
    let metrics = metrics.text().await.unwrap();
    metrics.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

#[tokio::test]
async fn a_soak_keeps_every_accounts_bound_and_leaves_no_memory_task_or_file_behind() {
    let (ledger, start) = (Ledger::default(), Instant::now());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Program::serve(CONFIG, &format!("http://{}", listener.local_addr().unwrap()));
    let (stop_pds, stopped) = oneshot::channel::<()>();
    let pds = axum::serve(listener, pds(ledger.clone(), start));
    tokio::spawn(pds.with_graceful_shutdown(async { _ = stopped.await }).into_future());
    let reserve = format!("/proc/{}/cwd/state/journal.reserve", proxy.process.0.id());
    until("the journal is open", async || fs::exists(&reserve).unwrap()).await;
    let files_at_start = files(&proxy);

    let (mut rng, mut numbers) = (TestRunner::deterministic().new_rng(), 0..);
    let (mut statuses, mut memories) = (BTreeMap::<_, u32>::new(), Vec::new());
    for round in 1..=ROUNDS {
        let (client, mut ticks, mut writes) = (client(), pace(WRITES_PER_SECOND), JoinSet::new());
        let count = length().as_secs() as usize * WRITES_PER_SECOND as usize / ROUNDS as usize;
        for (index, n) in numbers.by_ref().take(count).enumerate() {
            ticks.tick().await;
            if index == count / 2 {
                assert!(proxy.reload(CONFIG).await);
            }
            let to = (proxy.url.clone(), client.clone());
            writes.spawn(write(n, &mut rng, to, start.elapsed().as_secs_f64()));
        }
        for (manner, status) in writes.join_all().await {
            assert!(matches!(status, None | Some(200 | 408 | 413 | 429)), "{manner:?} {status:?}");
            *statuses.entry(status).or_default() += 1;
        }
        let (bytes, files) = (proxy.memory("VmRSS"), files(&proxy));
        let tasks = gauge(&proxy, "didbot_proxy_tasks").await;
        let accounts = gauge(&proxy, "didbot_accounts_tracked").await;
        println!("{round}: {} KiB, {tasks} tasks, {files} files, {accounts} accounts", bytes >> 10);
        assert!(tasks < 200 && files < files_at_start + 200);
        memories.push(bytes);
    }

    // The kept-alive connections to the PDS go with it, and then nothing may be left.
    drop(stop_pds);
    until("files are closed", async || files(&proxy) <= files_at_start).await;
    until("tasks end", async || gauge(&proxy, "didbot_proxy_tasks").await == 0).await;
    let ledger = ledger.lock().unwrap();
    let fullest =
        [0, 1].map(|at| ledger.values().map(|writes| fullest(writes, at)).fold(0.0, f64::max));
    println!("{statuses:?}; {} accounts wrote, at most {fullest:?} of the bound", ledger.len());

    assert_eq!(statuses.len(), 5, "an outcome never came up");
    assert!(fullest.iter().all(|&share| 0.0 < share && share <= 1.0));
    // The allocator takes a while to reach its working size.
    let (early, late) = memories.split_at(memories.len() / 2);
    assert!(*late.iter().min().unwrap() < early.iter().max().unwrap() + 4 * MIB);
}
