//! Follows `docs/pds.md` from the stock install to enforcing and back, with the real PDS and Caddy.
//!
//! The page's commands run as printed, but for their paths and ports. The test does systemd's part,
//! by the page's unit. Caddy runs outside Docker, and without TLS.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::PathBuf,
    process::{Command, Stdio},
};

use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::Instant};

use super::*;
use crate::harness::{
    pds::Pds,
    program::{Process, free_port},
};

const CADDYFILE: &str = "/pds/caddy/etc/caddy/Caddyfile";
const STOCK_LINE: &str = "reverse_proxy http://localhost:3000";
/// Stands in for the commands that need root or a long build.
const SHELL: &str = r#"
    sudo() { "$@"; }
    docker() { test "$1 $2" = "exec caddy" && shift 2 && "$@"; }
    systemctl() { echo "$*" >systemctl; }
    cargo() { :; }
    install() { ln -s "$PWD/$1" "$2"; }
"#;

struct Host {
    root: TempDir,
    /// In place of 3000, 3001 and 3002, and then Caddy's.
    ports: [u16; 4],
}

impl Host {
    fn with_stock_install() -> Self {
        let host = Self { root: TempDir::new().unwrap(), ports: [(); 4].map(|()| free_port()) };
        for dir in ["pds/caddy/etc/caddy", "etc", "usr/local/bin", "target/release"] {
            fs::create_dir_all(host.root.path().join(dir)).unwrap();
        }
        let program = host.path("/target/release/didbot-meter");
        symlink(Program::command().get_program(), program).unwrap();
        let env = format!("PDS_PORT={}", host.ports[0]);
        fs::write(host.path("/pds/pds.env"), init::pds_env(&env)).unwrap();
        let caddyfile = format!(
            "{{\nadmin unix/{}\n}}\nhttp://:{} {{\nbind 127.0.0.1\n{}\n}}\n",
            host.path("/caddy.sock").display(),
            host.ports[3],
            host.localized(STOCK_LINE),
        );
        fs::write(host.path(CADDYFILE), caddyfile).unwrap();
        host
    }

    fn path(&self, absolute: &str) -> PathBuf {
        self.root.path().join(&absolute[1..])
    }

