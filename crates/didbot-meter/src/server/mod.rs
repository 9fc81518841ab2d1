//! `didbot-meter serve`: starts the workers and the listeners, and stops them on a signal.

mod connection;
mod log;
mod reload;
mod worker;

use std::{num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use axum::Router;
use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tower::ServiceExt;

use self::{
    log::Log,
    reload::{Reloader, Source, assemble},
    worker::Worker,
};
use crate::{
    admin::{self, Admin, Metrics, history::History},
    cli::output::print,
    counters,
    journal::{Journal, recorder::Recorder},
    setup::Flags,
};

/// Lets the workers read the requests that came just before the signal.
const SETTLE: Duration = Duration::from_millis(100);

pub(crate) async fn run(file: Option<PathBuf>, flags: Flags) -> anyhow::Result<ExitCode> {
    let log = Log::start()?;
    let result = serve(Source { file, flags }, &log).await;
    // The error would be printed to stderr, where it could block the exit.
    if !log.flush().await && result.is_err() {
        return Ok(ExitCode::FAILURE);
    }
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(source: Source, log: &Log) -> anyhow::Result<()> {
    // Until it has a handler, SIGHUP ends the process.
    let hangup = signal(SignalKind::hangup())?;
    let setup = source.read()?;
    let section = setup.config.sections().proxy.clone();
    // Each request in flight holds two, and the usual soft limit is 1,024.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    // Callers wait in the backlog while the journal is read.
    let listener = connection::listen(setup.listen)?;
    let admin_listener = setup.admin_listen.map(connection::listen).transpose()?;

    // The meter registers its metrics as it is built.
    let exporter =
        setup.admin_listen.map(|_| PrometheusBuilder::new().install_recorder()).transpose()?;
    counters::start_at_zero();
    let journal = Arc::new(Journal::open(section.state_dir.clone(), setup.keep()));
    let history = (exporter.is_some() || journal.has_file()).then(|| Arc::new(History::new()));
    let recorder = Recorder::new(Arc::clone(&journal), history.clone());
    let current = watch::Sender::new(assemble(&setup, recorder.start(&setup.config)?)?);
    let (reloads, reload_requests) = mpsc::channel(1);
    let admin = history.map(|history| {
        Admin::new(
            current.subscribe(),
            source.file.as_ref(),
            reloads,
            Arc::clone(&journal),
            history,
        )
    });
    journal.start_writing()?;

    let shared = Arc::clone(&current.borrow().shared);
    let workers = (0..std::thread::available_parallelism().map_or(1, NonZeroUsize::get))
        .map(|_| Worker::start(Arc::clone(&shared)))
        .collect::<Result<Arc<[_]>, _>>()?;
    let signals = Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);

    let mut ready = format!("listening on http://{}\n", listener.local_addr()?);
    if let Some(((listener, exporter), admin)) = admin_listener.zip(exporter).zip(admin.clone()) {
        ready += &format!("admin on http://{}\n", listener.local_addr()?);
        let metrics = Metrics { exporter, workers: workers.iter().map(Worker::metrics).collect() };
        tokio::spawn(serve_admin(listener, admin::router(admin, metrics)));
    }
    if let Some(admin) = admin.filter(|_| journal.has_file()) {
        tokio::spawn(admin.collect_handles());
    }
    tracing::info!(upstream = %setup.upstream, enforced = shared.meter.is_enforced(), "metering");
    log.flush().await;
    print(&ready)?;
    tokio::spawn(shared.warn_if_pds_takes_larger_blobs());
    // A meter that is still held after a reload would go on being sent every charge.
    drop(shared);
    let reloader = Reloader {
        source,
        started_with: section,
        recorder,
        workers: Arc::clone(&workers),
        current,
    };
    tokio::spawn(Arc::new(reloader).run(hangup, reload_requests));

    let longest_write = setup.settings.body_timeout.saturating_add(setup.upstream_timeout);
    let result = accept_until_stopped(listener, &workers, signals, longest_write).await;
    journal.close();
    result
}

async fn accept_until_stopped(
    listener: TcpListener,
    workers: &[Worker],
    mut signals: Signals,
    longest_write: Duration,
) -> anyhow::Result<()> {
    let stop = watch::Sender::new(());
    for worker in workers.iter().cycle() {
        let (stream, peer) = tokio::select! {
            biased;
            accepted = connection::accept(&listener) => accepted,
            () = signals.next() => break,
        };
        if let Err(error) = worker.serve(stream, peer, stop.subscribe()) {
            tracing::warn!(%error, "cannot serve a connection");
        }
    }

    drop(listener);
    tracing::info!("finishing the requests in flight; a second signal stops at once");
    sleep(SETTLE).await;
    stop.send_replace(());
    tokio::select! {
        _ = timeout(longest_write, stop.closed()) => Ok(()),
        () = signals.next() => anyhow::bail!("stopped with requests in flight"),
    }
}

/// Answers until the process ends, so that the last requests can still be watched.
async fn serve_admin(listener: TcpListener, router: Router) {
    let never = watch::Sender::new(());
    loop {
        let (stream, _) = connection::accept(&listener).await;
        let (router, never) = (router.clone(), never.subscribe());
        tokio::spawn(async move {
            let handle = |request| router.clone().oneshot(request).map(|Ok(response)| response);
            connection::serve(stream, handle, || false, never).await;
        });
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
