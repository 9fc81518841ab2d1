//! What real AT Protocol clients make of a refusal.

use std::{env, process::Command};

use serde_json::{Value, json};

use super::{ALICE, Server, three_ops};
use crate::harness::pds::{json_printed_by, node_script};

impl Server {
    /// Runs a client as alice, and gives the JSON that it printed.
    fn run(&self, mut client: Command) -> Value {
        json_printed_by(client.envs([
            ("SERVER", &*self.url),
            ("DID", ALICE),
            ("TOKEN", &self.alice),
        ]))
    }
}

fn assert_raises(client: Command, class: &str) {
    let server = Server::start(Some(&three_ops(1)));
    let seen = server.run(client);
    let wait = &seen["retryAfter"];
    assert!((3_000.0..=3_600.0).contains(&wait.as_f64().unwrap()), "{seen}");
    let expected =
        json!({"admitted": 3, "class": class, "error": "RateLimitExceeded", "retryAfter": wait});
    assert_eq!(seen, expected);
    assert_eq!(server.log().len(), 3);
}

#[test]
#[ignore = "needs node and the PDS's packages"]
fn atproto_api_raises_its_typed_error() {
    assert_raises(node_script("server-api.mjs"), "XRPCError");
}

#[test]
#[ignore = "needs python with tests/clients/requirements.txt"]
fn python_atproto_raises_its_typed_error() {
    let python = env::var_os("DIDBOT_PYTHON").expect("DIDBOT_PYTHON names a python with atproto");
    let mut client = Command::new(python);
    client.arg("clients/server_atproto.py");
    assert_raises(client, "RateLimitExceededError");
}

#[test]
#[ignore = "needs node and the PDS's packages, and waits in real time"]
fn atproto_lex_waits_and_then_succeeds() {
    let server = Server::start(Some(&three_ops(1_200)));
    let seen = server.run(node_script("server-lex.mjs"));
    let statuses = seen.as_array().unwrap();
    assert_eq!(statuses[statuses.len() - 2..], [429, 200]);
    assert_eq!(server.log().len(), statuses.len() - 1);
}
