//! `init`, and `serve` with no file.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::json;

use super::*;
use crate::harness::program::{Process, SECRET};

/// A `pds.env` of the stock install, with `more` at its end.
pub fn pds_env(more: &str) -> String {
    format!(
        "PDS_HOSTNAME=pds.example\nPDS_JWT_SECRET={SECRET}\nPDS_ADMIN_PASSWORD={SECRET}\n\
         PDS_DATA_DIRECTORY=/pds\nPDS_BLOB_UPLOAD_LIMIT=314572800\nPDS_RATE_LIMITS_ENABLED=true\n\
         LOG_ENABLED=true\n{more}"
    )
}

/// The exit code, stdout and stderr.
pub fn init(env: &str) -> (i32, String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, env).unwrap();
    let output = Program::command().args(["init", "--pds-env"]).arg(file.path()).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!out.contains(SECRET) && !err.contains(SECRET));
    (output.status.code().unwrap(), out, err)
}

/// What it prints for the stock install, in `mode`, with a folder and a port that a test may use.
pub fn recommended(mode: &str) -> String {
    let (_, config, _) = init(&pds_env(""));
    let config = config.replace("mode = \"shadow\"", &format!("mode = \"{mode}\""));
    config.replace("/var/lib/didbot-meter", "state").replace(":3002", ":0")
}

fn as_json(config: &str) -> Value {
    serde_json::to_value(config.parse::<toml::Table>().unwrap()).unwrap()
}

fn report(config: &str) -> Value {
    check::run(&["check", "--json", "didbot.toml"], config).1.parse().unwrap()
}

#[test]
fn the_installers_settings_give_what_plain_init_prints() {
    assert_eq!(init(&pds_env("")).1, check::run(&["init"], "").1);
}

#[test]
fn the_config_has_that_pdss_port_and_sizes_and_passes_check_without_a_warning() {
    for (more, port, blob, import, blobs_burst) in [
        ("PDS_BLOB_UPLOAD_LIMIT=", 3000, json!("5 MiB"), json!("5 MiB"), "3 GB"),
        ("PDS_BLOB_UPLOAD_LIMIT=1000000000", 3000, json!("1000 MB"), json!("1000 MB"), "6000 MB"),
        (
            "PDS_PORT=3001\nPDS_BLOB_UPLOAD_LIMIT=1000\nPDS_MAX_REPO_IMPORT_SIZE=1000000001",
            3001,
            json!(1_000),
            json!(1_000_000_001),
            "3 GB",
        ),
    ] {
        let (_, text, _) = init(&pds_env(more));
        let config = as_json(&text);
        assert_eq!(config["proxy"]["upstream"], format!("http://127.0.0.1:{port}"));
        assert_eq!(config["limits"]["max_blob_bytes"], blob);
        assert_eq!(config["routes"]["importRepo"]["max_bytes"], import);
        assert_eq!(config["buckets"]["blobs"]["burst"], blobs_burst);
        assert_eq!(report(&text)["warnings"], json!([]), "{more}");
    }
    assert_eq!(report(&init(&pds_env("PDS_BLOB_UPLOAD_LIMIT=100000000000")).1)["ok"], true);
}

#[test]
fn the_relays_bucket_takes_most_of_what_the_relay_does_for_any_number_of_accounts() {
    for accounts in [1, 100, 1_000, 200_000] {
        let (_, config) = check::run(&["init", "--relay-accounts", &accounts.to_string()], "");
        let report = report(&config);
        assert_eq!(report["warnings"], json!([]), "{accounts}");
        for (span, limit) in [("inAnHour", 2_500 + accounts), ("inADay", 20_000 + 10 * accounts)] {
            let most = report["relay"]["allAccounts"][span].as_u64().unwrap();
            assert_eq!(report["relay"]["limit"][span], limit);
            assert!(
                most <= limit && (most > limit * 4 / 5 || accounts > 1_000),
                "{most} of {limit}"
            );
        }
    }
}

