//! `didbot-meter reload` and `health`: the commands that ask the running proxy.
//!
//! They go through its admin listener, which they find in the config. A signal would not reach a
//! proxy in a container, and could not tell how the reload went.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::body::{Body, to_bytes};
use http::{Request, StatusCode, header::IF_MATCH, request::Builder};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::timeout;

use super::output::print;
use crate::{
    admin::entity_tag,
    setup::{Flags, Setup},
    template::read_whole,
};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct ConfigFile {
    /// The file that the proxy runs on
    #[arg(long = "config", value_name = "FILE", default_value = "/etc/didbot/didbot.toml")]
    pub(super) path: PathBuf,
}

impl ConfigFile {
    /// Its text, which has passed the startup checks.
    pub(super) fn read(&self) -> anyhow::Result<(String, Setup)> {
        let text = read_whole(&self.path)?;
        let setup = Setup::new(text.parse()?, Flags::default())?;
        Ok((text, setup))
    }
}

pub(crate) async fn run_reload(file: &ConfigFile) -> anyhow::Result<()> {
    let (text, setup) = file.read()?;
    reload(&text, &setup).await?;
    Ok(print("The proxy has reloaded.\n")?)
}

pub(crate) async fn run_health(file: &ConfigFile) -> anyhow::Result<ExitCode> {
    let (_, setup) = file.read()?;
    let (status, health) = ask(&setup, Request::builder(), "/health/strict").await?;
    print(&format!("{health}\n"))?;
    Ok(if status.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Has the proxy read its config again, provided that its file holds `text`.
pub(super) async fn reload(text: &str, setup: &Setup) -> anyhow::Result<()> {
    let request = Request::builder().method("POST").header(IF_MATCH, entity_tag(text.as_bytes()));
    let (status, reason) = ask(setup, request, "/reload").await?;
    ensure!(status.is_success(), "the proxy did not reload ({status}): {reason}");
    Ok(())
}

async fn ask(setup: &Setup, request: Builder, path: &str) -> anyhow::Result<(StatusCode, String)> {
    let listen = setup.admin_listen.context(
        "without proxy.admin_listen the proxy cannot be asked; SIGHUP makes it read its config again",
    )?;
    let address = reachable(listen);
    let request = request.uri(format!("http://{address}{path}")).body(Body::empty())?;
    let answer = async {
        let response = Client::builder(TokioExecutor::new()).build_http().request(request).await?;
        let (head, body) = response.into_parts();
        let body = to_bytes(Body::new(body), MAX_ANSWER_BYTES).await?;
        anyhow::Ok((head.status, String::from_utf8_lossy(&body).into_owned()))
    };
    let answer = timeout(TIMEOUT, answer).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    answer.with_context(|| format!("no proxy answers at {address}"))
}

/// A listener on every address is reached on loopback.
fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen {
        _ if !listen.ip().is_unspecified() => listen,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
    }
}
