//! The middleware and the `import` example before the reference PDS, with no meter and with the
//! PDS's own limits on: 5,000 points an hour, of which a create costs 3.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use didbot_pace::{PaceError, PaceMiddleware};
use futures_util::future::join_all;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next};
use serde_json::{Value, json};

use super::import::{Import, posts};
use crate::harness::{pds::Pds, program::Process};

const NOTE: &str = "com.example.note";

struct CountRefusals(AtomicUsize);

#[async_trait::async_trait]
impl Middleware for CountRefusals {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let response = next.run(request, extensions).await?;
        self.0.fetch_add((response.status() == 429).into(), Relaxed);
        Ok(response)
    }
}

pub fn stock_pds() -> Pds {
    Pds::start(&[("PDS_RATE_LIMITS_ENABLED", "true"), ("ACCOUNTS", "1")])
}

#[tokio::test]
#[ignore = "needs the reference PDS"]
async fn the_pacer_spends_a_pdss_whole_hour_and_is_never_refused() {
    let pds = stock_pds();
    let (account, refusals) = (&pds.accounts[0], Arc::new(CountRefusals(0.into())));
    let pace = PaceMiddleware::new().with_max_wait(Duration::from_mins(10));
    let client = ClientBuilder::new(reqwest::Client::new()).with(pace).with_arc(refusals.clone());
    let client = client.build();
    let is_written = async |method: &str, body: &Value| {
        let request = client.post(format!("{}/xrpc/com.atproto.repo.{method}", pds.url));
        let request = request.bearer_auth(&account.access_jwt).body(body.to_string());
        match request.header("content-type", "application/json").send().await {
            Ok(response) => response.error_for_status().map(|_| true).unwrap(),
            Err(Error::Middleware(error)) => {
                let wait = error.downcast::<PaceError>().unwrap().wait().unwrap();
                assert!((3_000..=3_602).contains(&wait.as_secs()), "{wait:?}");
                false
            }
            Err(error) => panic!("{error}"),
        }
    };
    let written = async |count, method, body| {
        let ended = join_all((0..count).map(|_| is_written(method, &body))).await;
        ended.into_iter().filter(|&is_written| is_written).count()
    };

    let create = json!({
        "$type": "com.atproto.repo.applyWrites#create", "collection": NOTE, "value": {"$type": NOTE},
    });
    let batch = json!({"repo": account.did, "writes": vec![create; 200]});
    // On a busy machine, the first answer may take longer than the pacer waits for it.
    assert_eq!(written(1, "applyWrites", batch.clone()).await, 1);
    assert_eq!(written(9, "applyWrites", batch).await, 7);
    let single = json!({"repo": account.did, "collection": NOTE, "record": {"$type": NOTE}});
    assert_eq!(written(90, "createRecord", single).await, 66);
    assert_eq!(refusals.0.load(Relaxed), 0);
}

#[tokio::test]
#[ignore = "needs the reference PDS"]
async fn the_import_names_the_line_whose_blob_is_missing_and_later_says_until_when_it_waits() {
    let pds = stock_pds();
    let cid = "bafkreibme22gw2h7y2h7tg2fhqotaqjucnbc24deqo72b6mkl2egezxhvy";
    let blob = json!({"$type": "blob", "ref": {"$link": cid}, "mimeType": "image/png", "size": 5});
    let text = format!("{}{}\n{}", posts(76), json!({"$type": NOTE, "image": blob}), posts(50));
    let import = Import::new(&pds.url, &pds.accounts[0].password, &text);
    let error = import.run(&[]).await.unwrap_err();
    assert!(error.contains("line 77") && error.contains("Could not find blob"), "{error}");

    std::fs::write(import.path("posts.jsonl"), posts(2_000)).unwrap();
    let mut command = import.command();
    let mut running =
        Process(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    let stderr = BufReader::new(running.0.stderr.take().unwrap());
    let said = tokio::task::spawn_blocking(|| stderr.lines().next().unwrap().unwrap());
    let said = tokio::time::timeout(Duration::from_mins(3), said).await.unwrap().unwrap();
    assert!(said.starts_with("waiting until 2") && said.ends_with("own rate limit"), "{said}");
}