#[test]
fn check_says_how_soon_the_log_and_a_disk_can_fill() {
    let (_, report) =
        check::run(&["check", "didbot.toml", "--disk", "40GB"], &recommended("enforce"));
    for phrase in [
        "in 3.2 hours, or 2.8 hours if",
        "log with chosen record keys  4.7 GiB in an hour; 1 GiB takes 18.3 seconds",
        "fill a disk of 40.0 GB",
        "one account   blobs: 160.9 days; blobs and log: 4.7 days; with chosen record keys: 19.8 hours",
        "all accounts  blobs: 53.3 days; blobs and log: 16.7 hours;",
    ] {
        assert!(report.contains(phrase), "{phrase:?} is not in:\n{report}");
    }
}

#[test]
fn it_says_what_it_assumed_and_warns_of_what_would_go_wrong() {
    let given = "PDS_PORT=2583\nPDS_MAX_REPO_IMPORT_SIZE=9\nPDS_RATE_LIMIT_BYPASS_KEY=key\n";
    let said = |more: &str| {
        let (_, _, said) = init(&pds_env(more));
        Vec::from_iter(
            said.lines().filter(|line| !line.contains("--relay-accounts")).map(String::from),
        )
    };
    assert_eq!(said(given), [""; 0]);
    for (more, phrase) in [
        (format!("#{given}"), "assumed: PDS_PORT is 3000"),
        (format!("{given}PDS_BLOB_UPLOAD_LIMIT="), "assumed: PDS_BLOB_UPLOAD_LIMIT is 5 MiB"),
        (format!("{given}PDS_ENTRYWAY_URL=https://a.example"), "warning: PDS_ENTRYWAY_URL"),
        (format!("{given}PDS_INVITE_REQUIRED=false"), "warning: invite codes are off"),
        (format!("{given}export PDS_JWT_SECRET={SECRET}"), "warning: the line of PDS_JWT_SECRET"),
        (format!("{given}PDS_JWT_SECRET="), "warning: PDS_JWT_SECRET is not set"),
    ] {
        let said = said(&more);
        assert!(said.len() == 1 && said[0].starts_with(phrase), "{more}: {said:?}");
    }
}

#[tokio::test]
async fn serve_with_no_file_enforces_the_template_with_no_admin_listener() {
    let mut serve = Program::command();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--upstream", &stand_in(echo()).await]);
    serve.env("PDS_JWT_SECRET", SECRET).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut process = Process(serve.spawn().unwrap());
    let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let url = lines.next().unwrap().replace("listening on ", "");

    let (_, budget) = json_of(client().get(format!("{url}/xrpc/_budget"))).await;
    assert_ne!(budget["enforced"], false);
    assert_eq!(budget["buckets"]["relay"]["burst"], 1_500, "{budget}");
    process.terminate();
    assert_eq!(lines.next(), None);
}

#[test]
fn the_bypass_key_is_named_if_the_pds_has_one_and_asked_for_if_its_limits_are_on() {
    let seen = |more: &str| {
        let (_, config, warning) = init(&pds_env(more));
        (as_json(&config)["proxy"]["bypass_key_env"].is_string(), warning.contains("1,666"))
    };
    assert_eq!(seen(&format!("PDS_RATE_LIMIT_BYPASS_KEY={SECRET}")), (true, false));
    assert_eq!(seen(""), (false, true));
    assert_eq!(seen("PDS_RATE_LIMITS_ENABLED=false"), (false, false));
}

#[test]
fn a_bad_file_prints_no_config_and_an_error_that_names_the_cause() {
    let (code, config, error) = init(&pds_env(&format!("PDS_BLOB_UPLOAD_LIMIT={SECRET}")));
    assert_eq!((code, &*config), (1, ""));
    assert!(error.contains("PDS_BLOB_UPLOAD_LIMIT must be"), "{error}");
}
