//! The cases: every kind of limit, refusal and header. None has a backoff, whose jitter is random.

use serde_json::{Value, json};

use super::script::{Answer, Case, Request};

const POST: &str = "app.bsky.feed.post";
const FOLLOW: &str = "app.bsky.graph.follow";
/// The same moment as 1,800,000,000 in Unix seconds.
const DATE: &str = "Fri, 15 Jan 2027 08:00:00 GMT";

pub fn all() -> Vec<Case> {
    [buckets(), windows(), routes(), refusals(), headers()].concat()
}

fn create(collection: &str) -> Request {
    Request::repo("createRecord", json!({"collection": collection}))
}

fn post() -> Request {
    create(POST)
}

fn posts(count: usize) -> Request {
    Request::batch(&vec!["a.b.c"; count])
}

fn blob(bytes: usize) -> Request {
    Request::repo("uploadBlob", "x".repeat(bytes))
}

/// A bucket that refills by one a second.
fn bucket(burst: u64, remaining: u64) -> Value {
    json!({"perHour": 3600, "burst": burst, "remaining": remaining})
}

fn refused(millis: u64) -> Answer {
    Answer::new(429).with("retry-after-ms", millis)
}

fn refused_by(limit: &str, millis: u64) -> Answer {
    refused(millis).with("ratelimit-name", limit)
}

fn told(limit: u64, remaining: u64, reset: u64) -> Answer {
    let answer = Answer::new(200).with("ratelimit-limit", limit);
    answer.with("ratelimit-remaining", remaining).with("ratelimit-reset", reset)
}

