//! One proxy under load, through every fault of its journal and of its store.
//!
//! No budget refills here. Each fault has a new account, and every account writes flat out until the
//! end. So whatever a fault gave back would be spent at once, and the PDS would count it.

use std::{
    cell::{Cell, RefCell},
    fs,
    sync::{Arc, Mutex},
};

use axum::http::Uri;
use futures_util::future::join_all;

use super::{
    journal::{State, set_disk_full},
    *,
};
use crate::harness::redis::Redis;

const BURST: u32 = 12;
const SHARED_UPLOADS: u32 = 8;
const WRITERS: usize = 4;

/// What reached the PDS.
#[derive(Default)]
struct Landed {
    by_account: Vec<u32>,
    uploads: u32,
}

struct Run {
    state: State,
    config: String,
    proxy: RefCell<Option<Program>>,
    landed: Arc<Mutex<Landed>>,
    /// For each account, its fault and how often it was refused since the latest fault.
    accounts: RefCell<Vec<(&'static str, u32)>>,
    is_done: Cell<bool>,
}

impl Run {
    async fn start(store: &str) -> Self {
        let landed = Arc::<Mutex<Landed>>::default();
        let count = {
            let landed = Arc::clone(&landed);
            async move |uri: Uri, account: String| {
                if let Ok(account) = account.parse::<usize>() {
                    let mut landed = landed.lock().unwrap();
                    landed.by_account[account] += 1;
                    landed.uploads += u32::from(uri.path() == UPLOAD);
                }
                "{}"
            }
        };
        let mut state = State::new().await;
        state.upstream = stand_in(Router::new().fallback(count)).await;
        let uploads = format!(
            "buckets.uploads = {{ shared = true, unit = 'calls', routes = ['uploadBlob'], \
                                  per_day = 1, burst = {SHARED_UPLOADS} }}
             {store}"
        );
        // A store cannot count so slow a refill of bytes.
        let config = state.config(BURST, &uploads).replace("bytes_per_hour = 1\n", "");
        let proxy = state.serve_on_full_disk(&config);
        set_disk_full(&proxy, false);
        let (proxy, accounts) = (RefCell::new(Some(proxy)), RefCell::default());
        Self { state, config, proxy, landed, accounts, is_done: false.into() }
    }

    /// Writes for each account in turn, until the run is done.
    async fn load(&self) {
        let client = client();
        for turn in (0..).take_while(|_| !self.is_done.get()) {
            let url = self.proxy.borrow().as_ref().map(|proxy| proxy.url.clone());
            let accounts = self.accounts.borrow().len();
            let Some(url) = url.filter(|_| accounts > 0) else {
                sleep(Duration::from_millis(5)).await;
                continue;
            };
            let (account, path) = (turn / 2 % accounts, [UPLOAD, CREATE][turn % 2]);
            let token = access_token(&format!("did:plc:{account}"));
            let request = client.post(format!("{url}{path}")).bearer_auth(token);
            match request
                .body(account.to_string())
                .send()
                .await
                .map(|answer| answer.status().as_u16())
            {
                Ok(429) if path == CREATE => self.accounts.borrow_mut()[account].1 += 1,
                Ok(status) => assert!(matches!(status, 200 | 429), "{status}"),
                Err(error) => {
                    let proxy = self.proxy.borrow();
                    assert!(proxy.as_ref().is_none_or(|proxy| proxy.url != url), "{error}");
                }
            }
        }
    }

    /// Lets a new account in, and waits until every account has again taken all that it can.
    async fn go_on(&self, fault: &'static str) {
        self.landed.lock().unwrap().by_account.push(0);
        self.accounts.borrow_mut().push((fault, 0));
        self.accounts.borrow_mut().iter_mut().for_each(|(_, refusals)| *refusals = 0);
        // Each writer may have had an older refusal on its way.
        let is_spent = |(_, refusals): &(_, u32)| *refusals as usize > WRITERS;
        until(fault, async || self.accounts.borrow().iter().all(is_spent)).await;

        let landed = self.landed.lock().unwrap();
        for (&writes, (since, _)) in landed.by_account.iter().zip(&*self.accounts.borrow()) {
            assert!((1..=BURST).contains(&writes), "after {fault}: {writes} since {since}");
        }
        assert!(
            (1..=SHARED_UPLOADS).contains(&landed.uploads),
            "after {fault}: {}",
            landed.uploads
        );
    }

    fn with_proxy<T>(&self, act: impl FnOnce(&Program) -> T) -> T {
        act(self.proxy.borrow().as_ref().unwrap())
    }

    async fn until_written(&self) {
        let landed = self.landed.lock().unwrap().by_account.iter().sum();
        self.state.until_it_has("calls", landed).await;
    }

    async fn until_health_says(&self, words: &str) {
        let url = self.with_proxy(|proxy| format!("{}/health", proxy.admin_url));
        until(words, async || json_of(client().get(&url)).await.1.to_string().contains(words))
            .await;
    }

