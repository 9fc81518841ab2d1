//! What each method logs and costs.

use serde_json::{Value, json};

use super::{ALICE, Server, note, three_ops};

fn batch(writes: Value) -> Value {
    json!({"repo": ALICE, "writes": writes})
}

#[tokio::test]
async fn each_of_the_five_methods_appends_its_ops_to_the_log() {
    let server = Server::start(None);
    let op = |kind: &str| {
        let kind = format!("com.atproto.repo.applyWrites#{kind}");
        json!({"$type": kind, "repo": ALICE, "collection": "a.b.c", "rkey": "k", "value": {"n": 1}})
    };
    let calls = [
        ("createRecord", note(ALICE)),
        ("putRecord", op("update")),
        ("deleteRecord", op("delete")),
        ("applyWrites", batch(["create", "update", "delete"].map(op).into())),
        ("uploadBlob", json!(1)),
    ];
    for (method, input) in calls {
        let (status, output) = server.write(&server.alice, method, &input).await;
        assert_eq!(status, 200, "{method}: {output}");
    }

    let log = server.log();
    let [put, delete] = [json!({"n": 1}), Value::Null]
        .map(|record| json!({"uri": "at://did:web:alice.test/a.b.c/k", "record": record}));
    assert_eq!(log[0]["record"], note(ALICE)["record"]);
    assert_eq!(log[1..6], [&put, &delete, &put, &put, &delete].map(Value::clone));
    let cid = "bafkreidlq2zhh7zu7tqz224aj37vup2xi6w2j2vcf4outqa6klo3pb23jm";
    assert_eq!(log[6..], [json!({"repo": ALICE, "cid": cid, "blob": "MQ=="})]);
}

#[tokio::test]
async fn only_what_was_written_is_charged_and_only_to_its_own_account() {
    let server = Server::start(Some(&three_ops(1)));
    let (alice, bobs) = (&*server.alice, note("did:web:bob.test"));
    let unwritten = [
        ("guess", "createRecord", note(ALICE), 401),
        (alice, "createRecord", bobs.clone(), 403),
        (alice, "putRecord", json!({"repo": ALICE}), 400),
        (alice, "applyWrites", batch(json!([{}, {}, {}])), 400),
        (alice, "applyWrites", batch(json!([])), 200),
    ];
    for (token, method, input, status) in unwritten {
        assert_eq!(server.write(token, method, &input).await.0, status, "{method} {input}");
    }
    assert!(server.log().is_empty());

    for status in [200, 200, 200, 429] {
        assert_eq!(server.write(alice, "createRecord", &note(ALICE)).await.0, status);
    }
    assert_eq!(server.write(&server.bob, "createRecord", &bobs).await.0, 200);
    assert_eq!(server.log().len(), 4);
}
