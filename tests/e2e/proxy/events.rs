//! Every way to make an event on the real PDS, through the proxy on the config that `init` prints.

use std::collections::BTreeMap;

use serde_json::json;

use super::*;
use crate::harness::pds::Pds;

const API: &str = "/@atproto/oauth-provider/~api";
const PASSWORD: &str = "a long enough password";

/// The real PDS behind a proxy whose buckets for the relay and for sign-ups do not refill in a test.
struct Host {
    pds: Pds,
    proxy: Program,
}

impl Host {
    fn start(env: &[(&str, &str)]) -> Self {
        let config = init::recommended("enforce").replace("per_hour = 750", "per_hour = 1");
        let (pds, proxy) = Pds::behind_proxy(&config, env);
        Self { pds, proxy }
    }

    fn xrpc(&self, method: &str) -> RequestBuilder {
        client().post(format!("{}/xrpc/com.atproto.{method}", self.proxy.url))
    }

    /// What a limit holds for an account that has used none of it.
    async fn left(&self, bucket: &str) -> u64 {
        let request = client().get(format!("{}/xrpc/_budget", self.proxy.url));
        let (_, budget) = json_of(request.bearer_auth(access_token(ALICE))).await;
        budget["buckets"][bucket]["remaining"].as_u64().unwrap()
    }

    /// Asserts that a request makes `events`, and that the relay's bucket is charged as many.
    async fn assert_charged<T>(
        &self,
        what: &str,
        events: u64,
        request: impl Future<Output = T>,
    ) -> T {
        let (logged, left) = (self.pds.events(), self.left("relay").await);
        let answer = request.await;
        let made_and_charged = (self.pds.events() - logged, left - self.left("relay").await);
        assert_eq!(made_and_charged, (events, events), "{what}");
        answer
    }

    /// The code that the PDS would have mailed.
    fn mailed_code(&self, did: &str) -> String {
        let query = "SELECT token FROM email_token WHERE did = ?";
        self.pds.database("account").query_row(query, [did], |row| row.get(0)).unwrap()
    }
}

/// A visitor of the account pages, who comes through a front.
struct Browser<'a> {
    host: &'a Host,
    address: String,
    cookies: BTreeMap<String, String>,
}

impl<'a> Browser<'a> {
    const CSRF_TOKEN: &'static str = "0123456789abcdef01234567";

    fn new(host: &'a Host, number: u8) -> Self {
        let cookies = [("csrf-token".into(), Self::CSRF_TOKEN.into())].into();
        Self { host, address: format!("192.0.2.{number}"), cookies }
    }

    async fn post(&mut self, endpoint: &str, body: &Value) -> (u16, Value) {
        let origin = format!("http://localhost:{}", self.host.proxy.port());
        let cookies = self.cookies.iter().map(|(name, value)| format!("{name}={value}"));
        let request = (client().post(format!("{}{API}/{endpoint}", self.host.proxy.url)))
            .header("x-forwarded-for", &self.address)
            .header("sec-fetch-mode", "same-origin")
            .header("sec-fetch-site", "same-origin")
            .header("referer", format!("{origin}/account"))
            .header("origin", origin)
            .header("x-csrf-token", Self::CSRF_TOKEN)
            .header("cookie", Vec::from_iter(cookies).join("; "));
        let response = request.json(body).send().await.unwrap();
        for cookie in response.headers().get_all("set-cookie") {
            let pair = cookie.to_str().unwrap().split(';').next().unwrap();
            let (name, value) = pair.split_once('=').unwrap();
            self.cookies.insert(name.into(), value.into());
        }
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }
}

/// The body of a sign-up, by the method or by the page.
fn newcomer(name: &str) -> Value {
    json!({
        "handle": format!("{name}.test"), "email": format!("{name}@example.com"),
        "password": PASSWORD, "locale": "en",
    })
}

/// The answer to a request that must succeed.
async fn ok(request: RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    let (status, url) = (response.status(), response.url().clone());
    let answer = response.json().await.unwrap_or_default();
    assert_eq!(status, 200, "{url}: {answer}");
    answer
}

