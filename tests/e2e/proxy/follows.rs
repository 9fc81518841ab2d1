//! A bucket for one collection, against the spellings of a follow that the real PDS takes.

use serde_json::json;

use super::*;
use crate::harness::pds::Pds;

const FOLLOW: &str = "app.bsky.graph.follow";
const POST: &str = "app.bsky.feed.post";
const PUT: &str = "/xrpc/com.atproto.repo.putRecord";
const JSON: &str = "content-type: application/json\r\n";

/// A request's path, its headers and its body.
type Spelling = (String, String, Vec<u8>);

/// Each follows another account, since the PDS replaces a follow of the same one.
fn spellings(repo: &str) -> Vec<Spelling> {
    let count = std::cell::Cell::new(0);
    let record = || {
        count.set(count.get() + 1);
        let subject = format!("did:web:n{}.example", count.get());
        json!({ "$type": FOLLOW, "subject": subject, "createdAt": "2026-01-01T00:00:00Z" })
    };
    let collection = format!(r#""collection":"{FOLLOW}""#);
    let create = |keys: &str| format!(r#"{{"repo":"{repo}",{keys},"record":{}}}"#, record());
    let write = |keys: &str| {
        format!(r#"{{"$type":"com.atproto.repo.applyWrites#create",{keys},"value":{}}}"#, record())
    };
    let batch = |writes: &str| format!(r#"{{"repo":"{repo}","writes":[{writes}]}}"#);
    let note = r#"{"$type":"com.atproto.repo.applyWrites#create","collection":"com.example.note","value":{}}"#;

    let mut all = Vec::new();
    let mut add = |path: &str, headers: &str, body: &[u8]| {
        all.push((path.into(), headers.into(), body.into()))
    };
    for keys in [
        collection.clone(),
        collection.replace("collection", r"\u0063ollection"),
        collection.replace("follow", r"\u0066ollow"),
        collection.replace(':', " :\n\t"),
        format!(r#""collection":"{POST}",{collection}"#),
        format!(
            r#""collection":"{POST}",{}"#,
            collection.replace("collection", r"collectio\u006e")
        ),
        format!(r#""x":{{"collection":"{POST}"}},{collection},"Collection":"{POST}""#),
    ] {
        add(CREATE, JSON, create(&keys).as_bytes());
        add(APPLY, JSON, batch(&format!("{note},{}", write(&keys))).as_bytes());
    }
    add(PUT, JSON, create(&format!(r#"{collection},"rkey":"3jzfcijpj2z2a""#)).as_bytes());
    let twice = format!(r#"{note}],"writes":[{}"#, write(&collection));
    add(APPLY, JSON, batch(&twice).as_bytes());
    add(&format!("{}/?a", CREATE.replace("repo", "REPO")), JSON, create(&collection).as_bytes());

    let bodies: [(&str, &dyn Fn() -> String); 2] =
        [(CREATE, &|| create(&collection)), (APPLY, &|| batch(&write(&collection)))];
    for (path, body) in bodies {
        for encoding in ["gzip", "deflate"] {
            let headers = format!("{JSON}content-encoding: {encoding}\r\n");
            add(path, &headers, &wire::encode(encoding, body().as_bytes()));
        }
        add(path, JSON, format!("\u{feff}{}", body()).as_bytes());
        let charset = |name| JSON.replace("json", &format!("json; charset={name}"));
        let utf16 = Vec::from_iter(body().encode_utf16().flat_map(u16::to_le_bytes));
        add(path, &charset("utf-16le"), &utf16);
        // As UTF-8, this is good JSON that names another collection.
        add(path, &charset("utf-7"), body().replace("follow", "+AGY-ollow").as_bytes());
    }
    all
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn once_follows_are_spent_no_spelling_of_one_lands_and_posts_still_do() {
    let bucket =
        format!("buckets.follows = {{ collections = ['{FOLLOW}'], per_day = 1, burst = 1 }}");
    let (pds, proxy) = Pds::behind_proxy(&stock_config(&bucket), &[("ACCOUNTS", "1")]);
    let account = &pds.accounts[0];
    let send = async |url: &str, (path, headers, body): &Spelling| {
        let head = wire::head(path, &account.did, headers, body.len());
        let head = head.replace(&access_token(&account.did), &account.access_jwt);
        wire::status(wire::send(url, &[head.as_bytes(), body]).await).await.unwrap()
    };
    let follows = async || {
        let query = format!("repo={}&collection={FOLLOW}&limit=100", account.did);
        let list = client().get(format!("{}/xrpc/com.atproto.repo.listRecords?{query}", pds.url));
        json_of(list).await.1["records"].as_array().unwrap().len()
    };

    let spellings = spellings(&account.did);
    assert_eq!(send(&proxy.url, &spellings[0]).await, 200);
    for (landed, spelling) in spellings.iter().enumerate().skip(1) {
        let name =
            format!("{} {} {}", spelling.0, spelling.1, String::from_utf8_lossy(&spelling.2));
        let status = send(&proxy.url, spelling).await;
        assert!(matches!(status, 400 | 415 | 429), "{status}: {name}");
        assert_eq!(follows().await, landed, "{name}");
        // The PDS itself takes it, so it was the proxy that stopped it.
        assert_eq!(send(&pds.url, spelling).await, 200, "{name}");
    }
    assert_eq!(follows().await, spellings.len());

    // The PDS takes no JSON in brotli, but the proxy would have decoded it.
    let (path, headers, body) = &spellings[0];
    let brotli = format!("{headers}content-encoding: br\r\n");
    assert_eq!(send(&proxy.url, &(path.clone(), brotli, wire::encode("br", body))).await, 429);

    let text = format!(r#""collection":"{FOLLOW}""#);
    let record = json!({ "$type": POST, "text": text, "createdAt": "2026-01-01T00:00:00Z" });
    let post = json!({ "repo": account.did, "collection": POST, "record": record });
    assert_eq!(json_of(call(&proxy.url, CREATE, account, &post)).await.0, 200);
}
