//! The cases: every kind of limit, refusal and header. None has a backoff, whose jitter is random.

use serde_json::{Value, json};

use super::script::{Answer, Case, Request};

const POST: &str = "app.bsky.feed.post";
const FOLLOW: &str = "app.bsky.graph.follow";
/// Long before any client's own clock, and the same moment as 1,000,000,000 in Unix seconds.
const OLD_DATE: &str = "Sun, 09 Sep 2001 01:46:40 GMT";
/// The same moment as 1,800,000,000 in Unix seconds.
const DATE: &str = "Fri, 15 Jan 2027 08:00:00 GMT";

pub fn all() -> Vec<Case> {
    [buckets(), windows(), routes(), refusals(), headers(), outcomes(), lifts(), bystanders()]
        .concat()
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

fn ietf(field: &str) -> Answer {
    Answer::new(200).with("ratelimit", field)
}

/// An answer that comes only long after every other.
fn never() -> Answer {
    Answer::new(200).after(1_000_000)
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
        Case::new("shared bucket: half of a full one goes at once, even for an exempt account")
            .budget(json!({"exempt": true, "buckets": {"relay": shared(20)}}))
            .send(post().times(12)),
        Case::new("shared bucket: each answer tells what is left")
            .budget(json!({"ops": bucket(9, 9), "buckets": {"relay": shared(2)}}))
            .send([("relay", 20, 1), ("ops", 9, 1), ("relay", 20, 0), ("relay", 20, 0)].map(
                |(name, limit, left)| post().answer(told(limit, left, 30).with("ratelimit-name", name)),
            )),
        Case::new("shared bucket: calls that the server holds are not piled up")
            .budget(json!({"holdMs": 30_000, "buckets": {"relay": shared(0)}}))
            .send(post().answer(told(20, 0, 30).with("ratelimit-name", "relay").after(3_000)).times(4)),
        Case::new("shared bucket: a refusal halves the rate, and each call raises it")
            .budget(json!({"buckets": {"relay": shared(2)}}))
            .send([post(), post().answer(refused_by("relay", 3_000))])
            .send(post().times(4)),
        Case::new("shared bucket: its refusals do not use up a request's resends")
            .budget(json!({"buckets": {"relay": shared(0)}}))
            .send([(0..9).fold(post(), |post, _| post.answer(refused_by("relay", 100_000)))]),
        Case::new("shared bucket: a long wait has the budget fetched again")
            .budget(json!({"buckets": {"relay": {"shared": true, "perHour": 6, "burst": 9, "remaining": 0}}}))
            .budget_from(100_000, json!({"buckets": {"relay": {"shared": true, "perHour": 6, "burst": 9, "remaining": 9}}}))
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
        Case::new("window: a server that holds needs no margin")
            .budget(json!({"holdMs": 20_000, "windows": {"one": {"limit": 1, "periodMs": 1000, "routes": ["createRecord"]}}}))
            .send(post().times(3)),
        Case::new("window of ops: the period is a hundredth longer").budget(daily(5)).send([
            posts(3),
            posts(2).at(1_000),
            posts(4).at(2_000),
            posts(6).at(2_000),
        ]),
        Case::new("window of bytes, and one of collections")
            .budget(json!({"windows": {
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
                    "bulk": {"path": "/v1/{project}/files/{*rest}", "ops": 2, "batch": "/a~1b/items", "maxBatchWrites": 3},
                    "image": {"method": "GET", "path": "/images/{id}.png", "countBytes": false},
                    "createRecord": {"path": "/records", "ops": 3, "batch": ""},
                },
            }))
            .send([items(3), items(0), items(4), Request::post("/records", "[1,2]"), post()])
            .send(["/images/7.png", "/images/7.gif"].map(Request::get)),
        Case::new("a budget fetched before the login is fetched again")
            .budget(json!({"ops": {"perHour": 3600, "burst": 5}}))
            .budget_from(50, json!({"ops": bucket(5, 0)}))
            .send([Request::post("/xrpc/com.atproto.server.createSession", ""), post().at(100)]),
        Case::new("an app's own routes are told only after the login")
            .budget(json!({"ops": {"perHour": 3600, "burst": 1}, "builtinRoutes": false}))
            .budget_from(50, json!({"ops": bucket(5, 0), "routes": {"add": {"path": "/notes", "ops": 2}}}))
            .send(Request::post("/login", "").times(3))
            .send([Request::post("/notes", "").at(100)]),
        Case::new("a server with no budget is asked again only once it names a limit")
            .budget_from(5_000, json!({"ops": bucket(5, 0)}))
            .send([0, 10_000, 20_000].map(|at| post().at(at)))
            .send([post().at(30_000).answer(told(5, 0, 0).with("ratelimit-name", "ops")), post().at(31_000)]),
        Case::new("an unlisted write costs an op, unless it is an XRPC method")
            .budget(json!({"ops": bucket(5, 0), "windows": {"posts": {"limit": 1, "periodMs": 9000, "routes": ["createRecord"]}}}))
            .send(["/notes", "/xrpc/a.b.c", "/xrpc/notes"].map(|path| Request::post(path, "")))
            .send([Request { method: "DELETE", ..Request::get("/notes") }, Request::get("/notes")]),
        Case::new("an unlisted write that is too large is left to the server")
            .budget(json!({"ops": bucket(5, 5), "limits": {"maxBodyBytes": 4}}))
            .send([Request::post("/notes", "12345")]),
        Case::new("unlisted writes may be free")
            .budget(json!({"ops": bucket(5, 0), "unlisted": "free"}))
            .send([post(), Request::post("/notes", "")]),
        Case::new("payers, and a route for any method")
            .budget(json!({"ops": bucket(5, 0), "routes": {
                "hook": {"path": "/hook", "payer": "nobody"},
                "login": {"path": "/login", "payer": "address"},
                "vote": {"path": "/vote", "payer": "account_or_address"},
                "all": {"method": "ANY", "path": "/all", "ops": 2},
                "put": {"method": "PUT", "path": "/all", "ops": 3},
            }}))
            .send(["/vote", "/hook", "/login"].map(|path| Request::post(path, "")))
            .send([Request::get("/all"), Request { method: "PUT", ..Request::get("/all") }]),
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
        Case::new("a refusal with no name: only its endpoint is paused")
            .budget(json!({"ops": bucket(10, 10)}))
            .send([
                post().answer(refused(500)),
                blob(1).at(100),
                post().at(100),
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
            after(50_000, refusal("ratelimit", "limit=3, remaining=0, reset=6")),
            after(60_000, refusal("ratelimit", r#""day";r=5;t=99, "minute";r=0;t=7"#)),
            after(70_000, refusal("retry-after", "60").with("age", 52)),
        ]),
        Case::new("what is not resent").send([
            after(0, Answer::new(503).with("retry-after", 1)),
            after(100, refusal("retry-after", "90000")),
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
        let writes =
            kinds.map(|kind| json!({"$type": format!("com.atproto.repo.applyWrites#{kind}")}));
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
                .map(|(request, n)| request.at(n * 100)),
        ),
        Case::new("headers: a limit that counts requests may hide one that counts points")
            .send([posts(9).answer(told(30, 29, 300))])
            .send(posts(9).at(100).answer(told(30, 28, 300).after(500)).times(4)),
        Case::new("headers: a limit of the budget whose name is hidden is known by its figures")
            .budget(json!({"ops": bucket(1_000, 1)}))
            .send([
                post().answer(told(1_000, 0, 1_000).with("ratelimit-policy", "1000;w=1000")),
                post().at(100),
            ]),
        Case::new("headers: the answer to a write is not cached, whatever our clock says")
            .send([post()
                .answer(told(5, 0, 9).with("date", OLD_DATE).with("cache-control", "max-age=60"))])
            .send([post().at(100)]),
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
        Case::new("headers: beside a budget, only a limit that the meter has not named counts")
            .budget(json!({"ops": bucket(10, 10)}))
            .send([
                post().answer(told(10, 0, 50).with("ratelimit-name", "ops")),
                post().at(100).answer(ietf(r#""ops";r=0;t=50"#)),
                post().at(200).answer(told(10, 0, 20)),
                post().at(300),
            ]),
        Case::new("headers: the field of each IETF draft").send(
            [
                ("/seven", ietf("limit=3, remaining=0, reset=1")),
                ("/eight", ietf(r#""a,b"; r=9; t=60, "c";r=0;t=2"#)),
                ("/twelve", ietf(r#""c";a=0;w=3"#)),
                (
                    "/policy",
                    ietf(r#""c";r=0"#).with("ratelimit-policy", r#""b";q=1;w=9, "c";q=5;w=4"#),
                ),
                (
                    "/rounded",
                    told(5, 0, 1_800_000_006).with("date", DATE).with("ratelimit-policy", "5;w=5"),
                ),
                (
                    "/bytes",
                    ietf("c;r=0;t=5").with("ratelimit-policy", r#"c;q=5;qu="content-bytes""#),
                ),
            ]
            .into_iter()
            .flat_map(|(path, answer)| {
                [Request::get(path).answer(answer), Request::get(path).at(100)]
            }),
        ),
        Case::new("headers: an answer from a cache tells nothing, nor does a reset after a day")
            .send(
                [
                    ("/aged", told(5, 0, 3600).with("age", 7200)),
                    (
                        "/dated",
                        told(5, 0, 3600).with("cache-control", "max-age=60").with("date", OLD_DATE),
                    ),
                    ("/fresh", told(5, 0, 3).with("age", 0)),
                    ("/monthly", told(5, 0, 2_000_000)),
                ]
                .into_iter()
                .flat_map(|(path, answer)| {
                    [Request::get(path).answer(answer), Request::get(path).at(100)]
                }),
            ),
        Case::new("headers: a call that is never answered holds others only until the reset")
            .send([read(1).answer(told(2, 1, 1)), read(2).at(100).answer(never()), read(3).at(200)])
            .send([read(4).at(1_020).answer(never()), read(5).at(1_030)]),
        Case::new("headers: two calls that are never answered are given up on")
            .send([read(1).answer(told(2, 2, 1))])
            .send(read(2).at(100).answer(never()).times(2))
            .send([read(3).at(200)]),
        Case::new("after a refusal, a call that is never answered holds the next for five seconds")
            .send([
                read(1).answer(refused(1_000)).answer(never()),
                read(2).at(100),
                read(3).at(100),
            ]),
    ]
}

/// Limits that count only some outcomes, or are closed.
fn outcomes() -> Vec<Case> {
    let window = |counts| json!({"windows": {"tries": {"limit": 2, "periodMs": 60_000, "routes": ["createRecord"], "counts": counts}}});
    let answered = |status| post().answer(Answer::new(status));
    let closed = json!({"ops": {"perHour": 3600, "burst": 0, "remaining": 0}});
    vec![
        Case::new("counts: only failures")
            .budget(window("failures"))
            .send([200, 200, 503, 401, 200, 400, 200].map(answered)),
        Case::new("counts: only successes")
            .budget(window("successes"))
            .send([400, 404, 200, 401, 503, 200].map(answered)),
        Case::new("counts: a shared bucket gives a failure back")
            .budget(json!({"buckets": {"relay": {"shared": true, "perHour": 360, "burst": 1, "remaining": 1}}}))
            .send([400, 200, 200].map(answered)),
        Case::new("closed: a call fails at once, until the limit is open again")
            .budget(closed.clone())
            .budget_from(5_000, json!({"ops": bucket(5, 5)}))
            .send([post(), Request::get("/xrpc/a.b.c"), post().at(9_000)]),
        Case::new("closed: a 403 is not resent, and has the budget fetched again")
            .budget(json!({"ops": bucket(5, 5)}))
            .budget_from(1_000, closed)
            .send([post().at(0), post().at(2_000).answer(Answer::new(403).with("ratelimit-name", "ops"))])
            .send([post().at(3_000)]),
    ]
}

/// The operator changes a limit while requests wait for it.
fn lifts() -> Vec<Case> {
    let hourly =
        |remaining: u64| json!({"ops": {"perHour": 1, "burst": 5, "remaining": remaining}});
    let lines = |limit: u64| {
        json!({
            "routes": {"send": {"path": "/channels/{channel}"}},
            "windows": {"lines": {"limit": limit, "periodMs": 3_600_000, "scope": "channel", "routes": ["send"]}},
        })
    };
    let line = || Request::post("/channels/a", "");
    vec![
        Case::new("lifted: a wait of an hour ends within a minute")
            .budget(hourly(0))
            .budget_from(5_000, json!({"exempt": true}))
            .send(post().times(2)),
        Case::new("lifted: so does a refusal's wait")
            .budget(hourly(1))
            .budget_from(5_000, hourly(5))
            .send([post().answer(refused_by("ops", 3_600_000))]),
        Case::new("lifted: so does the wait for a scope's window")
            .budget(lines(1))
            .budget_from(5_000, lines(9))
            .send([line().answer(refused_by("lines", 3_600_000)), line()]),
        Case::new("lifted: a queue of short waits learns of it too")
            .budget(json!({"ops": {"perHour": 144, "burst": 5, "remaining": 0}}))
            .budget_from(5_000, json!({"ops": bucket(5, 5)}))
            .send(post().times(5)),
        Case::new("not lifted: fetching the budget again loses no part of a token")
            .budget(json!({"ops": {"perHour": 24, "burst": 5, "remaining": 0}}))
            .send([post()]),
        Case::new("lifted: a call is too large only for a fresh budget")
            .budget(json!({"limits": {"maxBatchWrites": 2}}))
            .budget_from(5_000, json!({"limits": {"maxBatchWrites": 3}}))
            .send([post(), posts(3).at(9_000), posts(4).at(20_000)]),
    ]
}

/// What one request meets must not hold back another, or have a write sent twice.
fn bystanders() -> Vec<Case> {
    let xrpc = |method: &str| Request::post(&format!("/xrpc/com.atproto.{method}"), "{}");
    let login = |body: &str| Request::post("/xrpc/com.atproto.server.createSession", body);
    let others = || [xrpc("server.refreshSession"), xrpc("identity.updateHandle"), post()];
    vec![
        Case::new("a write is not resent if the request that its redirect caused is refused").send([
            Request::post("/items", "{}").answer(refused(60_000).redirected()),
            Request::post("/items", "{}").at(100).answer(told(5, 0, 60).redirected()),
            Request::post("/items", "{}").at(200),
            Request::get("/items").at(200).answer(refused(1_000).redirected()),
        ]),
        Case::new("a PDS's refusal holds only its own method")
            .send([xrpc("identity.updateHandle").answer(refused(300_000))])
            .send(others().map(|request| request.at(100))),
        Case::new("so it does behind a meter that charges that method")
            .budget(json!({"ops": bucket(9, 9), "routes": {"handle": {"path": "/xrpc/com.atproto.identity.updateHandle"}}}))
            .send([xrpc("identity.updateHandle").answer(refused(300_000))])
            .send(others().map(|request| request.at(100))),
        Case::new("paths are one endpoint only if they differ in ids")
            .send(["/v1/a/1", "/xrpc/a.b.getV2", "/s3/3kq7xa2b"].map(|path| Request::get(path).answer(refused(9_000))))
            .send(["/v1/a/2", "/v2/a/1", "/xrpc/a.b.listV2", "/s3/3kq7xa2c", "/ec2/3kq7xa2b"].map(|path| Request::get(path).at(100))),
        Case::new("one account's logins hold no other's")
            .send([login(r#"{"identifier": "alice"}"#).answer(told(30, 0, 300))])
            .send([login("username=carol&password=a").answer(refused(9_000))])
            .send(
                [r#"{"identifier": "alice"}"#, r#"{"identifier": "bob"}"#, "username=carol", "username=dan"]
                    .map(|body| login(body).at(100)),
            ),
        // The tokens' payloads are {"iss":"x","n":1} and {"iss":"x","n":2}.
        Case::new("an issuer that is no DID names no account")
            .send([post().by("e30.eyJpc3MiOiJ4IiwibiI6MX0.x").answer(told(30, 0, 9))])
            .send([post().by("e30.eyJpc3MiOiJ4IiwibiI6Mn0.x").at(100)]),
        // The tokens' payloads are {"sub":"a"}, {"sub":"b"} and {"sub":"a","n":2}.
        Case::new("one account's limit holds no other's, but holds its next token")
            .send([post().by("e30.eyJzdWIiOiJhIn0.x").answer(told(30, 0, 9))])
            .send([post().by("e30.eyJzdWIiOiJiIn0.x").at(100), post().by("opaque").at(100)])
            .send([post().by("e30.eyJzdWIiOiJhIiwibiI6Mn0.x").at(100)]),
    ]
}
