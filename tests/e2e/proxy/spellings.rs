//! No way round: each way to spell a write that the real PDS takes is paid for, or stopped.

use serde_json::json;

use super::*;
use crate::harness::pds::{Pds, PdsAccount};

const ACTIVATE: &str = "/xrpc/com.atproto.server.activateAccount";
const COLLECTION: &str = "com.example.note";

/// A write, in parts that a spelling changes.
struct Write {
    line: String,
    headers: String,
    /// The body as the PDS parses it, and as it is sent if that differs.
    plain: Vec<u8>,
    sent: Option<Vec<u8>>,
    ops: u64,
    records: usize,
}

impl Write {
    fn new(path: &str, account: &PdsAccount, body: &str, ops: u64, records: usize) -> Self {
        let token = &account.access_jwt;
        let headers =
            format!("authorization: Bearer {token}\r\ncontent-type: application/json\r\n");
        Self {
            line: format!("POST {path} HTTP/1.1"),
            headers,
            plain: body.into(),
            sent: None,
            ops,
            records,
        }
    }

    fn line(self, from: &str, to: &str) -> Self {
        Self { line: self.line.replacen(from, to, 1), ..self }
    }

    fn headers(self, from: &str, to: &str) -> Self {
        Self { headers: self.headers.replacen(from, to, 1), ..self }
    }

    fn header(self, header: &str) -> Self {
        Self { headers: format!("{}{header}\r\n", self.headers), ..self }
    }

    fn body(self, from: &str, to: &str) -> Self {
        Self { plain: str::from_utf8(&self.plain).unwrap().replacen(from, to, 1).into(), ..self }
    }

    fn encoded(self, encodings: &str) -> Self {
        let sent =
            encodings.split(", ").fold(self.plain.clone(), |body, name| wire::encode(name, &body));
        Self { sent: Some(sent), ..self.header(&format!("content-encoding: {encodings}")) }
    }

    async fn send(&self, url: &str) -> Option<u16> {
        let body = self.sent.as_ref().unwrap_or(&self.plain);
        let (framing, end) = match self.headers.contains("chunked") {
            true => (format!("\r\n{:x}\r\n", body.len()), "\r\n0\r\n\r\n"),
            false => (format!("content-length: {}\r\n\r\n", body.len()), ""),
        };
        let head = format!("{}\r\nhost: localhost\r\n{}{framing}", self.line, self.headers);
        wire::status(wire::send(url, &[head.as_bytes(), body, end.as_bytes()]).await).await
    }
}

