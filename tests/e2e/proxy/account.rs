//! The commands that act on a running proxy: `account`, `reload` and `health`.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
};

use axum::{Json, extract::RawQuery, http::StatusCode};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{journal::write, status::health, *};
use crate::harness::program::free_port;

/// A PDS whose accounts are Alice, and two that are deactivated. Only one of those has a handle
/// that resolves.
pub fn pds_of_alice() -> Router {
    let describe = async |RawQuery(query): RawQuery| {
        let error = |name| (StatusCode::BAD_REQUEST, Json(json!({ "error": name })));
        match query.unwrap_or_default().strip_prefix("repo=").unwrap_or_default() {
            "alice%2Etest" | "did%3Aplc%3Aalice" => {
                (StatusCode::OK, Json(json!({ "did": ALICE, "handle": "alice.test" })))
            }
            "mover%2Eexample%2Ecom" | "gone%2Etest" => error("RepoDeactivated"),
            _ => error("RepoNotFound"),
        }
    };
    let resolve = async |RawQuery(query): RawQuery| match query.unwrap().contains("mover") {
        true => Json(json!({ "did": "did:plc:mover" })),
        false => Json(json!({ "error": "HandleNotFound" })),
    };
    echo()
        .route("/xrpc/com.atproto.repo.describeRepo", get(describe))
        .route("/xrpc/com.atproto.identity.resolveHandle", get(resolve))
}

/// A proxy whose file says where its admin listener and its PDS are, as the commands need.
pub async fn reachable(pds: Router, changes: &str) -> Program {
    let (upstream, port) = (stand_in(pds).await, free_port());
    let proxy = format!("proxy.admin_listen = '127.0.0.1:{port}'\nproxy.upstream = '{upstream}'");
    Program::serve(&format!("# Ours.\n{}", frozen(3, &format!("{proxy}\n{changes}"))), &upstream)
}

