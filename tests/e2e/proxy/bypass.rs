//! The key that turns off the PDS's own limits.

use axum::http::HeaderMap;
use serde_json::json;

use super::*;
use crate::harness::{pds::Pds, program::free_port};

const KEY: &str = "b1a5b1a5b1a5b1a5b1a5b1a5b1a5b1a5";
const CONFIG: &str = "proxy.bypass_key_env = 'BYPASS'\n";

fn serve(config: &str, key: &str, upstream: &str) -> Program {
    let mut command = Program::command();
    command.env("BYPASS", key).env("RUST_LOG", "trace");
    Program::serve_with(command, &format!("{CONFIG}{config}"), upstream)
}

#[tokio::test]
async fn the_key_goes_with_enforced_writes_alone_and_is_never_logged() {
    let has_key = async |headers: HeaderMap| {
        headers.get("x-ratelimit-bypass").is_some_and(|key| key == KEY).to_string()
    };
    let upstream = stand_in(Router::new().fallback(has_key)).await;
    for (mode, is_sent) in [("enforce", true), ("shadow", false)] {
        let config =
            format!("meter.mode = '{mode}'\nroutes.read = {{ path = '/read', method = 'GET' }}");
        let proxy = serve(&config, KEY, &upstream);
        let get =
            |path| client().get(format!("{}{path}", proxy.url)).bearer_auth(access_token(ALICE));

        assert_eq!(json_of(post(&proxy, CREATE, ALICE).body("{}")).await.1, is_sent);
        let login = post(&proxy, "/xrpc/com.atproto.server.createSession", ALICE);
        for other in [login, get(CREATE), get("/read")] {
            assert_eq!(json_of(other).await.1, false);
        }
        let unsigned = client().post(format!("{}{CREATE}", proxy.url));
        assert_ne!(json_of(unsigned).await.1, true);
        assert!(!proxy.log().contains(KEY));
    }
}

#[test]
fn a_key_that_is_missing_or_in_the_file_itself_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, CONFIG).unwrap();
    let mut serve = Program::command();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(file.path());
    serve.arg(format!("--upstream=http://127.0.0.1:{}", free_port()));
    let output = serve.env("PDS_JWT_SECRET", "secret").output().unwrap();
    assert!(
        String::from_utf8(output.stderr).unwrap().contains("set BYPASS to the PDS's bypass key")
    );

    let (code, output) = check::run(&["check", "didbot.toml"], &CONFIG.replace("BYPASS", KEY));
    assert!(code == 1 && output.contains("not the secret") && !output.contains(KEY), "{output}");
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn with_the_key_the_pdss_own_limit_does_not_stop_an_account_that_has_budget() {
    let limits = [("PDS_RATE_LIMITS_ENABLED", "true"), ("PDS_RATE_LIMIT_BYPASS_KEY", KEY)];
    let pds = Pds::start(&[&limits[..], &[("ACCOUNTS", "1")]].concat());
    let account = &pds.accounts[0];
    let (right, wrong) = (serve("", KEY, &pds.url), serve("", "another", &pds.url));
    let create = |proxy: &Program| json_of(call(&proxy.url, CREATE, account, &note(account, "")));

    assert_eq!(create(&wrong).await.0, 200);
    until("it warns", async || wrong.log().contains("did not take the bypass key")).await;

    // The PDS counts these 1,800 creates, and then turns each batch down for naming no repo of its.
    let write = json!({
        "$type": "com.atproto.repo.applyWrites#create", "collection": "com.example.note", "value": {},
    });
    let batch = json!({ "repo": "did:plc:nobody", "writes": vec![write; 200] });
    for _ in 0..9 {
        call(&pds.url, APPLY, account, &batch).send().await.unwrap();
    }
    assert_eq!(create(&wrong).await.0, 429);
    assert_eq!(create(&right).await.0, 200);
    assert!(!right.log().contains("did not take"));
}
