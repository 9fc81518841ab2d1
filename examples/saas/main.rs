//! An API with organisations, plans and API keys, whose writes are metered:
//! `cargo run --example saas`.
//!
//! The meter is added in [`app`], and its limits are in `meter.toml`. [`auth`] says who pays, and
//! [`handlers`] say how many rows they wrote.

mod auth;
mod db;
mod handlers;
mod problem;

use std::{net::SocketAddr, path::PathBuf};

use anyhow::Context;
use axum::{
    Router,
    extract::Request,
    middleware::{Next, from_fn},
    response::Response,
    routing::get_service,
};
use clap::Parser;
use didbot_serve::write_meter::{Config, WriteMeter};
use tempfile::TempDir;
use tokio::net::TcpListener;

use self::{auth::Caller, db::Db, problem::Problem};

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/saas/meter.toml");

/// An API with organisations, plans and API keys, whose writes are metered.
#[derive(Parser)]
struct Args {
    /// The meter's config file
    #[arg(long, default_value = CONFIG)]
    config: PathBuf,
    /// The address to listen on; port 0 takes a free one
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

fn app(config: &Config, db: Db) -> anyhow::Result<Router> {
    let meter = WriteMeter::new(config)?
        .layer()
        .authenticate_with(db.clone(), Caller::account)
        .on_refusal(Problem::from_refusal);

    Ok(handlers::router(db)
        .route("/v1/usage", get_service(meter.budget_service()))
        .layer(meter)
        .layer(from_fn(run_to_end)))
}

/// A query goes on when its caller hangs up. This lets the handler and the meter go on too, so that
/// the rows are still paid for.
async fn run_to_end(request: Request, next: Next) -> Result<Response, Problem> {
    Ok(tokio::spawn(next.run(request)).await.context("a handler panicked")?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Args { config, listen } = Args::parse();

    let dir = TempDir::with_prefix("didbot-saas-")?;
    let db_path = dir.path().join("saas.db");
    let db = Db::create(&db_path)?;
    let small = db.add_org("small", "free", None).await?;
    let large = db.add_org("large", "pro", Some(20_000)).await?;
    let first = auth::issue_key(&db, small).await?;
    let second = auth::issue_key(&db, small).await?;
    let pro = auth::issue_key(&db, large).await?;
    let app = app(&Config::load(config)?, db)?;

    let listener = TcpListener::bind(listen).await.with_context(|| {
        format!(
            "cannot listen on {listen}; choose another address, as in `-- --listen 127.0.0.1:0`"
        )
    })?;
    let url = format!("http://{}", listener.local_addr()?);
    println!(
        r#"listening on {url}
database, until Ctrl-C: {db_path}
first key of `small`, on the free plan: {first}
second key of `small`: {second}
key of `large`, on the pro plan with a burst of its own: {pro}

Paste these into another terminal. They add items until the key is refused, and show what is left:

curl -si --fail-early --fail-with-body -w '\n' -H 'X-Api-Key: {first}' -H 'Content-Type: application/json' -d '{{"items":["a","b","c","d","e","f","g","h","i","j"]}}' '{url}/v1/projects/p[1-100]/items' | sed -n '/^HTTP.* 429/,$p'
curl -s -w '\n' -H 'X-Api-Key: {first}' {url}/v1/usage

To upgrade `small` while the server runs:

sqlite3 '{db_path}' "UPDATE orgs SET plan = 'pro' WHERE name = 'small'"
"#,
        db_path = db_path.display()
    );

    tokio::select! {
        result = axum::serve(listener, app) => Ok(result?),
        result = tokio::signal::ctrl_c() => Ok(result?),
    }
}
