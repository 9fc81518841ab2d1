use std::{path::Path, process::Command};

/// A headless Chromium that reaches only loopback. It runs in `dir`, and keeps its profile there.
pub fn chromium(dir: &Path) -> Command {
    let mut command = Command::new("chromium");
    command
        .args(["--headless", "--disable-gpu", "--user-data-dir=profile"])
        .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
        // It does not start as root with its sandbox on.
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .current_dir(dir);
    command
}