fn buckets() -> Vec<Case> {
    let follows =
        json!({"collections": ["app.bsky.graph.*"], "perDay": 8640, "burst": 3, "remaining": 1});
    let shared = |remaining: u64| json!({"unit": "calls", "shared": true, "perHour": 1800, "burst": 20, "remaining": remaining});
    vec![
        Case::new("ops: calls go in order, whatever their size")
            .budget(json!({"ops": bucket(5, 3)}))
            .send([posts(2), posts(5), post(), posts(0), posts(6), Request::get("/xrpc/a.b.c")]),
        Case::new("ops: a full bucket refills from one margin after the call")
            .budget(json!({"ops": {"perHour": 25_200, "burst": 3}}))
            .send(post().times(6))
            .send(post().at(5_000).times(4)),
        Case::new("bytes: a body costs its length in UTF-8, within the size limits")
            .budget(json!({
                "bytes": bucket(30, 10),
                "limits": {"maxBatchWrites": 2, "maxBodyBytes": 25, "maxBlobBytes": 40},
            }))
            .send([blob(8), Request::repo("uploadBlob", "éé€"), blob(28), blob(31), post()])
            .send([Request::repo("applyWrites", r#"{"writes":[1,2,3]}"#)]),
        Case::new("calls: a bucket and a cap on calls in flight")
            .budget(json!({"calls": {"perSecond": 2, "burst": 4, "inFlight": 2}}))
            .send([post().answer(Answer::new(200).after(300))])
            .send(post().times(5)),
        Case::new("named bucket: only its collections wait for it")
            .budget(json!({"ops": bucket(100, 100), "buckets": {"follows": follows}}))
            .send([create(FOLLOW), create("APP.bsky.graph.block"), post()])
            .send([Request::batch(&[FOLLOW, POST, FOLLOW]), Request::batch(&[FOLLOW; 4]), posts(3)]),
        Case::new("named bucket: bytes of some routes")
            .budget(json!({"buckets": {"blobs": {
                "unit": "bytes", "routes": ["uploadBlob"], "perHour": 36_000, "burst": 20,
            }}}))
            .send([blob(15), blob(15), post(), blob(21)]),
        Case::new("shared bucket: half of what remains goes at once, even for an exempt account")
            .budget(json!({"exempt": true, "buckets": {"relay": shared(6)}}))
            .send(post().times(6)),
        Case::new("shared bucket: a refusal halves the rate, and each call raises it")
            .budget(json!({"buckets": {"relay": shared(2)}}))
            .send([post(), post().answer(refused_by("relay", 3_000))])
            .send(post().times(4)),
        Case::new("shared bucket: its refusals do not use up a request's resends")
            .budget(json!({"buckets": {"relay": shared(2)}}))
            .send([(0..9).fold(post(), |post, _| post.answer(refused_by("relay", 100_000)))]),
        Case::new("shared bucket: a long wait has the budget fetched again")
            .budget(json!({"buckets": {"relay": {"shared": true, "perHour": 6, "burst": 9, "remaining": 0}}}))
            .budget_from(100_000, json!({"buckets": {"relay": {"shared": true, "perHour": 6, "burst": 9, "remaining": 3}}}))
            .send(post().times(2)),
        Case::new("shadow mode: nothing waits")
            .budget(json!({"enforced": false, "ops": bucket(2, 0), "buckets": {"relay": shared(0)}}))
            .send([posts(3), post(), post()]),
        Case::new("exempt: only sizes bind")
            .budget(json!({"exempt": true, "ops": bucket(2, 0), "limits": {"maxBatchWrites": 3}}))
            .send([posts(3), posts(4), post()]),
        Case { max_wait_ms: Some(2_500), ..Case::new("a bound on the wait") }
            .budget(json!({"ops": bucket(5, 0)}))
            .send([post(), posts(3), post(), post()]),
    ]
}

fn windows() -> Vec<Case> {
    let daily = |remaining: u64| {
        json!({"windows": {"daily": {
            "unit": "ops", "limit": 5, "periodMs": 600_000, "remaining": remaining,
            "routes": ["putRecord"], "everyRoute": true,
        }}})
    };
    vec![
        Case::new("window of calls, with weights")
            .budget(json!({"windows": {"events": {
                "limit": 4, "periodMs": 1000, "routes": ["createRecord", "applyWrites"],
                "weights": {"applyWrites": 3},
            }}}))
            .send([
                post(),
                posts(9),
                post().at(500),
                posts(1).at(500),
                post().at(500),
                blob(1).at(500),
            ]),
        Case::new("window of ops: the period is a hundredth longer").budget(daily(5)).send([
            posts(3),
            posts(2).at(1_000),
            posts(4).at(2_000),
            posts(6).at(2_000),
        ]),
        Case::new("window of bytes, and one of collections")
            .budget(json!({"moreWindows": {
                "stored": {"unit": "bytes", "limit": 100, "periodMs": 10_000},
                "follows": {"collections": [FOLLOW], "limit": 1, "periodMs": 2000},
            }}))
            .send([create(FOLLOW), create(FOLLOW), blob(20), blob(30).at(3_000)]),
        Case::new("window: what was spent before counts until the budget says otherwise")
            .budget(daily(1))
            .budget_from(100_000, daily(3))
            .send([post(), posts(2), post()]),
        Case::new("window: after its refusal, calls are spaced evenly")
            .budget(daily(5))
            .budget_from(1_000, daily(0))
            .send([
                post().answer(refused_by("daily", 5_000).after(1_500)),
                posts(2).at(2_000),
                post().at(2_000),
            ]),
    ]
}

fn routes() -> Vec<Case> {
    let line = |channel| Request::post(&format!("/channels/{channel}/lines"), "");
    let items =
        |count| Request::post("/v1/p/files/a/b.txt", json!({"a/b": {"items": vec![0; count]}}));
    vec![
        Case::new("scopes: each value is counted apart")
            .budget(json!({
                "routes": {"send": {"path": "/channels/{channel}/lines", "ops": 0}},
                "windows": {"lines": {"limit": 2, "periodMs": 1000, "scope": "channel", "routes": ["send"]}},
                "buckets": {"slow": {"unit": "calls", "scope": "channel", "perHour": 720, "burst": 3}},
            }))
            .send(["a", "%61", "a", "b", "a", "b", "A"].map(line))
            .send(post().times(4)),
        Case::new("scopes: calls in flight")
            .budget(json!({
                "routes": {"send": {"path": "/channels/{channel}/lines"}},
                "calls": {"inFlight": 1, "scope": "channel"},
            }))
            .send(["a", "a", "b"].map(line))
            .send(post().times(2)),
        Case { budget_path: Some("/v1/usage"), ..Case::new("declared routes: a pattern and a batch pointer") }
            .budget(json!({
                "ops": bucket(20, 0),
                "builtinRoutes": false,
                "routes": {
                    "bulk": {"pattern": "/v1/{project}/files/{*rest}", "ops": 2, "batch": "/a~1b/items", "maxBatchWrites": 3},
                    "image": {"method": "GET", "pattern": "/images/{id}.png", "countBytes": false},
                },
                "moreRoutes": {"createRecord": {"path": "/records", "ops": 3, "batch": ""}},
            }))
            .send([items(3), items(0), items(4), Request::post("/records", "[1,2]"), post()])
            .send(["/images/7.png", "/images/7.gif"].map(Request::get)),
        Case::new("a budget fetched before the login is fetched again")
            .budget(json!({"ops": {"perHour": 3600, "burst": 5}}))
            .budget_from(50, json!({"ops": bucket(5, 0)}))
            .send([Request::post("/xrpc/com.atproto.server.createSession", ""), post().at(100)]),
        Case::new("a server that gains a budget is asked for it within an hour")
            .budget_from(48_000_000, json!({"ops": bucket(5, 0)}))
            .send((0..14).map(|hour| post().at(hour * 3_700_000))),
    ]
}

fn refusals() -> Vec<Case> {
    let after = |at, answer| post().at(at).answer(answer);
    let refusal = |name, value| Answer::new(429).with(name, value).with("date", DATE);
    vec![
        Case::new("a named refusal: that bucket resumes at its rate, in order")
            .budget(json!({"ops": bucket(10, 10)}))
            .send([
                posts(2).answer(refused_by("ops", 2_000)),
                post().answer(refused_by("ops", 1_000)),
            ])
            .send([post().at(100), Request::get("/xrpc/a.b.c").at(100)]),
        Case::new("a refusal has the budget fetched again")
            .budget(json!({"ops": bucket(10, 10)}))
            .budget_from(1_000, json!({"ops": {"perHour": 1800, "burst": 10, "remaining": 0}}))
            .send([after(0, Answer::new(200)), after(2_000, refused_by("ops", 2_000))])
            .send(post().at(2_100).times(2)),
        Case::new("a refusal with no name: all that the call spends is paused")
            .budget(json!({"ops": bucket(10, 10)}))
            .send([
                post().answer(refused(500)),
                blob(1).at(100),
                Request::get("/xrpc/a.b.c").at(100),
            ]),
        Case::new("no budget: refused requests go one at a time, then more and more")
            .send(post().answer(refused(1_000)).times(3))
            .send(Request::repo("deleteRecord", "{}").at(500).times(7)),
        Case::new("no budget: a second refusal keeps the order")
            .send([post().answer(refused(500)).answer(refused(700)), post().answer(refused(500))]),
        Case::new("each way to tell a wait").send([
            after(0, refusal("retry-after", "1.5")),
            after(10_000, refusal("retry-after", "Fri, 15 Jan 2027 08:00:04 GMT")),
            after(20_000, refusal("ratelimit-reset", "3")),
            after(30_000, refusal("ratelimit-reset", "1800000002")),
            after(40_000, refusal("x-ratelimit-reset", "1800000002500")),
        ]),
        Case::new("what is not resent").send([
            after(0, Answer::new(503).with("retry-after", 1)),
            after(100, refusal("retry-after", "86401")),
            post().at(200),
        ]),
        Case { max_wait_ms: Some(5_000), ..Case::new("a refusal whose wait is over the bound") }
            .send([after(0, refused(8_000)), post().at(1_000), post().at(4_000)]),
    ]
}

fn headers() -> Vec<Case> {
    let read = |id: u64| Request::get(&format!("/items/{id}"));
    let pds = |remaining| told(14, remaining, 1_800_000_060).with("date", DATE);
    let writes = |kinds: [&str; 2]| {
        let writes = kinds.map(|it| json!({"$type": format!("com.atproto.repo.applyWrites#{it}")}));
        Request::repo("applyWrites", json!({"writes": writes}))
    };
    vec![
        Case::new("headers: ten points go before the first answer")
            .send(post().answer(Answer::new(200).after(200)).times(5))
            .send(post().at(1_000).times(5)),
        Case::new("headers: a first answer is awaited for five seconds")
            .send(post().answer(Answer::new(200).after(8_000)).times(4)),
        Case::new("headers: a PDS's points, until its reset")
            .send([11, 8, 5, 2].map(|remaining| post().answer(pds(remaining))))
            .send([
                writes(["delete", "delete"]).at(100).answer(pds(0)),
                writes(["create", "update"]).at(100),
            ])
            .send([blob(1).at(200)]),
        Case::new("headers: a limit that counts requests").send(
            [3, 2, 1, 0, 3]
                .map(|left| post().answer(told(4, left, 30)))
                .into_iter()
                .zip(0..)
                .map(|(it, n)| it.at(n * 100)),
        ),
        Case::new("headers: of answers that overlap, the lowest counts")
            .send([read(1).answer(told(5, 1, 9).after(50)), read(2).answer(told(5, 0, 9))])
            .send([read(3).at(100), Request::get("/other").at(100)]),
        Case::new("headers: a reset that moves is a bucket's")
            .send((0..3).map(|n| read(n).at(n * 100).answer(told(3, 2 - n, 10 + 10 * n))))
            .send([read(3).at(300)]),
        Case::new("headers: a late answer does not move the reset")
            .send([
                read(0).answer(told(2, 1, 60)),
                read(1).at(100).answer(told(2, 0, 60).after(8_000)),
            ])
            .send([read(2).at(9_000)]),
        Case::new("headers: beside a budget, only another server's limit counts")
            .budget(json!({"ops": bucket(10, 10)}))
            .send([
                post().answer(told(10, 0, 50)),
                post().at(100).answer(told(5000, 2, 20)),
                post().at(200),
            ]),
    ]
}
