//! Runs the reference PDS from `$DIDBOT_PDS`, the folder that `tests/pds/install` filled.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rusqlite::{Connection, OpenFlags};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use super::program::{Process, Program, SECRET, free_port};

/// A running PDS, which is killed when dropped.
pub struct Pds {
    /// Reaches it directly.
    pub url: String,
    pub accounts: Vec<PdsAccount>,
    /// All that its launcher printed.
    description: Value,
    _process: Process,
    _data: TempDir,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PdsAccount {
    pub handle: String,
    pub did: String,
    pub password: String,
    pub access_jwt: String,
}

impl Pds {
    /// `env` holds the variables of `tests/pds/README.md`. It has two accounts unless they say.
    pub fn start(env: &[(&str, &str)]) -> Self {
        let data = TempDir::new().unwrap();
        let mut command = Command::new(installed().join("start"));
        command.env("PDS_JWT_SECRET", SECRET).env("TMPDIR", data.path()).envs(env.iter().copied());
        let mut process = Process(command.stdout(Stdio::piped()).spawn().unwrap());

        let line = BufReader::new(process.0.stdout.as_mut().unwrap()).lines().next();
        let description: Value =
            serde_json::from_str(&line.expect("the PDS did not start").unwrap()).unwrap();
        Self {
            url: description["url"].as_str().unwrap().into(),
            accounts: Vec::deserialize(&description["accounts"]).unwrap(),
            description,
            _process: process,
            _data: data,
        }
    }

    /// Starts a proxy on `config`, and behind it a PDS whose public URL is the proxy's.
    pub fn behind_proxy(config: &str, env: &[(&str, &str)]) -> (Self, Program) {
        let port = free_port().to_string();
        let proxy = Program::serve(config, &format!("http://127.0.0.1:{port}"));
        let public_port = proxy.port().to_string();
        let ports = [("PDS_PORT", &*port), ("PUBLIC_PORT", &*public_port)];
        (Self::start(&[env, &ports].concat()), proxy)
    }

    pub fn plc_url(&self) -> &str {
        self.description["plcUrl"].as_str().unwrap()
    }

    /// Where it keeps its data.
    pub fn folder(&self) -> &Path {
        Path::new(self.description["dataDir"].as_str().unwrap())
    }

    /// One of its SQLite files, such as `account`.
    pub fn database(&self, name: &str) -> Connection {
        let path = self.folder().join(format!("{name}.sqlite"));
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap()
    }

    /// The events that `sequencer.sqlite` has taken, those of deleted accounts too.
    pub fn events(&self) -> u64 {
        let query = "SELECT coalesce(max(seq), 0) FROM repo_seq";
        self.database("sequencer").query_row(query, [], |row| row.get::<_, u32>(0)).unwrap().into()
    }

    /// How many records a repo has in `collection`, up to 100.
    pub async fn records(&self, did: &str, collection: &str) -> usize {
        let query = format!("repo={did}&collection={collection}&limit=100");
        let url = format!("{}/xrpc/com.atproto.repo.listRecords?{query}", self.url);
        let (_, page) = crate::proxy::json_of(crate::proxy::client().get(url)).await;
        page["records"].as_array().unwrap().len()
    }

    /// The size of `sequencer.sqlite`, with the pages that are still in its write-ahead log.
    pub fn log_bytes(&self) -> u64 {
        self.run_script("log-size.mjs", &[]).as_u64().unwrap()
    }

    /// Runs a [`node_script`], which finds what the launcher printed in `$PDS`.
    pub fn run_script(&self, name: &str, env: &[(&str, &str)]) -> Value {
        let description = self.description.to_string();
        json_printed_by(node_script(name).env("PDS", description).envs(env.iter().copied()))
    }
}

/// The command for `tests/clients/NAME`, which may import the PDS's packages.
pub fn node_script(name: &str) -> Command {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("clients").join(name);
    let mut node = Command::new("node");
    // A script on stdin takes its packages from the working directory.
    node.arg("--input-type=module").current_dir(installed()).stdin(File::open(script).unwrap());
    node
}

/// Runs a client, which must succeed.
pub fn json_printed_by(client: &mut Command) -> Value {
    let output = client.output().unwrap_or_else(|error| panic!("{client:?}: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The folder that `tests/pds/install` filled.
pub fn installed() -> PathBuf {
    std::env::var_os("DIDBOT_PDS").expect("DIDBOT_PDS names what tests/pds/install filled").into()
}
