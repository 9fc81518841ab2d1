//! The npm package as a user gets it: packed, and installed in another folder.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Mutex,
    time::Duration,
};

use axum::{
    Router, extract,
    response::Html,
    routing::{get, post},
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{sync::mpsc, time::timeout};

use super::stock_pds::stock_pds;
use crate::{
    harness::{
        chromium,
        pds::{self, Pds, PdsAccount, json_printed_by, node_script},
        program::{Process, stock_config},
    },
    proxy::stand_in,
};

/// A project that has installed the package. The PDS's packages are in the folder above it.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        // Packing builds in the package's own folder.
        static PACKING: Mutex<()> = Mutex::new(());
        let project = Self(TempDir::new().unwrap());
        let (root, dir) = (project.0.path(), project.dir());
        symlink(pds::installed().join("node_modules"), root.join("node_modules")).unwrap();
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("package.json"), "{}").unwrap();

        let npm = |dir: &Path, args: &[&str]| {
            json_printed_by(Command::new("npm").args(args).arg("--json").current_dir(dir))
        };
        let _packing = PACKING.lock();
        let pack = ["pack", "--silent", "--pack-destination", dir.to_str().unwrap()];
        let packed = npm("../clients/typescript".as_ref(), &pack);
        let file = packed[0]["filename"].as_str().unwrap();
        assert_eq!(npm(&dir, &["install", "--offline", "--no-audit", file])["added"], 1);
        project
    }

    fn dir(&self) -> PathBuf {
        self.0.path().join("bot")
    }

    fn script(&self, name: &str, server: &str, account: &PdsAccount) -> Command {
        let mut node = node_script(name);
        node.current_dir(self.dir()).envs([
            ("SERVER", server),
            ("DID", &account.did),
            ("PASSWORD", &account.password),
            ("TOKEN", &account.access_jwt),
        ]);
        node
    }
}

#[test]
#[ignore = "needs the reference PDS, and `npm ci` in clients/typescript"]
fn four_hundred_writes_at_once_meet_no_refusal_with_either_client() {
    // The limits alone would take 18, 18 and 16 seconds.
    const LEAST_MS: f64 = 18_000.0;
    let config = "writes = { ops_per_hour = 72_000, ops_burst = 40 }
        limits.max_batch_writes = 10
        buckets.follows = { collections = ['app.bsky.graph.follow'], per_hour = 18_000, burst = 10 }
        windows.creates = { routes = ['createRecord'], limit = 90, period = '4s' }";
    let (project, (pds, proxy)) = (Project::new(), Pds::behind_proxy(&stock_config(config), &[]));
    for (client, account) in ["api", "lex"].into_iter().zip(&pds.accounts) {
        let mut script = project.script("paced-crowd.mjs", &proxy.url, account);
        let seen = json_printed_by(script.env("CLIENT", client));
        let ratio = seen["ms"].as_f64().unwrap() / LEAST_MS;
        println!("@atproto/{client}: {ratio:.3} of the least time, {seen}");
        assert_eq!([&seen["written"], &seen["refusals"]], [400, 0]);
        assert_eq!(seen["estimateMs"], 18_000);
    }
}

#[test]
#[ignore = "needs the reference PDS, and `npm ci` in clients/typescript"]
fn it_spends_a_stock_pdss_whole_hour_and_is_never_refused() {
    let (project, pds) = (Project::new(), stock_pds());
    let seen = json_printed_by(&mut project.script("paced-stock.mjs", &pds.url, &pds.accounts[0]));
    assert_eq!(
        seen,
        json!({"batches": 8, "singles": 66, "handles": 10, "guesses": 30, "refusals": 0})
    );
}

#[tokio::test]
#[ignore = "needs Chromium, the reference PDS, and `npm ci` in clients/typescript"]
async fn a_page_of_another_origin_is_paced_and_keeps_the_newest() {
    let config = "writes = { ops_per_hour = 7_200, ops_burst = 4 }\nlimits.max_batch_writes = 4";
    let project = Project::new();
    let (pds, proxy) = Pds::behind_proxy(&stock_config(config), &[("ACCOUNTS", "1")]);

    let page = format!(
        r#"<script type="importmap">{{"imports": {{"didbot-pace": "/dist/index.js"}}}}</script>
        <script type="module">{}</script>"#,
        include_str!("../../clients/paced-browser.mjs"),
    );
    let dist = project.dir().join("node_modules/didbot-pace/dist");
    let module = async move |extract::Path(name): extract::Path<String>| {
        ([("content-type", "text/javascript")], fs::read(dist.join(name)).unwrap())
    };
    let (sender, mut results) = mpsc::unbounded_channel();
    let site = Router::new()
        .route("/", get(Html(page)))
        .route("/dist/{*name}", get(module))
        .route("/result", post(async move |result: String| sender.send(result).unwrap()));

    let PdsAccount { did, access_jwt, .. } = &pds.accounts[0];
    let url =
        format!("{}/?server={}&repo={did}&token={access_jwt}", stand_in(site).await, proxy.url);
    let browser = chromium(&project.dir()).arg(url).stderr(Stdio::null()).spawn();
    let _browser = Process(browser.expect("chromium is on PATH"));

    let result = timeout(Duration::from_mins(2), results.recv()).await.unwrap().unwrap();
    let expected = json!({"answered": 58, "statuses": vec![200; 9], "card": "50"});
    assert_eq!(result.parse::<Value>().unwrap(), expected);
}
