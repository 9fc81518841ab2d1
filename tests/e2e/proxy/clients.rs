//! Real clients, through the proxy, to the real PDS. The scripts are in `tests/clients`.

use serde_json::json;

use super::*;
use crate::harness::{pds::Pds, program::free_port};

#[test]
#[ignore = "needs the PDS"]
fn atproto_api_lands_exactly_the_admitted_records_and_pays_once_for_an_expired_token() {
    let (pds, _proxy) = Pds::behind_proxy(&frozen(10, ""), &[]);
    let expected = json!({
        "untilRefused": { "admitted": 10, "held": 10, "status": 429, "error": "RateLimitExceeded", "limit": "ops" },
        "withExpiredToken": { "statuses": [400, 200], "opsSpent": 1, "held": 1 },
    });
    assert_eq!(pds.run_script("atproto-api.mjs", &[]), expected);
}

#[test]
#[ignore = "needs the PDS"]
fn atproto_lex_recovers_from_a_429() {
    let config = stock_config("writes.ops_burst = 3\nlimits.max_batch_writes = 3");
    let (pds, _proxy) = Pds::behind_proxy(&config, &[("ACCOUNTS", "1")]);
    let seen = pds.run_script("atproto-lex.mjs", &[]);
    let statuses = seen["statuses"].as_array().unwrap();
    assert_eq!(statuses[statuses.len() - 2..], [429, 200]);
    assert_eq!(seen["held"], statuses.len() - 1);
}

#[test]
#[ignore = "needs the PDS"]
fn oauth_and_service_tokens_are_charged_to_their_account_once_and_only_when_they_work() {
    let (pds, _proxy) = Pds::behind_proxy(&frozen(10, ""), &[]);
    let expected = json!({
        "nonceRound": { "answers": ["401 use_dpop_nonce", "200"], "opsSpent": 1 },
        "revoked": { "answers": ["401 invalid_token"], "opsSpent": 0 },
    });
    assert_eq!(pds.run_script("oauth.mjs", &[]), expected);

    let expected = json!({
        "genuine": { "answer": "200", "spent": [1, 5] },
        "claimed": { "answer": "401 BadJwtSignature", "spent": [0, 0] },
        "forAnotherServer": { "answer": "401 BadJwtAudience", "spent": [0, 0] },
    });
    assert_eq!(pds.run_script("service-token.mjs", &[]), expected);
}

#[test]
#[ignore = "needs the PDS"]
fn each_bad_token_gets_the_pdss_own_answer_without_being_forwarded() {
    let pds = Pds::start(&[("ACCOUNTS", "1")]);
    // Whatever this proxy forwarded would get 502.
    let proxy = Program::serve(&stock_config(""), &format!("http://127.0.0.1:{}", free_port()));
    let answers = pds.run_script("bad-tokens.mjs", &[("PROXY", &proxy.url)]);

    let answers = answers.as_object().unwrap();
    assert!(answers.len() > 30);
    for (token, answer) in answers {
        assert_eq!(answer["proxy"], answer["pds"], "{token}");
    }
}

#[test]
#[ignore = "needs the PDS"]
fn the_firehose_exports_imports_preflights_and_the_pdss_own_429_pass_unchanged() {
    let (pds, proxy) = Pds::behind_proxy(&stock_config(""), &[("PDS_RATE_LIMITS_ENABLED", "true")]);
    let seen = pds.run_script("firehose.mjs", &[("PROXY", &proxy.url)]);
    assert_eq!(seen["proxy"], seen["pds"]);

    let seen = pds.run_script("pass-through.mjs", &[]);
    for what in ["getRepo", "preflight", "own429"] {
        assert_eq!(seen[what]["proxy"], seen[what]["pds"], "{what}");
    }
    assert_eq!([&seen["preflight"]["pds"]["status"], &seen["own429"]["pds"]["status"]], [204, 429]);
    assert_eq!(seen["import"]["status"], 200);
    assert!(seen["import"]["bytes"].as_u64().unwrap() > 1_000_000, "it is over max_body_bytes");
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_oauth_app_spends_its_own_bucket_whichever_token_it_has_and_no_other_apps() {
    let window =
        "windows.apps = { scope = 'app', routes = ['createRecord'], limit = 1, period = '1d' }";
    let (pds, proxy) = Pds::behind_proxy(&frozen(10, window), &[("ACCOUNTS", "1")]);
    let sign_in_and_write = |app| {
        let seen = pds.run_script("oauth.mjs", &[("APP", app)]);
        seen["nonceRound"]["answers"].as_array().unwrap().last().unwrap().clone()
    };
    assert_eq!(
        ["one", "one", "other"].map(sign_in_and_write),
        ["200", "429 RateLimitExceeded", "200"]
    );

    // A password session is no app's.
    let account = &pds.accounts[0];
    for _ in 0..2 {
        assert_eq!(json_of(call(&proxy.url, CREATE, account, &note(account, ""))).await.0, 200);
    }
}
