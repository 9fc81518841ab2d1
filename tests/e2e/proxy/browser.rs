//! The status page in Chromium, used as an operator would use it.

use std::{fs, path::Path};

use axum::{Json, extract::RawQuery, http::StatusCode};
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::{
    account::{pds_of_alice, reachable, succeeds},
    journal::{BOB, write},
    status::ADMIN,
    *,
};
use crate::harness::{
    chromium::Browser,
    journal::{HOUR, PastCalls, SECOND},
    program::free_port,
};

const MARKUP: &str = "<img src=x onerror=alert(1)>.test";
const IMPORTER: &str = "did:plc:q7n2xk4vd5hw3jb6tzyr2mfa";
const PHONE: u32 = 320;

/// A made-up day: three steady bots, and an import in its last hours.
fn write_a_day(dir: &Path) {
    let past = PastCalls::new(dir);
    let bots = [
        ("did:plc:w3kd6ra2lz7ph5ucy4nxe2gt", "weather.example.com", 19),
        ("did:plc:b5tm2zc7yq4fv6sdk3hjr7wn", "transit.example.com", 47),
        ("did:plc:h6ve4pn3xa2gw7ksm5dtc3ly", "photos.example.com", 410),
    ];
    for (bot, (did, handle, seconds)) in (1..).zip(bots) {
        past.name(did, handle);
        let (route, bytes) = if bot == 3 { ("uploadBlob", 900_000) } else { ("createRecord", 400) };
        for n in (0..23 * 3_600 / seconds).filter(|n| n * n / 3 % 11 < 5 + n * seconds / 7_200 % 6)
        {
            past.admit(n * seconds * SECOND + bot, did, route, 1, bytes);
        }
    }
    past.name(IMPORTER, "importer.example.com");
    for n in 0..2_400 {
        past.admit(3 * HOUR - n * 4 * SECOND + 5, IMPORTER, "createRecord", 1, 700);
    }
    for n in 0..140 {
        past.refuse(n * 9 * SECOND + 6, IMPORTER, "daily", 21 * HOUR);
    }
}

async fn browser_at(proxy: &Program, path: &str, width: u32) -> Browser {
    let mut browser = Browser::start().await;
    browser.set_width(width).await;
    browser.open(&format!("{}{path}", proxy.admin_url)).await;
    browser
}

async fn search(browser: &mut Browser, pasted: &str) {
    browser.type_in(pasted).await;
    browser.leave("document.querySelector('button').click()").await;
    browser.assert_fits().await;
}