/// A PLC operation that names this PDS for the account of `token`. The stub verifies no signature.
async fn plc_operation(host: &Host, token: &str) -> Value {
    let url = format!("{}/xrpc/com.atproto.identity.getRecommendedDidCredentials", host.proxy.url);
    let mut operation = ok(client().get(url).bearer_auth(token)).await;
    operation["type"] = json!("plc_operation");
    operation["prev"] = Value::Null;
    operation["sig"] = json!("unchecked");
    json!({ "operation": operation })
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn each_method_in_each_spelling_is_charged_the_events_that_it_makes() {
    let host = Host::start(&[("ACCOUNTS", "0")]);
    let spellings: [fn(&str) -> String; 4] = [
        str::to_owned,
        str::to_ascii_uppercase,
        |method| format!("{method}/"),
        |method| format!("{}/?", method.to_ascii_lowercase()),
    ];
    for (number, spell) in spellings.into_iter().enumerate() {
        let create =
            host.xrpc(&spell("server.createAccount")).json(&newcomer(&format!("new{number}")));
        let session = host.assert_charged("createAccount", 4, ok(create)).await;
        let [did, token] = ["did", "accessJwt"].map(|key| session[key].as_str().unwrap());

        let record = |text| json!({ "repo": did, "collection": "com.example.note", "rkey": "a", "record": { "text": text } });
        let write = json!({
            "$type": "com.atproto.repo.applyWrites#create", "collection": "com.example.note", "value": {},
        });
        for (method, body, events) in [
            ("repo.createRecord", Some(record("one")), 1),
            ("repo.putRecord", Some(record("two")), 1),
            ("repo.deleteRecord", Some(record("")), 1),
            ("repo.applyWrites", Some(json!({ "repo": did, "writes": [write, write] })), 1),
            ("repo.applyWrites", Some(json!({ "repo": did, "writes": [] })), 1),
            ("repo.uploadBlob", Some(json!("a blob")), 0),
            ("identity.updateHandle", Some(json!({ "handle": session["handle"] })), 1),
            ("identity.submitPlcOperation", Some(plc_operation(&host, token).await), 1),
            ("server.deactivateAccount", Some(json!({})), 1),
            ("server.activateAccount", None, 3),
            ("server.activateAccount", None, 3),
            ("server.requestAccountDelete", None, 0),
        ] {
            let request = host.xrpc(&spell(method)).bearer_auth(token);
            let request = body.iter().fold(request, RequestBuilder::json);
            host.assert_charged(&spell(method), events, ok(request)).await;
        }

        let rejected = host.xrpc(&spell("repo.createRecord")).bearer_auth(token).json(&json!({}));
        assert_eq!(host.assert_charged("a rejected write", 0, json_of(rejected)).await.0, 400);

        let body = json!({ "did": did, "password": PASSWORD, "token": host.mailed_code(did) });
        let delete = host.xrpc(&spell("server.deleteAccount")).json(&body);
        host.assert_charged("deleteAccount", 1, ok(delete)).await;
    }
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn each_page_in_each_spelling_is_charged_the_events_that_it_makes() {
    let host = Host::start(&[("ACCOUNTS", "0")]);
    for (number, query) in [(1, ""), (2, "?a=b")] {
        let mut browser = Browser::new(&host, number);
        let mut post = async |endpoint: &str, body: Value, events| {
            let endpoint = format!("{endpoint}{query}");
            host.assert_charged(&endpoint, events, browser.post(&endpoint, &body)).await
        };
        let (_, answer) = post("sign-up", newcomer(&format!("new{number}")), 4).await;
        let [did, handle] = ["did", "handle"].map(|key| answer["account"][key].as_str().unwrap());
        for (endpoint, body, events, status) in [
            ("update-handle", json!({ "did": did, "handle": handle }), 1, 200),
            // The pages, unlike the methods, have one spelling.
            ("update-handle/", json!({ "did": did, "handle": handle }), 0, 404),
            ("Update-Handle", json!({ "did": did, "handle": handle }), 0, 404),
            ("update%2Dhandle", json!({ "did": did, "handle": handle }), 0, 404),
            ("deactivate-account", json!({ "did": did }), 1, 200),
            ("reactivate-account", json!({ "did": did }), 3, 200),
            ("delete-account-request", json!({ "did": did }), 0, 200),
        ] {
            assert_eq!(post(endpoint, body, events).await.0, status, "{endpoint}");
        }
        let body = json!({ "did": did, "password": PASSWORD, "token": host.mailed_code(did) });
        post("delete-account-confirm", body, 1).await;
    }
}

/// Signs up from an address of its own, by turns on the page and with the method.
async fn sign_up(host: &Host, number: u8, body: &Value) -> (u16, Value) {
    match number % 2 {
        0 => Browser::new(host, number).post("sign-up", body).await,
        _ => {
            let request = host.xrpc("server.createAccount").json(body);
            json_of(request.header("x-forwarded-for", format!("192.0.2.{number}"))).await
        }
    }
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn wrong_invite_codes_use_up_nothing() {
    let host = Host::start(&[("ACCOUNTS", "0"), ("PDS_INVITE_REQUIRED", "true")]);
    let before = [host.left("relay").await, host.left("sign_ups").await];
    let mut uninvited = newcomer("uninvited");
    uninvited["inviteCode"] = json!("wrong-code");
    for number in 0..50 {
        let (status, answer) = sign_up(&host, number, &uninvited).await;
        assert!(status == 400 && answer.to_string().contains("invite code"), "{status} {answer}");
    }
    assert_eq!([host.left("relay").await, host.left("sign_ups").await], before);
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn a_flood_of_sign_ups_lands_only_the_burst() {
    let host = Host::start(&[("ACCOUNTS", "0")]);
    let flood = async {
        let mut statuses = Vec::new();
        for number in 0..50 {
            statuses.push(sign_up(&host, number, &newcomer(&format!("bot{number}"))).await.0);
        }
        statuses
    };
    let statuses = host.assert_charged("the flood", 4 * 40, flood).await;
    assert_eq!((&statuses[..40], &statuses[40..]), (&[200; 40][..], &[429; 10][..]));
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_address_gets_ten_wrong_passwords_on_the_pages_and_any_number_of_right_ones() {
    let host = Host::start(&[("ACCOUNTS", "1")]);
    let account = &host.pds.accounts[0];
    let login =
        |password| json!({ "locale": "en", "username": account.handle, "password": password });
    let mut guesser = Browser::new(&host, 1);
    for _ in 0..10 {
        assert_eq!(guesser.post("sign-in", &login("wrong")).await.0, 400);
    }
    assert_eq!(guesser.post("sign-in", &login(&account.password)).await.0, 429);

    let mut owner = Browser::new(&host, 2);
    for _ in 0..11 {
        assert_eq!(owner.post("sign-in", &login(&account.password)).await.0, 200);
    }
}

/// With one op for each address, the second request of each kind must store nothing.
#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_address_pays_for_each_request_that_stores_data_with_no_token() {
    let config = init::recommended("enforce")
        .replace("ops_per_hour = 1_200\nops_burst = 300", "ops_per_hour = 1\nops_burst = 1");
    let (_pds, proxy) = Pds::behind_proxy(&config, &[("ACCOUNTS", "0")]);
    let methods = ["createSession", "refreshSession", "requestPasswordReset", "RESERVESIGNINGKEY/"];
    let lines = (methods
        .map(|method| format!("POST /xrpc/com.atproto.server.{method}"))
        .into_iter())
    .chain(["POST /oauth/par", "POST /oauth/token", "GET /oauth/authorize?a"].map(Into::into))
    .chain(["", "/", "//", "/a/b", "/../a", "/%ff", "?a"].map(|end| format!("GET /account{end}")))
    .chain([format!("POST {API}/sign-out"), format!("GET {API}/device-sessions")]);
    for (number, line) in lines.enumerate() {
        let request = format!(
            "{line} HTTP/1.1\r\nhost: pds\r\nx-forwarded-for: 192.0.2.{number}\r\n\
             authorization: Bearer not-an-access-token\r\ncontent-length: 0\r\n\r\n"
        );
        let status =
            async || wire::status(wire::send(&proxy.url, &[request.as_bytes()]).await).await;
        assert_ne!(status().await, Some(429), "{line}");
        assert_eq!(status().await, Some(429), "{line}");
    }
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_account_moves_in_from_another_pds() {
    let (old, host) = (Pds::start(&[("ACCOUNTS", "1")]), Host::start(&[("ACCOUNTS", "0")]));
    let mover @ PdsAccount { did, .. } = &old.accounts[0];
    let at_old = |method: &str| {
        client()
            .get(format!("{}/xrpc/com.atproto.{method}", old.url))
            .bearer_auth(&mover.access_jwt)
    };
    ok(call(&old.url, CREATE, mover, &note(mover, "from before the move"))).await;
    // Each PDS has a PLC directory of its own.
    let identity = ok(client().get(format!("{}/{did}/log/last", old.plc_url()))).await;
    ok(client().post(format!("{}/{did}", host.pds.plc_url())).json(&identity)).await;

    let ask = "server.getServiceAuth?aud=did:web:localhost&lxm=com.atproto.server.createAccount";
    let proof = ok(at_old(ask)).await;
    let mut body = newcomer("mover");
    body["did"] = json!(did);
    let create = host.xrpc("server.createAccount").bearer_auth(proof["token"].as_str().unwrap());
    let session = ok(create.json(&body)).await;
    let token = session["accessJwt"].as_str().unwrap();
    let at_new = |method| host.xrpc(method).bearer_auth(token);

    let repo = at_old(&format!("sync.getRepo?did={did}")).send().await.unwrap();
    let import = at_new("repo.importRepo").header("content-type", "application/vnd.ipld.car");
    ok(import.body(repo.bytes().await.unwrap())).await;
    for number in 0..10 {
        let upload = at_new("repo.uploadBlob").header("content-type", "application/octet-stream");
        ok(upload.body(vec![number; 400_000])).await;
    }
    let submit = at_new("identity.submitPlcOperation").json(&plc_operation(&host, token).await);
    host.assert_charged("submitPlcOperation", 1, ok(submit)).await;
    host.assert_charged("activateAccount", 3, ok(at_new("server.activateAccount"))).await;

    ok(at_new("repo.createRecord").json(&note(mover, "from after it"))).await;
    assert_eq!(host.pds.records(did, "com.example.note").await, 2);
}
