//! `init --pds-env`.

use std::fs;

use serde_json::json;

use super::*;
use crate::harness::program::SECRET;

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
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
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

#[test]
fn the_config_has_that_pdss_port_and_sizes_and_passes_check_without_a_warning() {
    for (more, port, blob, import, burst) in [
        ("", 3000, json!("300 MiB"), json!("300 MiB"), json!("608 MiB")),
        ("PDS_BLOB_UPLOAD_LIMIT=", 3000, json!("5 MiB"), json!("5 MiB"), json!("64 MiB")),
        (
            "PDS_PORT=3001\nPDS_BLOB_UPLOAD_LIMIT=1000\nPDS_MAX_REPO_IMPORT_SIZE=1000000000",
            3001,
            json!(1_000),
            json!(1_000_000_000),
            json!(1_008_388_608),
        ),
    ] {
        let (_, text, _) = init(&pds_env(more));
        let config = as_json(&text);
        assert_eq!(config["proxy"]["upstream"], format!("http://127.0.0.1:{port}"));
        assert_eq!(config["limits"]["max_blob_bytes"], blob);
        assert_eq!(config["routes"]["importRepo"]["max_bytes"], import);
        assert_eq!(config["writes"]["bytes_burst"], burst);
        assert_eq!(config["meter"]["mode"], "shadow");

        let (code, report) = check::run(&["check", "--json", "didbot.toml"], &text);
        assert_eq!((code, &report.parse::<Value>().unwrap()["warnings"]), (0, &json!([])));
    }
}

#[test]
fn it_meters_the_routes_of_plain_init_and_plans_the_same_log() {
    let (fitted, plain) = (as_json(&init(&pds_env("")).1), as_json(&stock_config("")));
    let paths = |config: &Value| {
        let routes = config["routes"].as_object().unwrap().values();
        Vec::from_iter(routes.map(|route| (route["path"].clone(), route["ops"].clone())))
    };
    assert_eq!((paths(&fitted), &fitted["capacity"]), (paths(&plain), &plain["capacity"]));
}

#[test]
fn check_says_in_hours_how_soon_one_account_can_bring_the_log_to_its_checkpoint() {
    let (_, report) = check::run(&["check", "didbot.toml"], &recommended("enforce"));
    assert!(report.contains("in 3.2 hours, or 2.8 hours if"), "{report}");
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