/// Runs the one command on the page that has this option.
async fn run_offered(browser: &mut Browser, proxy: &Program, option: &str) {
    let advice = browser.text_of("#advice").await;
    let command = advice.lines().find(|line| line.contains(option)).expect(&advice);
    let (words, file) = command.split_once(" --config ").unwrap();
    assert_eq!(Path::new(file), proxy.config_file().canonicalize().unwrap());
    succeeds(proxy, words.strip_prefix("sudo didbot-meter ").unwrap()).await;
    browser.leave("location.reload()").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_operator_reads_a_busy_day_on_a_desk_and_on_a_phone() {
    let dir = TempDir::new().unwrap();
    write_a_day(dir.path());
    let describe = async |RawQuery(query): RawQuery| match query.unwrap() {
        query if query.contains("alice") => Json(json!({ "did": ALICE, "handle": MARKUP })),
        _ => Json(json!({ "did": IMPORTER, "handle": "importer.example.com" })),
    };
    let list = async || Json(json!({ "repos": vec![json!({ "active": true }); 37] }));
    let pds = echo()
        .route("/xrpc/com.atproto.repo.describeRepo", get(describe))
        .route("/xrpc/com.atproto.sync.listRepos", get(list));
    let config = stock_config(&format!(
        "{ADMIN}\nproxy.state_dir = {:?}
         buckets.relay = {{ shared = true, unit = 'calls', per_hour = 750, burst = 1_500 }}
         windows.daily = {{ unit = 'ops', limit = 3_500, period = '1d' }}
         accounts.'{IMPORTER}'.windows.daily.limit = 2_400",
        dir.path()
    ));
    let proxy = in_front_of(pds, &config).await;
    assert_eq!(write(&proxy, IMPORTER, 1).await, [429]);
    until("they are counted", async || status::health(&proxy).await["accounts"] == "ok").await;

    let mut browser = browser_at(&proxy, "/", 1_000).await;
    browser.assert_says("#status", "It is working").await;
    browser.assert_says("#status", "active accounts 37 of the relay's 100").await;
    browser.assert_says("#writes", "unidentified had no valid token").await;
    browser.assert_says("#writers", "An op is one record").await;
    browser.assert_says("#writers", "100% of daily").await;
    browser.assert_says("#accounts", "daily 141").await;
    let bound = "const [line, bars] = ['#shared hr', '#shared .bars'].map(name => document.querySelector(name).getBoundingClientRect());
                 bars.top < line.top && line.bottom < bars.bottom && line.width == bars.width";
    assert_eq!(browser.evaluate(bound).await, true);
    browser.assert_fits().await;
    browser.save_picture("status.png").await;
    let colour = "getComputedStyle(document.body).backgroundColor";
    let light = browser.evaluate(colour).await;
    let dark = json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] });
    browser.call("Emulation.setEmulatedMedia", dark).await;
    assert_ne!(browser.evaluate(colour).await, light);

    // The shared bucket is far from full, but that is not Alice's doing.
    let upload = post(&proxy, UPLOAD, ALICE).body("{}");
    assert_eq!(json_of(upload).await.0, 200);
    assert_eq!(json_of(post(&proxy, CREATE, ALICE).body(vec![b' '; 1_000_001])).await.0, 413);
    until("its handle is known", async || status::page(&proxy, "/").await.contains("onerror"))
        .await;
    browser.set_width(PHONE).await;
    browser.leave("location.reload()").await;
    let alice = browser.text_of("#writers tr:last-child").await;
    assert!(alice.contains(MARKUP) && alice.contains("\n0% of "), "{alice}");
    browser.assert_says("#accounts", "too large 1").await;
    browser.assert_fits().await;
    browser.save_picture("phone.png").await;

    search(&mut browser, "@importer.example.com").await;
    browser.assert_says("#verdict", "It cannot write now. Its limit daily has no room").await;
    browser.assert_says("#refusals", "daily: 141 times").await;
    browser.save_picture("account.png").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn search_takes_what_people_paste_and_lists_partial_matches() {
    let proxy = in_front_of(pds_of_alice(), ADMIN).await;
    let mut browser = browser_at(&proxy, "/", PHONE).await;
    // She has never written, so only the PDS knows her.
    search(&mut browser, "Alice").await;
    browser.assert_says("#matches li", "alice.test").await;
    for pasted in
        ["\u{202a}@alice.test\u{202c}", "https://bsky.app/profile/alice.test/post/3k", ALICE]
    {
        search(&mut browser, pasted).await;
        browser.assert_says("#account h2", "alice.test").await;
    }
    search(&mut browser, "did:plc:alic").await;
    browser.assert_says("#matches h2", "No such account").await;
    browser.leave("document.querySelector('#matches a').click()").await;
    browser.assert_says("#account", ALICE).await;
    for (pasted, title) in [("zed", "No match"), (MARKUP, "No match"), ("gone.test", "deactivated")]
    {
        search(&mut browser, pasted).await;
        browser.assert_says("#matches h2", title).await;
    }

    browser.open(&format!("{}/no/such/page", proxy.admin_url)).await;
    browser.assert_says("#missing", "No such page").await;
    search(&mut browser, "alice.test").await;
    browser.assert_says("#account", ALICE).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_refusal_is_told_as_it_happened_and_the_commands_on_the_page_work() {
    let changes =
        "limits.max_blob_bytes = 2_048\nplans.bots.ops_burst = 9\nplans.new.ops_burst = 2";
    let proxy = reachable(pds_of_alice(), &format!("{changes}\nmeter.mode = 'enforce'")).await;
    let config = fs::read_to_string(proxy.config_file()).unwrap();
    assert_eq!(json_of(post(&proxy, UPLOAD, ALICE).body(vec![0; 3_000])).await.0, 413);
    assert_eq!(write(&proxy, ALICE, 4).await, [200, 200, 200, 429]);

    let mut browser = browser_at(&proxy, "/account?q=alice.test", PHONE).await;
    browser.assert_says("#verdict", "It cannot write now").await;
    browser
        .assert_says(
            "#refusals",
            "limits.max_blob_bytes sets that size for all accounts, and is 2 KiB",
        )
        .await;
    assert!(!browser.text_of("#advice").await.contains("--plan new"));
    browser.assert_fits().await;

    run_offered(&mut browser, &proxy, "--plan bots").await;
    browser.assert_says("#account", "It can write now").await;
    browser.assert_says("#account", "is on the plan bots").await;
    browser.assert_says(".then", "It was told to wait").await;
    browser.assert_says(".now", "Its budget has room").await;
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);

    run_offered(&mut browser, &proxy, "--exempt").await;
    browser.assert_says("#account", "is exempt until 20").await;
    run_offered(&mut browser, &proxy, "--block").await;
    browser.assert_says("#verdict", "It cannot write now. The limit ops is closed").await;
    assert_eq!(write(&proxy, ALICE, 1).await, [403]);
    run_offered(&mut browser, &proxy, "--clear").await;
    browser.assert_says("#refusals", "blocked: 1 time").await;

    assert!(proxy.reload(&config.replace("enforce", "shadow").replace("2048", "4096")).await);
    browser.leave("location.reload()").await;
    let upload = browser.text_of(".refusal:last-child").await;
    assert!(
        upload.contains("larger than was then allowed") && !upload.contains("max_blob"),
        "{upload}"
    );
    assert!(!browser.text_of("#refusals").await.contains("hadow"));
    browser.open(&proxy.admin_url).await;
    browser.assert_says("#accounts h2", "Who was refused").await;
    assert_eq!([browser.text_of("#refused").await, browser.text_of("#shadow").await], ["3", "0"]);
    browser.leave("document.querySelector('#writers td:last-child a').click()").await;
    browser.assert_says("#advice", "--block").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_user_whom_a_shared_bucket_refused_gets_no_command_that_would_not_help() {
    let relay = "buckets.relay = { shared = true, unit = 'calls', per_day = 1, burst = 2 }";
    let proxy = in_front_of(echo(), &frozen(9, &format!("{ADMIN}\n{relay}"))).await;
    for did in [BOB, "did:plc:carol"] {
        assert_eq!(write(&proxy, did, 1).await, [200]);
    }
    assert_eq!(write(&proxy, ALICE, 1).await, [429]);

    let mut browser = browser_at(&proxy, "/account?q=did:plc:alice", PHONE).await;
    browser.assert_says("#status", "shared bucket relay is refusing").await;
    browser.assert_says("#verdict", "The shared bucket relay has no room").await;
    let advice = browser.text_of("#advice").await;
    assert!(
        advice.contains("No command gives it more") && !advice.contains("--exempt"),
        "{advice}"
    );
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn held_writes_and_addresses_are_shown_apart() {
    let config = stock_config(&format!(
        "{ADMIN}\nmeter.hold = '1m'\nwrites.ops_burst = 3\nlimits.max_batch_writes = 3
         routes.login = {{ path = '/login', payer = 'address' }}
         windows.logins = {{ routes = ['login'], limit = 1, period = '1h' }}"
    ));
    let proxy = in_front_of(echo(), &config).await;
    let batch = || json_of(post(&proxy, APPLY, ALICE).json(&json!({ "writes": [{}, {}, {}] })));
    let (first, second) = tokio::join!(batch(), batch());
    assert_eq!([first.0, second.0], [200, 200]);
    for status in [200, 429] {
        let login = client().post(format!("{}/login", proxy.url)).body("{}");
        assert_eq!(json_of(login.header("x-forwarded-for", "2001:db8:aa:bb00::7")).await.0, status);
    }

    let mut browser = browser_at(&proxy, "/", PHONE).await;
    for (total, count) in [("#admitted", "1"), ("#held", "1"), ("#refused", "0")] {
        assert_eq!(browser.text_of(total).await, count, "{total}");
    }
    assert!(!browser.text_of("#writers").await.contains("2001:"));
    browser.assert_says("#addresses", "logins 1").await;
    browser.assert_fits().await;
    browser.leave("document.querySelector('#addresses a').click()").await;
    browser.assert_says("#account", "2001:db8:aa:bb00:: is an address").await;
    browser.assert_says(".now", "logins has no room").await;
    assert!(!browser.text_of("#advice").await.contains("--block"));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn every_page_shows_each_kind_of_outage() {
    let mut browser = Browser::start().await;
    browser.set_width(PHONE).await;
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, "wrong").unwrap();
    let hangs = Router::new()
        .route(CREATE, axum::routing::post(async || "{}"))
        .fallback(std::future::pending::<()>);
    let fails = Router::new().fallback(async || (StatusCode::SERVICE_UNAVAILABLE, "{}"));
    let store = format!("store.url = 'redis://127.0.0.1:{}'", free_port());
    let under_a_file = file.path().join("state");

    for (pds, changes, problem, verdict) in [
        (
            echo(),
            format!("proxy.jwt_secret_file = {:?}", file.path()),
            "PDS_JWT_SECRET",
            "rejects every token",
        ),
        (hangs, String::new(), "did not answer its health check", "The PDS is down"),
        (fails, String::new(), "503", "The PDS is down"),
        (echo(), store, "the store that keeps the budgets", "The store is down"),
        (
            echo(),
            format!("proxy.state_dir = {under_a_file:?}"),
            "journal degraded",
            "It can write now",
        ),
        (echo(), "# bad reload".into(), "writes.ops_burst", "It can write now"),
    ] {
        let config = stock_config(&format!("{ADMIN}\naccounts.'{ALICE}'.ops_burst = 8\n{changes}"));
        let proxy = in_front_of(pds, &config).await;
        write(&proxy, ALICE, 3).await;
        if changes == "# bad reload" {
            assert!(!proxy.reload(&frozen(0, ADMIN)).await);
        }
        until(problem, async || status::health(&proxy).await["status"] == "degraded").await;

        for path in ["/wrong", "/account?q=bob.test", "/", "/account?q=did:plc:alice"] {
            browser.open(&format!("{}{path}", proxy.admin_url)).await;
            let status = browser.text_of("#status").await.to_lowercase();
            assert!(
                status.contains("needs attention") && status.contains(&problem.to_lowercase()),
                "{status}"
            );
            browser.assert_fits().await;
            if verdict == "The PDS is down" && path.ends_with("bob.test") {
                browser.assert_says("#matches h2", "The PDS could not be asked").await;
            }
            if problem == "503" && path == "/" {
                assert_eq!(
                    [browser.text_of("#admitted").await, browser.text_of("#failed").await],
                    ["0", "3"]
                );
            }
        }
        browser.assert_says("#verdict", verdict).await;
        let colours = "new Set(['#status', '#account'].map(name => getComputedStyle(document.querySelector(name)).backgroundColor)).size";
        assert_eq!(browser.evaluate(colours).await, 2);
    }
    browser.save_picture("outage.png").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_page_refreshes_around_what_is_typed_and_says_when_it_cannot() {
    let proxy = in_front_of(pds_of_alice(), &frozen(1_000, ADMIN)).await;
    let mut browser = Browser::start().await;
    let keep_timer = json!({ "source": "window.setInterval = tick => { window.tick = tick }" });
    browser.call("Page.enable", json!({})).await;
    browser.call("Page.addScriptToEvaluateOnNewDocument", keep_timer).await;

    for (path, count, writes) in
        [("/", "#admitted", "1"), ("/account?q=alice.test", "#account tr:last-child td + td", "2")]
    {
        browser.open(&format!("{}{path}", proxy.admin_url)).await;
        browser.assert_says("#drawn", " UTC").await;
        browser.type_in("half a na").await;
        assert_eq!(write(&proxy, ALICE, 1).await, [200]);
        browser.evaluate("tick()").await;
        until("it refreshes", async || browser.text_of(count).await == writes).await;
        assert_eq!(browser.evaluate("document.activeElement.value").await, "half a na");
    }

    let is_stale = "document.querySelector('#stale').checkVisibility()";
    assert_eq!(browser.evaluate(is_stale).await, false);
    proxy.stop().await;
    browser.evaluate("tick()").await;
    until("it says that it is out of date", async || browser.evaluate(is_stale).await == true)
        .await;
}
