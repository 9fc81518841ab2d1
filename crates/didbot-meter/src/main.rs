//! The write meter as a program: checks a config, and meters a PDS as a reverse proxy.

mod admin;
mod answer;
mod cli;
mod counters;
mod figures;
mod journal;
mod limits;
mod pds;
mod proxy;
mod server;
mod setup;
mod template;
mod throttle;

use std::{net::SocketAddr, path::PathBuf, process::ExitCode};

use clap::Parser;

use crate::cli::{account, check, init, replay, running};

/// glibc's allocator keeps what each thread once took, so the proxy's memory would have no total.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Bounds how fast each account writes to an AT Protocol PDS, in ops and in bytes.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Block one account, exempt it, or put it on a plan
    ///
    /// It replaces the account's section in the config, checks the file, and has the proxy reload.
    /// Exits with 0 only if the change is in force.
    Account(account::Args),
    /// Run the startup checks, and print the effective settings and the capacity plan
    ///
    /// Exits with 0 if a meter would start, and with 1 if not. Needs no secret.
    Check(check::Args),
    /// Print the running proxy's health, and exit with 0 only if it is ok
    Health(running::ConfigFile),
    /// Print a commented config for a PDS, in shadow mode and with no secret
    Init(init::Args),
    /// Check the config, have the running proxy read it again, and say whether it did
    Reload(running::ConfigFile),
    /// Say what a config would have done to the calls in the journal
    ///
    /// It only reads the journal, so it can run beside the proxy. It asks neither the PDS nor a store.
    Replay {
        /// The config to try
        file: PathBuf,
        /// The journal's folder, in place of proxy.state_dir
        #[arg(long, value_name = "DIR")]
        state_dir: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Meter a PDS's writes, as a reverse proxy in front of it
    ///
    /// Tokens are verified with the PDS's own secret, which is read from PDS_JWT_SECRET unless the
    /// config names another source. RUST_LOG sets the log's level. SIGTERM and SIGINT stop it: writes
    /// that keep arriving are finished, and any other request has 3 seconds.
    /// SIGHUP reads the config again.
    Serve {
        /// The config file [default: what `init` prints, enforced, with no journal and no admin listener]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Where to listen, in place of proxy.listen [default: 127.0.0.1:3001]
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
        /// The PDS, in place of proxy.upstream [default: http://127.0.0.1:3000]
        #[arg(long, value_name = "URL")]
        upstream: Option<pds::Address>,
    },
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

#[tokio::main(flavor = "current_thread")]
async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Account(args) => account::run(&args).await?,
        Command::Check(args) => return check::run(&args),
        Command::Health(file) => return running::run_health(&file).await,
        Command::Init(args) => init::run(&args)?,
        Command::Reload(file) => running::run_reload(&file).await?,
        Command::Replay { file, state_dir, json } => replay::run(&file, state_dir, json)?,
        Command::Serve { config, listen, upstream } => {
            return server::run(config, setup::Flags { listen, upstream }).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}
