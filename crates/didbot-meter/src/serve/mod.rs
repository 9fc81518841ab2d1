//! `didbot-meter serve`: starts the workers and the listeners, and stops them on a signal.

mod connection;
mod worker;

use std::{future, num::NonZeroUsize, path::Path, process::ExitCode, sync::Arc, time::Duration};

use didbot_serve::write_meter::{Config, Decision, WriteMeter};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};

use self::worker::Worker;
use crate::{
    admin::{Admin, History},
    counters,
    init::STOCK_PDS,
    log::Log,
    output::print,
    proxy::Shared,
    setup::{Flags, Setup},
};

/// Lets the workers read the requests that came just before the signal.
const SETTLE: Duration = Duration::from_millis(100);

pub(crate) async fn run(file: Option<&Path>, flags: Flags) -> anyhow::Result<ExitCode> {
    let log = Log::start()?;
    let result = serve(file, flags, &log).await;
    // The error would be printed to stderr, where it could block the exit.
    if !log.flush().await && result.is_err() {
        return Ok(ExitCode::FAILURE);
    }
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(file: Option<&Path>, flags: Flags, log: &Log) -> anyhow::Result<()> {
    // Until it has a handler, SIGHUP ends the process.
    let mut hangup = signal(SignalKind::hangup())?;
    let setup = Setup::new(file.map_or_else(|| STOCK_PDS.parse(), Config::load)?, flags)?;
    let warnings = crate::pds_warnings::warnings(&setup.settings, true).0;
    for warning in warnings.into_iter().chain(setup.blob_limit_warnings().0) {
        tracing::warn!("{warning}");
    }
    // Each request in flight holds two, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }

    // The meter registers its metrics as it is built.
    let metrics =
        setup.admin_listen.map(|_| PrometheusBuilder::new().install_recorder()).transpose()?;
    counters::start_at_zero();
    let shared = Arc::new(shared(&setup)?);
    let workers = (0..std::thread::available_parallelism().map_or(1, NonZeroUsize::get))
        .map(|_| Worker::start(Arc::clone(&shared)))
        .collect::<Result<Vec<_>, _>>()?;

    let mut signals = Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
    let listener = connection::listen(setup.listen)?;
    let mut ready = format!("listening on http://{}\n", listener.local_addr()?);
    if let Some((address, metrics)) = setup.admin_listen.zip(metrics) {
        let listener = connection::listen(address)?;
        ready += &format!("admin on http://{}\n", listener.local_addr()?);
        let workers = workers.iter().map(Worker::metrics).collect();
        let admin = Admin::new(Arc::clone(&shared), metrics, workers);
        tokio::spawn(serve_admin(listener, Arc::new(admin)));
    }
    tracing::info!(upstream = %setup.upstream, enforced = shared.meter.is_enforced(), "metering");
    log.flush().await;
    print(&ready)?;
    tokio::spawn(shared.warn_if_pds_takes_larger_blobs());

    let stop = watch::Sender::new(());
    for worker in workers.iter().cycle() {
        let (stream, peer) = tokio::select! {
            biased;
            accepted = connection::accept(&listener) => accepted,
            () = signals.next() => break,
            _ = hangup.recv() => {
                tracing::info!("SIGHUP changes nothing; restart to read the config again");
                continue;
            }
        };
        if let Err(error) = worker.serve(stream, peer, stop.subscribe()) {
            tracing::warn!(%error, "cannot serve a connection");
        }
    }

    drop(listener);
    tracing::info!("finishing the requests in flight; a second signal stops at once");
    sleep(SETTLE).await;
    stop.send_replace(());
    let longest_write = setup.settings.body_timeout.saturating_add(setup.upstream_timeout);
    tokio::select! {
        _ = timeout(longest_write, stop.closed()) => Ok(()),
        () = signals.next() => anyhow::bail!("stopped with requests in flight"),
    }
}

fn shared(setup: &Setup) -> anyhow::Result<Shared> {
    let history = Arc::new(History::new());
    let mut meter = WriteMeter::builder(&setup.config);
    if setup.admin_listen.is_some() {
        let history = Arc::clone(&history);
        meter = meter.on_decision(move |decision: &Decision<'_>| history.record_decision(decision));
    }
    Shared::new(setup, meter.build()?, history)
}

/// Answers until the process ends, so that the last requests can still be watched.
async fn serve_admin(listener: TcpListener, admin: Arc<Admin>) {
    let never = watch::Sender::new(());
    loop {
        let (stream, _) = connection::accept(&listener).await;
        let admin = Arc::clone(&admin);
        let handle = move |request| future::ready(admin.handle(&request));
        tokio::spawn(connection::serve(stream, handle, || false, never.subscribe()));
    }
}

struct Signals([Signal; 2]);

impl Signals {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