    async fn reload(&self) {
        let reloads = || self.with_proxy(|proxy| proxy.log().matches(": reloaded").count());
        let before = reloads();
        self.with_proxy(|proxy| proxy.process.hang_up());
        until("it reloads", async || reloads() > before).await;
    }

    async fn stop(&self) {
        let proxy = self.proxy.take().unwrap();
        proxy.stop().await;
    }

    /// Starts on a full disk.
    fn start_again(&self) {
        self.proxy.replace(Some(self.state.serve_on_full_disk(&self.config)));
    }

    /// Stops the proxy, runs `meanwhile`, and starts it on a disk that has room.
    async fn restart(&self, meanwhile: impl FnOnce(&State)) {
        self.stop().await;
        meanwhile(&self.state);
        self.start_again();
        self.with_proxy(|proxy| set_disk_full(proxy, false));
    }

    async fn faults_of_the_journal(&self) {
        let state = &self.state;
        self.go_on("the start").await;
        self.until_written().await;
        state.shell("mkdir ../backup; cp journal.sqlite* ../backup");

        let lock = state.open();
        lock.execute_batch("BEGIN IMMEDIATE").unwrap();
        self.go_on("a locked file").await;
        self.until_health_says("is locked").await;
        drop(lock);

        self.with_proxy(|proxy| set_disk_full(proxy, true));
        self.go_on("a full disk").await;
        self.until_health_says("disk full").await;
        self.with_proxy(|proxy| set_disk_full(proxy, false));

        self.stop().await;
        self.start_again();
        self.go_on("a start on a full disk").await;
        self.with_proxy(|proxy| set_disk_full(proxy, false));
        self.until_written().await;

        fs::remove_dir_all(state.dir()).unwrap();
        self.reload().await;
        self.go_on("a reload without the folder").await;
        self.until_health_says("was deleted").await;
        self.until_written().await;

        state.shell("tar -cC ../backup . | tar -x");
        self.go_on("a backup unpacked over the folder").await;
        self.until_health_says("was replaced").await;
        self.until_written().await;

        state.shell("cp ../backup/* .");
        self.go_on("a backup copied over the files").await;
        self.until_written().await;

        self.proxy.take();
        self.start_again();
        self.with_proxy(|proxy| set_disk_full(proxy, false));
        self.go_on("SIGKILL").await;

        self.restart(|state| state.move_wall_clock(15 * 24)).await;
        self.go_on("a clock that is 15 days ahead").await;
        self.restart(|state| state.move_wall_clock(-30 * 24)).await;
        self.go_on("a clock that is 15 days behind").await;

        let as_from_a_dump_with_a_bad_row = "PRAGMA application_id = 0; PRAGMA user_version = 0;
            UPDATE refusals SET bytes = -1 WHERE at = (SELECT min(at) FROM refusals)";
        self.restart(|state| state.open().execute_batch(as_from_a_dump_with_a_bad_row).unwrap())
            .await;
        self.go_on("a dump with a bad row").await;

        self.restart(|state| {
            let root = state.number("SELECT rootpage FROM sqlite_schema WHERE name = 'refusals'");
            let mut bytes = fs::read(state.file()).unwrap();
            bytes[(root.unwrap() as usize - 1) * 4_096..][..4_096].fill(0xff);
            fs::write(state.file(), bytes).unwrap();
        })
        .await;
        self.go_on("a torn page").await;
        self.until_health_says("was rebuilt").await;
        self.restart(|_| {}).await;
        self.go_on("a start on the rebuilt file").await;
    }

    async fn faults_of_the_store(&self, redis: &mut Redis) {
        redis.freeze();
        self.go_on("a frozen store").await;
        self.reload().await;
        self.go_on("a reload while the store is frozen").await;
        redis.thaw();
        self.until_health_says(r#""store":"up""#).await;
        self.go_on("the store's return").await;

        redis.run::<()>("SAVE");
        redis.kill();
        self.go_on("a dead store").await;
        self.restart(|_| {}).await;
        self.go_on("a restart while the store is dead").await;
        redis.restart();
        self.until_health_says(r#""store":"up""#).await;
        self.go_on("the store's restart").await;
    }

    async fn under_load(&self, faults: impl Future<Output = ()>) {
        let faults = async {
            faults.await;
            self.until_written().await;
            self.is_done.set(true);
        };
        tokio::join!(join_all((0..WRITERS).map(|_| self.load())), faults);
    }
}

#[tokio::test]
async fn no_fault_of_the_journal_admits_a_write_too_many_or_too_few() {
    let run = Run::start("").await;
    run.under_load(run.faults_of_the_journal()).await;
    let landed = &run.landed.lock().unwrap().by_account;
    assert!(landed.iter().all(|&writes| writes == BURST), "{landed:?}");
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn no_fault_of_the_journal_or_of_the_store_admits_a_write_too_many() {
    let mut redis = Redis::start();
    let run =
        Run::start(&format!("store = {{ url = '{}', on_failure = 'local' }}", redis.url())).await;
    run.under_load(async {
        run.faults_of_the_journal().await;
        run.faults_of_the_store(&mut redis).await;
    })
    .await;
}