/// Whether it exits with 0, and all that it prints.
async fn run_on(file: &Path, words: &str) -> (bool, String) {
    let mut command = Program::command();
    command.args(words.split(' ')).arg("--config").arg(file);
    let output = spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub async fn succeeds(proxy: &Program, words: &str) -> String {
    let (is_ok, printed) = run_on(&proxy.config_file(), words).await;
    assert!(is_ok, "{words}: {printed}");
    printed
}

async fn assert_fails(file: &Path, words: &str, reason: &str) {
    let (is_ok, printed) = run_on(file, words).await;
    assert!(!is_ok && printed.contains(reason), "{words}: {printed}");
}

fn text_of(proxy: &Program) -> String {
    fs::read_to_string(proxy.config_file()).unwrap()
}

#[tokio::test]
async fn an_exemption_and_a_plan_bind_when_the_command_returns_and_clear_restores_the_file() {
    let proxy = reachable(pds_of_alice(), "plans.bots.ops_burst = 5").await;
    let before = text_of(&proxy);
    assert_eq!(write(&proxy, ALICE, 4).await, [200, 200, 200, 429]);

    let printed = succeeds(&proxy, "account @Alice.test --plan bots").await;
    assert_eq!(
        printed,
        "Saved: alice.test (did:plc:alice) is on the plan bots.\nThe proxy has reloaded.\n"
    );
    assert_eq!(write(&proxy, ALICE, 3).await, [200, 200, 429]);

    let printed = succeeds(&proxy, "account did:plc:alice --exempt").await;
    assert!(printed.contains("That replaces this:") && printed.contains("plan = \"bots\""));
    assert_eq!(write(&proxy, ALICE, 9).await, [200; 9]);

    succeeds(&proxy, "account https://bsky.app/profile/alice.test --clear").await;
    assert_eq!((write(&proxy, ALICE, 1).await, text_of(&proxy)), (vec![429], before));
}

#[tokio::test]
async fn a_block_binds_when_the_command_returns_and_ends_with_no_reload() {
    let proxy = reachable(pds_of_alice(), "").await;
    let printed = succeeds(&proxy, "account alice.test --block --for 1d").await;
    assert!(printed.contains("is blocked until 20"), "{printed}");
    for path in [CREATE, UPLOAD] {
        let (status, body) = json_of(post(&proxy, path, ALICE).body("{}")).await;
        assert_eq!((status, &body["error"]), (403, &json!("Forbidden")));
    }
    assert_eq!(write(&proxy, "did:plc:bob", 1).await, [200]);

    succeeds(&proxy, "account alice.test --block --for 2s").await;
    until("the block ends", async || write(&proxy, ALICE, 1).await == [200]).await;
    assert!(text_of(&proxy).contains("ops_burst = 0\nuntil = 20"));
}

#[tokio::test]
async fn a_block_by_did_needs_no_pds_and_one_in_shadow_mode_is_an_error() {
    const SPAMMER: &str = "did:plc:ewvi7nxzyoun6zhxrhs64oiz";
    let proxy = reachable(Router::new().fallback(std::future::pending::<()>), "").await;
    assert!(succeeds(&proxy, &format!("account {SPAMMER} --block")).await.contains("did not say"));
    assert_eq!(write(&proxy, SPAMMER, 1).await, [403]);

    let proxy = reachable(pds_of_alice(), "meter.mode = 'shadow'").await;
    assert_fails(&proxy.config_file(), "account alice.test --block", "still go through").await;
}

#[tokio::test]
async fn a_mistake_is_named_and_changes_nothing() {
    let proxy = reachable(pds_of_alice(), "").await;
    let before = text_of(&proxy);
    for (words, reason) in [
        ("account alice.test --plan none", "has no plan \"none\""),
        ("account nobody.test --exempt", "the PDS has no account nobody.test"),
        ("account gone.test --exempt", "gone.test is deactivated or taken down; give its DID"),
        ("account alice --exempt", "not a whole handle or DID"),
        ("account did:plc:ewvi7nxzyoun6zhxrhs64oi --exempt", "24 letters and digits"),
        ("account alice.test", "required"),
        ("account alice.test --block --exempt", "cannot be used with"),
        ("account alice.test --clear --for 1d", "cannot be used with"),
        ("account alice.test --exempt --for 0s", "1s to 100 years"),
    ] {
        assert_fails(&proxy.config_file(), words, reason).await;
    }
    assert_eq!(text_of(&proxy), before);
    assert!(!proxy.log().contains("reloaded"));
}

#[tokio::test]
async fn an_account_that_is_moving_in_is_found_by_its_handle_or_taken_by_its_did() {
    let proxy = reachable(pds_of_alice(), "").await;
    assert!(succeeds(&proxy, "account mover.example.com --exempt").await.contains("did:plc:mover"));
    let printed = succeeds(&proxy, "account did:plc:ewvi7nxzyoun6zhxrhs64oiz --exempt").await;
    assert!(printed.contains("warning: the PDS has no account"), "{printed}");
    assert_eq!(write(&proxy, "did:plc:ewvi7nxzyoun6zhxrhs64oiz", 4).await, [200; 4]);
}

#[tokio::test]
async fn commands_that_run_at_once_lose_no_change() {
    let proxy = reachable(pds_of_alice(), "").await;
    let commands = Vec::from_iter((0..6).map(|n| format!("account did:web:{n}.test --exempt")));
    futures_util::future::join_all(commands.iter().map(|words| succeeds(&proxy, words))).await;
    assert_eq!(text_of(&proxy).matches("exempt = true").count(), 6);
}

#[tokio::test]
async fn the_file_keeps_its_line_endings_its_mode_its_owner_and_the_link_to_it() {
    let proxy = reachable(pds_of_alice(), "").await;
    let (file, saved) =
        (proxy.config_file(), format!("\u{feff}{}", text_of(&proxy).replace('\n', "\r\n")));
    let link = file.with_file_name("link.toml");
    fs::write(&file, &saved).unwrap();
    symlink(&file, &link).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    if rustix::process::geteuid().is_root() {
        chown(&file, Some(65_532), Some(65_533)).unwrap();
    }
    let access = || fs::metadata(&file).map(|file| (file.uid(), file.gid(), file.mode())).unwrap();
    let before = access();

    assert!(run_on(&link, "account alice.test --exempt").await.0);
    let section = "[accounts.\"did:plc:alice\"] # by didbot-meter account alice.test";
    assert_eq!(text_of(&proxy), format!("{saved}\r\n{section}\r\nexempt = true\r\n"));
    assert!(access() == before && link.is_symlink());
}

#[tokio::test]
async fn a_change_that_is_not_in_force_is_an_error_that_says_why() {
    let proxy = reachable(pds_of_alice(), "").await;
    let (file, text) = (proxy.config_file(), text_of(&proxy));
    let copy = tempfile::NamedTempFile::new().unwrap();
    fs::write(&copy, &text).unwrap();
    assert_fails(copy.path(), "account alice.test --exempt", "sees other text there").await;

    fs::write(&file, text.replace("[proxy]", "[proxy]\nbypass_key_env = 'UNSET_KEY'")).unwrap();
    assert_fails(&file, "reload", "UNSET_KEY").await;
    assert_fails(&file, "health", r#""config":"stale""#).await;
    fs::write(&file, &text).unwrap();
    assert_eq!(succeeds(&proxy, "reload").await, "The proxy has reloaded.\n");
    assert!(succeeds(&proxy, "health").await.contains(r#""status":"ok""#));

    proxy.stop().await;
    assert_fails(copy.path(), "account alice.test --clear", "no proxy answers at").await;
    assert_eq!(fs::read_to_string(&copy).unwrap(), text);
}

#[tokio::test]
async fn a_web_page_cannot_have_the_proxy_reload() {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
    use sha2::{Digest, Sha256};

    let proxy = reachable(pds_of_alice(), "meter.mode = 'enforce'").await;
    let text = text_of(&proxy).replace("enforce", "shadow");
    fs::write(proxy.config_file(), &text).unwrap();
    let (url, tag) = (format!("{}/reload", proxy.admin_url), BASE64.encode(Sha256::digest(text)));
    let tagged = || client().post(&url).header("if-match", format!("\"{tag}\""));
    for (request, status) in [
        (client().get(&url), 405),
        (client().post(&url), 403),
        (client().post(&url).header("if-match", "*"), 412),
        (tagged().header("origin", "null"), 403),
        (tagged().header("host", "site.test"), 403),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    assert_eq!(health(&proxy).await["mode"], "enforce");
    assert_eq!(tagged().send().await.unwrap().status(), 204);
    assert_eq!(health(&proxy).await["mode"], "shadow");
}
