//! Follows `docs/pds.md` from the stock install to enforcing and back, with the archive of
//! `packaging/build`, the real PDS and Caddy.
//!
//! The page's commands run as printed, but for their paths and ports. The test does the part of
//! Docker's engine and of systemd, by the archive's files. Caddy runs outside Docker, and without TLS.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::json;
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::Instant};

use super::*;
use crate::harness::{
    pds::{Pds, json_printed_by},
    program::{Process, free_port},
};

const CADDYFILE: &str = "/pds/caddy/etc/caddy/Caddyfile";
const CONFIG: &str = "/etc/didbot/didbot.toml";
const STOCK_LINE: &str = "reverse_proxy http://localhost:3000";
/// Stands in for the commands that need a service manager. They leave their arguments in `asked`.
const SHELL: &str = r#"
    sudo() { "$@"; }
    docker() { if test "$1 $2" = "exec caddy"; then "${@:3}"; else echo "docker $*" >asked; fi; }
    systemctl() { echo "systemctl $*" >asked; }
"#;

#[derive(Clone, Copy, PartialEq)]
enum Install {
    Compose,
    Systemd,
}

struct Host {
    root: TempDir,
    /// In place of 3000, 3001 and 3002, and then Caddy's.
    ports: [u16; 4],
}

impl Host {
    fn with_stock_install() -> Self {
        let host = Self { root: TempDir::new().unwrap(), ports: [(); 4].map(|()| free_port()) };
        for dir in ["pds/caddy/etc/caddy", "etc/systemd/system", "opt", "usr/local/bin"] {
            fs::create_dir_all(host.root.path().join(dir)).unwrap();
        }
        let archive = format!("didbot-meter-{}-linux.tar.gz", env::consts::ARCH);
        fs::copy(format!("../target/dist/{archive}"), host.root.path().join(archive))
            .expect("packaging/build has made the archive");
        let env = format!("PDS_PORT={}", host.ports[0]);
        fs::write(host.path("/pds/pds.env"), init::pds_env(&env)).unwrap();
        let caddyfile = format!(
            "{{\nadmin unix/{}\n}}\nhttp://:{} {{\nbind 127.0.0.1\n{}\n}}\n",
            host.path("/caddy.sock").display(),
            host.ports[3],
            host.with_ports(STOCK_LINE),
        );
        fs::write(host.path(CADDYFILE), caddyfile).unwrap();
        host
    }

    fn path(&self, absolute: &str) -> PathBuf {
        self.root.path().join(&absolute[1..])
    }

    fn with_paths(&self, text: &str) -> String {
        let mut text = text.replace(" /etc/caddy/", " /pds/caddy/etc/caddy/");
        for before in [" ", "\""] {
            for dir in ["/pds/", "/etc/", "/opt", "/usr/local/", "/var/lib/"] {
                let ours = format!("{before}{}", self.path(dir).display());
                text = text.replace(&format!("{before}{dir}"), &ours);
            }
        }
        text
    }

    fn with_ports(&self, text: &str) -> String {
        let mut text = text.to_owned();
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
            format!("{}:{}", self.path("/usr/local/bin").display(), env::var("PATH").unwrap());
        let script = self.with_ports(&self.with_paths(script));
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", &format!("{SHELL}{script}")]);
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

    async fn start(&self, mut command: Command, port: u16) -> Process {
        let log = format!("/{port}.log");
        command.stdout(Stdio::null()).stderr(File::create(self.path(&log)).unwrap());
        let mut process = Process(command.spawn().unwrap());
        until("it listens", async || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", self.read(&log));
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        process
    }

    /// What follows `start` on the lines of one of the archive's files.
    fn after(&self, file: &str, start: &str) -> String {
        let text = self.read(&format!("/opt/didbot-meter/{file}"));
        Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix(start))).join("\n")
    }

    fn unit(&self, key: &str) -> String {
        self.after("didbot-meter.service", &format!("{key}="))
    }

