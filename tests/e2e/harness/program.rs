//! Runs `didbot-meter`.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::json;
use tempfile::TempDir;
use toml::{Table, Value};

pub use super::process::{Process, free_port};

/// The `PDS_JWT_SECRET` of every proxy and PDS that a test starts.
pub const SECRET: &str = "5ec2e7f0a11c0ffee0ddba11deadbeef";

/// A running `didbot-meter serve`, which is killed when dropped.
pub struct Program {
    /// `http://127.0.0.1:PORT`.
    pub url: String,
    /// Empty unless the config sets `proxy.admin_listen`.
    pub admin_url: String,
    pub process: Process,
    dir: TempDir,
}

impl Program {
    /// The program, with no arguments and an empty environment.
    pub fn command() -> Command {
        static PATH: LazyLock<PathBuf> = LazyLock::new(|| super::built("didbot-meter"));
        let mut command = Command::new(&*PATH);
        command.env_clear();
        command
    }

    /// Serves `config` on a free port, in front of the URL `upstream`.
    pub fn serve(config: &str, upstream: &str) -> Self {
        Self::serve_with(Self::command(), config, upstream)
    }

    /// The same, from a command that has an environment or a wrapper.
    pub fn serve_with(mut command: Command, config: &str, upstream: &str) -> Self {
        let dir = TempDir::new().unwrap();
        // No config means the defaults, but an empty file is an error.
        let config = if config.is_empty() { "[writes]" } else { config };
        fs::write(dir.path().join("didbot.toml"), config).unwrap();
        command
            .args(["serve", "--config", "didbot.toml", "--listen", "127.0.0.1:0"])
            .args(["--upstream", upstream])
            .current_dir(&dir)
            .env("PDS_JWT_SECRET", SECRET)
            .stdout(Stdio::piped())
            .stderr(File::create(dir.path().join("log")).unwrap());
        let mut process = Process(command.spawn().unwrap());

        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let mut url_after = |words: &str| match lines.next() {
            Some(line) => line.unwrap().strip_prefix(words).unwrap().to_owned(),
            None => panic!("it did not start: {:?}", fs::read_to_string(dir.path().join("log"))),
        };
        let url = url_after("listening on ");
        let has_admin =
            config.lines().any(|line| !line.starts_with('#') && line.contains("admin_listen"));
        let admin_url = if has_admin { url_after("admin on ") } else { String::new() };
        let program = Self { url, admin_url, process, dir };
        // A thread of its own writes the log, so the start's warnings may not be there yet.
        let logs_start = command.get_envs().all(|(name, _)| name != "RUST_LOG");
        #[expect(clippy::disallowed_methods, reason = "it waits for another process")]
        let has_started = |_| {
            std::thread::sleep(std::time::Duration::from_millis(2));
            program.log().contains(": metering")
        };
        assert!(!logs_start || (0..15_000).any(has_started), "{}", program.log());
        program
    }

    pub fn port(&self) -> u16 {
        self.url.rsplit(':').next().unwrap().parse().unwrap()
    }

    /// The file that it runs on.
    pub fn config_file(&self) -> PathBuf {
        self.dir.path().join("didbot.toml")
    }

    /// Saves `config` in place of its file, sends SIGHUP, and says whether it was reloaded.
    pub async fn reload(&self, config: &str) -> bool {
        let outcomes =
            || [": reloaded", "not reloaded"].map(|words| self.log().matches(words).count());
        let before = outcomes();
        fs::write(self.config_file(), config).unwrap();
        self.process.hang_up();
        crate::proxy::until("the reload is logged", async || outcomes() != before).await;
        outcomes()[0] > before[0]
    }

    /// Sends SIGTERM, and waits for a clean exit.
    pub async fn stop(mut self) {
        self.process.terminate();
        crate::proxy::until("it exits", async || self.process.0.try_wait().unwrap().is_some())
            .await;
        assert!(self.process.0.wait().unwrap().success(), "{}", self.log());
    }

    /// In bytes: `VmRSS` is what it holds now, and `VmHWM` the most that it has held. Needs Linux.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    /// All that it has written to stderr.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }
}

/// A config with only each account's ops and bytes, and the keys of `changes` in place of its own.
pub fn stock_config(changes: &str) -> String {
    let mut config: Table = include_str!("plain.toml").parse().unwrap();
    for (name, keys) in changes.parse::<Table>().unwrap() {
        let section = config.entry(name).or_insert(Value::Table(Table::new()));
        section.as_table_mut().unwrap().extend(keys.as_table().unwrap().clone());
    }
    config.to_string()
}

/// An access token for `did` that the proxy accepts and that does not expire during a test.
pub fn access_token(did: &str) -> String {
    token_with(&json!({ "sub": did, "exp": u32::MAX }))
}

/// An access token with these claims.
pub fn token_with(claims: &serde_json::Value) -> String {
    let header = BASE64.encode(r#"{"typ":"at+jwt","alg":"HS256"}"#);
    let claims = BASE64.encode(claims.to_string());
    let signed = format!("{header}.{claims}");
    let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64.encode(mac.chain_update(&signed).finalize().into_bytes()))
}
