//! A real Caddy or nginx, on a free port.

use std::{
    fs,
    process::{Command, Stdio},
    time::Duration,
};

use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::process::{Process, free_port};

/// A running Caddy or nginx, which is killed when dropped.
pub struct Front {
    pub url: String,
    _process: Process,
    _dir: TempDir,
}

/// Caddy, with `site` in its site block.
pub async fn caddy(site: &str) -> Front {
    let port = free_port();
    let config = format!(
        "{{\nadmin off\nlog {{\nlevel ERROR\n}}\n}}\nhttp://:{port} {{\nbind 127.0.0.1\n{site}}}\n"
    );
    start("caddy run --adapter caddyfile --config config", &config, port).await
}

/// nginx, with these lines in its `http` and `server` blocks.
pub async fn nginx(http: &str, server: &str) -> Front {
    let port = free_port();
    let temp = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"));
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}}
         http {{ access_log off; {} {http} server {{ listen 127.0.0.1:{port}; {server} }} }}",
        temp.concat()
    );
    start("nginx -e stderr -p . -c config", &config, port).await
}

async fn start(command: &str, config: &str, port: u16) -> Front {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("config"), config).unwrap();
    let mut front = Command::new("sh");
    front.args(["-c", &format!("exec {command}")]).current_dir(&dir).env("HOME", dir.path());
    let process = Process(front.stdout(Stdio::null()).spawn().unwrap());
    let listens = async {
        while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(30), listens).await.expect(command);
    Front { url: format!("http://127.0.0.1:{port}"), _process: process, _dir: dir }
}