    /// The service, as Compose reads it.
    fn service(&self) -> Value {
        let config = "docker-compose --project-directory /opt/didbot-meter config --format json";
        json_printed_by(&mut self.shell(config))["services"]["didbot-meter"].take()
    }

    /// Runs the JSON arrays that follow `instructions` in the Dockerfile. It has a root that is
    /// empty but for the image's file, and the service's user, mounts and environment.
    fn in_container(&self, instructions: &[&str]) -> Command {
        let (service, copy) = (self.service(), self.after("Dockerfile", "COPY "));
        assert_eq!(
            (&service["network_mode"], &service["read_only"]),
            (&json!("host"), &json!(true))
        );
        let (from, to) = copy.split_once(' ').unwrap();
        let mut script = format!(
            "mkdir -p image && mount -t tmpfs -o mode=755 tmpfs image && cp {}/{from} image{to}\n",
            service["build"]["context"].as_str().unwrap(),
        );
        for volume in service["volumes"].as_array().unwrap() {
            let [source, target] = ["source", "target"].map(|key| volume[key].as_str().unwrap());
            let mode = if volume["read_only"] == true { "ro" } else { "rw" };
            script += &format!(
                "mkdir -p image{target} && mount --bind -o {mode} .{source} image{target}\n"
            );
        }
        let user = self.after("Dockerfile", "USER ");
        script +=
            &format!("mount -o remount,ro image && exec chroot --userspec={user} image \"$@\"");

        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script, "sh"]).current_dir(&self.root);
        for instruction in instructions {
            let line = self.after("Dockerfile", instruction);
            command.args(
                serde_json::from_str::<Vec<String>>(&line[line.find('[').unwrap()..]).unwrap(),
            );
        }
        let variables = service["environment"].as_object().unwrap().iter();
        command.env_clear().env("PATH", env::var("PATH").unwrap());
        command.envs(variables.map(|(name, value)| (name, value.as_str().unwrap())));
        command
    }

    async fn start_proxy(&self, install: Install) -> Process {
        let command = match install {
            Install::Compose => self.in_container(&["ENTRYPOINT", "CMD"]),
            Install::Systemd => {
                let [file, unset, command] =
                    ["EnvironmentFile", "UnsetEnvironment", "ExecStart"].map(|key| self.unit(key));
                let unset = unset.replace('\n', " ");
                self.shell(&format!("set -a; . {file}; unset {unset}; exec {command}"))
            }
        };
        self.start(command, self.ports[1]).await
    }

    fn is_healthy(&self) -> bool {
        self.in_container(&["HEALTHCHECK"]).output().unwrap().status.success()
    }
}

#[tokio::test]
#[ignore = "needs the PDS, Caddy 2.11.2, Compose, root and the archive of packaging/build"]
async fn the_manual_leads_to_enforcing_and_back_under_compose() {
    follow_the_manual(Install::Compose).await;
}

#[tokio::test]
#[ignore = "needs the PDS, Caddy 2.11.2 and the archive of packaging/build"]
async fn the_manual_leads_to_enforcing_and_back_under_systemd() {
    follow_the_manual(Install::Systemd).await;
}