    /// `text`, with this host's paths and ports.
    fn localized(&self, text: &str) -> String {
        let mut text = text.replace(" /etc/caddy/", " /pds/caddy/etc/caddy/");
        for before in [" ", "=", "\""] {
            for dir in ["/pds/", "/etc/", "/usr/local/", "/var/lib/"] {
                let ours = self.path(dir);
                text =
                    text.replace(&format!("{before}{dir}"), &format!("{before}{}", ours.display()));
            }
        }
        for (port, ours) in (3000..3003).zip(self.ports) {
            for end in ["/", " ", "\""] {
                text = text.replace(&format!(":{port}{end}"), &format!(":{ours}{end}"));
            }
        }
        text.replace("localhost:3000", &format!("127.0.0.1:{}", self.ports[0]))
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn shell(&self, script: &str) -> Command {
        let path =
            format!("{}:{}", self.path("/usr/local/bin").display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", &format!("{SHELL}{}", self.localized(script))]);
        shell.current_dir(&self.root).env_clear().env("PATH", path).env("HOME", self.root.path());
        shell
    }

    /// Runs one of the page's blocks, and returns what it printed.
    fn run(&self, block: &str) -> String {
        let output = self.shell(block).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success(), "{block}{printed}");
        printed
    }

    async fn start(&self, script: &str, port: u16) -> Process {
        let log = File::create(self.path(&format!("/{port}.log"))).unwrap();
        let process =
            Process(self.shell(script).stdout(Stdio::null()).stderr(log).spawn().unwrap());
        until(script, async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        process
    }

    async fn start_unit(&self) -> Process {
        let [file, variable, command] = ["EnvironmentFile", "Environment", "ExecStart"].map(unit);
        self.start(&format!("set -a; . {file}; {variable}; exec {command}"), self.ports[1]).await
    }
}

/// The values of `key` in the page's systemd unit, one to a line.
fn unit(key: &str) -> String {
    let [unit] = &fronts::manual_blocks("ini")[..] else { panic!() };
    let values = unit.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    Vec::from_iter(values).join("\n")
}

#[tokio::test]
#[ignore = "needs the PDS and Caddy"]
async fn the_manual_leads_from_the_stock_install_to_enforcing_and_back() {
    let [add_key, install, init, enable, ask, keep_copy, reload_caddy, enforce, back_out] =
        &fronts::manual_blocks("sh")[..]
    else {
        panic!("the page has other steps now")
    };
    let host = Host::with_stock_install();
    let url = format!("http://127.0.0.1:{}", host.ports[3]);
    let _caddy = host.start(&format!("exec caddy run --config {CADDYFILE}"), host.ports[3]).await;

    host.run(add_key);
    assert_eq!(host.read("/systemctl"), "restart pds\n");
    let env = host.read("/pds/pds.env");
    let settings = env.lines().filter(|line| line.starts_with("PDS_"));
    let pds = Pds::start(&Vec::from_iter(settings.filter_map(|line| line.split_once('='))));
    let [alice, bob] = &pds.accounts[..] else { panic!() };

    host.run(install);
    let checked = host.run(init);
    assert!(!checked.to_lowercase().contains("warning"), "{checked}");
    let config = host.read("/etc/didbot.toml");
    assert!(config.contains(&format!("state_dir = \"/var/lib/{}\"", unit("StateDirectory"))));
    fs::write(host.path("/etc/didbot.toml"), host.localized(&config)).unwrap();

    host.run(enable);
    let mut proxy = host.start_unit().await;
    assert!(host.run(ask).contains(r#""blobUploadLimit":314572800"#));

    host.run(keep_copy);
    let lines = [STOCK_LINE, &fronts::manual_blocks("caddyfile")[0]].map(|it| host.localized(it));
    fs::write(host.path(CADDYFILE), host.read(CADDYFILE).replace(&lines[0], &lines[1])).unwrap();
    host.run(reload_caddy);

    // Shadow mode: a video passes, and so do more records than their bucket holds.
    let video = client().post(format!("{url}{UPLOAD}")).bearer_auth(&bob.access_jwt);
    let video = video.header("content-type", "video/mp4").body(vec![0; 60_000_000]);
    assert_eq!(json_of(video).await.0, 200);
    let large = note(alice, &"a".repeat(950_000));
    let write_large = || json_of(call(&url, CREATE, alice, &large));
    for _ in 0..10 {
        assert_eq!(write_large().await.0, 200);
    }

    host.run(enforce);
    assert_eq!(host.read("/systemctl"), "reload didbot-meter\n");
    host.run(&format!("MAINPID={}\n {}", proxy.0.id(), unit("ExecReload")));
    let budget = || json_of(client().get(format!("{url}/xrpc/_budget")));
    until("it enforces", async || budget().await.1["enforced"] != false).await;
    let assert_records_are_spent = async || {
        let own = client().get(format!("{url}/xrpc/_budget")).bearer_auth(&alice.access_jwt);
        let (_, own) = json_of(own).await;
        assert!(own["buckets"]["records"]["remaining"].as_u64().unwrap() < 4 << 20, "{own}");
    };
    assert_records_are_spent().await;
    let refusal = async {
        loop {
            if let (429, refusal) = write_large().await {
                break refusal["message"].to_string();
            }
        }
    };
    assert!(timeout(Duration::from_secs(30), refusal).await.unwrap().contains("`records`"));
    assert_eq!(json_of(call(&url, CREATE, bob, &note(bob, "hello"))).await.0, 200);
    let log = host.read(&format!("/{}.log", host.ports[1]));
    assert!(!log.contains("bypass key") && !log.contains("max_blob_bytes"), "{log}");

    // A restart, with an upload in flight that never ends. A read that comes meanwhile waits for it.
    let head = wire::head(UPLOAD, &bob.did, "content-type: text/plain\r\n", 1_000);
    let head = head.replace(&access_token(&bob.did), &bob.access_jwt);
    let mut upload = wire::send(&format!("127.0.0.1:{}", host.ports[1]), &[head.as_bytes()]).await;
    tokio::spawn(async move {
        while upload.write_all(b" ").await.is_ok() {
            sleep(Duration::from_millis(100)).await;
        }
    });
    let grace: u64 = unit("TimeoutStopSec").trim_end_matches('s').parse().unwrap();
    assert!(grace < 5);
    let deadline = Instant::now() + Duration::from_secs(grace);
    proxy.terminate();
    until("it stops", async || TcpStream::connect(("127.0.0.1", host.ports[1])).await.is_err())
        .await;
    let (read, refused_since) = (tokio::spawn(budget()), Instant::now());
    tokio::time::sleep_until(deadline).await;
    drop(proxy);
    proxy = host.start_unit().await;
    println!("the restart refused connections for {:?}", refused_since.elapsed());
    assert_eq!(read.await.unwrap().0, 200);
    assert_records_are_spent().await;

    host.run(back_out);
    assert_eq!(host.read("/systemctl"), "disable --now didbot-meter\n");
    drop(proxy);
    assert_eq!(write_large().await.0, 200);
}