fn spellings(account: &PdsAccount, other: &PdsAccount) -> Vec<(&'static str, Write)> {
    let record = json!({ "$type": COLLECTION, "text": "a".repeat(2_000) });
    let single = json!({ "repo": account.did, "collection": COLLECTION, "record": record });
    let create = json!({ "$type": "com.atproto.repo.applyWrites#create", "collection": COLLECTION, "value": record });
    let three = json!({ "repo": account.did, "writes": [create, create, create] });

    let one = || Write::new(CREATE, account, &single.to_string(), 1, 1);
    let batch = || Write::new(APPLY, account, &three.to_string(), 3, 3);
    let blob = || {
        Write::new(UPLOAD, account, &"b".repeat(50_000), 1, 0)
            .headers("application/json", "text/plain")
    };
    let activate = || Write::new(ACTIVATE, account, "", 3, 0);
    let utf16 = three.to_string().encode_utf16().flat_map(u16::to_le_bytes).collect();
    let members = [&[b'b'; 1][..], &[b'b'; 49_999]].map(|part| wire::encode("gzip", part)).concat();
    let second_token = format!("authorization: Bearer {}", other.access_jwt);
    let decoy = r#"{"writes":[],"#;

    vec![
        ("plain", one()),
        ("upper case", one().line(CREATE, &CREATE.to_uppercase())),
        ("trailing slash", one().line(" HTTP", "/ HTTP")),
        ("query", one().line(" HTTP", "?a=/b HTTP")),
        ("fragment", one().line(" HTTP", "#/a HTTP")),
        ("absolute form", one().line("/xrpc", "http://localhost/xrpc")),
        ("backslash", one().line("/xrpc/", "/xrpc\\").line(" HTTP", "# HTTP")),
        ("trailing backslash", one().line(" HTTP", "\\# HTTP")),
        ("backslash in absolute form", one().line("/xrpc/", "http://localhost/xrpc\\")),
        ("HTTP/1.0", one().line("1.1", "1.0")),
        ("chunked", batch().header("transfer-encoding: chunked")),
        ("chunked after gzip", one().header("transfer-encoding: gzip, chunked")),
        ("expect", one().header("expect: 100-continue")),
        ("stray upgrade", one().header("upgrade: websocket")),
        ("gzip", batch().encoded("gzip")),
        ("deflate", one().encoded("DEFLATE")),
        ("brotli", blob().encoded("br")),
        ("x-gzip", blob().encoded("x-gzip")),
        ("gzip members", Write { sent: Some(members), ..blob().encoded("gzip") }),
        ("stacked encodings", blob().encoded("gzip, br")),
        ("identity and gzip", blob().encoded("identity, gzip")),
        ("UTF-16", Write { plain: utf16, ..batch().headers("json", "json; charset=utf-16le") }),
        (
            "UTF-7",
            batch()
                .headers("json", "json; charset=utf-7")
                .body("\"writes", "\"writes\":[],\"+AHc-rites"),
        ),
        ("two content types", batch().header("content-type: application/json; charset=utf-16le")),
        ("BOM", batch().body("{", "\u{feff}{")),
        ("writes twice", batch().body("{", decoy)),
        ("escaped writes", batch().body("\"writes", r#""\u0077rites"#)),
        (
            "no writes",
            Write::new(
                APPLY,
                account,
                &json!({"repo": account.did, "writes": []}).to_string(),
                1,
                0,
            ),
        ),
        ("handle as repo", one().body(&account.did, &account.handle)),
        ("two tokens", one().header(&second_token)),
        ("token named as a hop", one().header("connection: authorization")),
        ("encoding named as a hop", batch().encoded("gzip").header("connection: content-encoding")),
        ("scheme in another case", one().headers("Bearer", "bEARER")),
        ("padded signature", one().headers("\r\n", "=\r\n")),
        ("another route", activate()),
        (
            "another route in upper case",
            activate().line(ACTIVATE, &format!("{}/", ACTIVATE.to_uppercase())),
        ),
        (
            "another route after a host",
            activate().line("/xrpc", "//a@b/xrpc").line(" HTTP", "# HTTP"),
        ),
        ("another route in absolute form", activate().line("/xrpc", "http://localhost/xrpc")),
    ]
}

async fn records(pds: &Pds, account: &PdsAccount) -> usize {
    let query = format!("repo={}&collection={COLLECTION}&limit=100", account.did);
    let (_, list) =
        json_of(client().get(format!("{}/xrpc/com.atproto.repo.listRecords?{query}", pds.url)))
            .await;
    list["records"].as_array().unwrap().len()
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn every_spelling_that_the_pds_takes_is_paid_for_in_full_or_does_not_land() {
    let (pds, proxy) = Pds::behind_proxy(&frozen(99, ""), &[("ACCOUNTS", "3")]);
    let [direct, broke, paying] = &pds.accounts[..] else { panic!() };

    let mut landed = 0;
    for (name, write) in spellings(direct, paying) {
        assert_eq!(write.send(&pds.url).await, Some(200), "{name}, sent straight to the PDS");
        landed += write.records;
        assert_eq!(records(&pds, direct).await, landed, "{name}");
    }

    // The PDS answers these with 400, which is not refunded.
    for _ in 0..99 {
        Write::new(CREATE, broke, "{}", 1, 0).send(&proxy.url).await;
    }
    assert_eq!(spent(&proxy, &broke.did).await.0, 99);
    for (name, write) in spellings(broke, paying) {
        let status = write.send(&proxy.url).await.unwrap();
        assert!([400, 401, 404, 415, 429].contains(&status), "{name} got {status} with no budget");
    }
    assert_eq!(records(&pds, broke).await, 0);

    let (mut landed, mut stopped) = (0, Vec::new());
    for (name, write) in spellings(paying, broke) {
        let (ops, bytes) = spent(&proxy, &paying.did).await;
        if write.send(&proxy.url).await == Some(200) {
            let paid = (ops + write.ops, bytes + write.plain.len() as u64);
            assert_eq!(spent(&proxy, &paying.did).await, paid, "{name}");
            landed += write.records;
        } else {
            stopped.push(name);
        }
        assert_eq!(records(&pds, paying).await, landed, "{name}");
    }
    let expected = "backslash, trailing backslash, backslash in absolute form, stacked encodings, \
        identity and gzip, UTF-16, UTF-7, two content types, writes twice, token named as a hop, \
        encoding named as a hop, padded signature, another route after a host";
    assert_eq!(stopped.join(", "), expected);
}