async fn follow_the_manual(install: Install) {
    let [unpack, add_key, init, compose, systemd, ask, keep_copy, reload_caddy, enforce, back_out] =
        &fronts::manual_blocks("sh")[..]
    else {
        panic!("the page has other steps now")
    };
    let host = Host::with_stock_install();
    let url = format!("http://127.0.0.1:{}", host.ports[3]);
    let caddy = host.shell(&format!("exec caddy run --config {CADDYFILE}"));
    let _caddy = host.start(caddy, host.ports[3]).await;

    host.run(unpack);
    host.run(add_key);
    assert_eq!(host.read("/asked"), "systemctl restart pds\n");
    let env = host.read("/pds/pds.env");
    let settings = env.lines().filter(|line| line.starts_with("PDS_"));
    let pds = Pds::start(&Vec::from_iter(settings.filter_map(|line| line.split_once('='))));
    let [alice, bob] = &pds.accounts[..] else { panic!() };

    let checked = host.run(init);
    assert!(!checked.to_lowercase().contains("warning"), "{checked}");
    let mut config = host.with_ports(&host.read(CONFIG));
    let grace = match install {
        Install::Compose => {
            host.run(compose);
            assert!(host.read("/asked").ends_with("/opt/didbot-meter up --build --detach\n"));
            host.service()["stop_grace_period"].as_str().unwrap().to_owned()
        }
        Install::Systemd => {
            host.run(systemd);
            assert_eq!(host.read("/asked"), "systemctl enable --now didbot-meter\n");
            assert!(config.contains(&format!("\"/var/lib/{}\"", host.unit("StateDirectory"))));
            config = host.with_paths(&config);
            host.unit("TimeoutStopSec")
        }
    };
    fs::write(host.path(CONFIG), config).unwrap();

    let mut proxy = host.start_proxy(install).await;
    assert!(host.run(ask).contains(r#""blobUploadLimit":314572800"#));
    if install == Install::Compose {
        until("the health check passes", async || host.is_healthy()).await;
    }

    host.run(keep_copy);
    let ours = &fronts::manual_blocks("caddyfile")[0];
    let caddyfile =
        host.read(CADDYFILE).replace(&host.with_ports(STOCK_LINE), &host.with_ports(ours));
    fs::write(host.path(CADDYFILE), caddyfile).unwrap();
    host.run(reload_caddy);

    // Shadow mode: a video passes, and so do more records than their bucket holds.
    let video = client().post(format!("{url}{UPLOAD}")).bearer_auth(&bob.access_jwt);
    let video = video.header("content-type", "video/mp4").body(vec![0; 20_000_000]);
    assert_eq!(json_of(video).await.0, 200);
    let large = note(alice, &"a".repeat(950_000));
    let write_large = || json_of(call(&url, CREATE, alice, &large));
    for _ in 0..10 {
        assert_eq!(write_large().await.0, 200);
    }

    host.run(enforce);
    if install == Install::Systemd {
        host.run(&format!(" {}", host.unit("ExecReload")));
    }
    let assert_records_are_spent = async || {
        let own = client().get(format!("{url}/xrpc/_budget")).bearer_auth(&alice.access_jwt);
        let (_, own) = json_of(own).await;
        assert_ne!(own["enforced"], false);
        assert!(own["buckets"]["records"]["remaining"].as_u64().unwrap() < 4 << 20, "{own}");
    };
    assert_records_are_spent().await;
    let post = || json_of(call(&url, CREATE, bob, &note(bob, "hello")));
    for (option, status) in [("--block", 403), ("--clear", 200)] {
        host.run(&format!("sudo didbot-meter account {} {option} --config {CONFIG}", bob.handle));
        assert_eq!(post().await.0, status);
    }
    let log = host.read(&format!("/{}.log", host.ports[1]));
    assert!(!log.contains("WARN didbot_meter"), "{log}");

    // A restart, with an upload in flight that never ends. A write that comes meanwhile waits for it.
    let head = wire::head(UPLOAD, &bob.did, "content-type: text/plain\r\n", 1_000);
    let head = head.replace(&access_token(&bob.did), &bob.access_jwt);
    let mut upload = wire::send(&format!("127.0.0.1:{}", host.ports[1]), &[head.as_bytes()]).await;
    tokio::spawn(async move {
        while upload.write_all(b" ").await.is_ok() {
            sleep(Duration::from_millis(100)).await;
        }
    });
    let deadline =
        Instant::now() + Duration::from_secs(grace.trim_end_matches('s').parse().unwrap());
    proxy.terminate();
    until("it stops", async || TcpStream::connect(("127.0.0.1", host.ports[1])).await.is_err())
        .await;
    let write = tokio::spawn(post());
    tokio::time::sleep_until(deadline).await;
    drop(proxy);
    proxy = host.start_proxy(install).await;
    assert_eq!(write.await.unwrap().0, 200);
    assert_records_are_spent().await;

    host.run(back_out);
    drop(proxy);
    assert!(install == Install::Systemd || !host.is_healthy());
    assert_eq!(write_large().await.0, 200);
}
