//! `didbot-meter serve`: starts the workers and the listeners, and stops them on a signal.

mod connection;
mod listener;
mod log;
mod reload;
mod worker;

use std::{
    num::NonZeroUsize, path::PathBuf, process::ExitCode, sync::Arc, thread::available_parallelism,
    time::Duration,
};

use axum::Router;
use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{
    runtime::Handle,
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tower::ServiceExt;

use self::{
    listener::Listener,
    reload::{Reloader, Source},
    worker::Worker,
};
use crate::{
    admin::{self, Admin, Metrics, history::History},
    cli::output::print,
    counters,
    journal::{Journal, recorder::Recorder},
    proxy::Shared,
    setup::{Flags, Setup},
};

/// Lets the workers read the requests that came just before the signal.
const SETTLE: Duration = Duration::from_millis(100);
/// One worker forwards many times the writes that a PDS can store, and each takes memory.
const MAX_WORKERS: usize = 4;
const MAX_ADMIN_CONNECTIONS: usize = 32;

pub(crate) async fn run(file: Option<PathBuf>, flags: Flags) -> anyhow::Result<ExitCode> {
    let log = log::start()?;
    let error = serve(Source { file, flags }).await.err();
    let code = if error.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    log::finish(log, error);
    Ok(code)
}

async fn serve(source: Source) -> anyhow::Result<()> {
    // Until it has a handler, SIGHUP ends the process.
    let hangup = signal(SignalKind::hangup())?;
    let setup = source.read()?;
    let started_with = setup.config.proxy.clone();
    let threads = available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_WORKERS);
    let max_connections = max_connections(&setup, threads)?;
    let listener = Listener::bind(setup.listen, max_connections)?;
    let admin_listener = setup
        .admin_listen
        .map(|address| Listener::bind(address, MAX_ADMIN_CONNECTIONS))
        .transpose()?;

    // The meter registers its metrics as it is built.
    let exporter =
        setup.admin_listen.map(|_| PrometheusBuilder::new().install_recorder()).transpose()?;
    counters::start_at_zero();
    let journal = Arc::new(Journal::open(started_with.state_dir.clone(), setup.keep()));
    let history = (exporter.is_some() || journal.has_file()).then(|| Arc::new(History::new()));
    let observer = history.clone().map(|history| history as _);
    let recorder = Arc::new(Recorder::start(&setup.config, Arc::clone(&journal), observer)?);
    // A held write keeps its connection, and must leave room for others.
    recorder.meter.set_max_held(max_connections.div_ceil(2));
    let current = watch::Sender::new(reload::current(&setup, Shared::new(&setup, recorder)?));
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

    let shared = Arc::clone(&current.borrow().shared);
    let workers = (0..threads)
        .map(|_| Worker::start(Arc::clone(&shared)))
        .collect::<Result<Arc<[_]>, _>>()?;
    let mut signals = Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);

    let mut ready = format!("listening on http://{}\n", listener.address()?);
    if let Some(((listener, exporter), admin)) = admin_listener.zip(exporter).zip(admin.clone()) {
        ready += &format!("admin on http://{}\n", listener.address()?);
        let metrics = Metrics { exporter, workers: workers.iter().map(Worker::metrics).collect() };
        tokio::spawn(serve_admin(listener, admin::router(admin, metrics)));
    }
    if let Some(admin) = admin.filter(|_| journal.has_file()) {
        tokio::spawn(admin.collect_handles());
    }
    tracing::info!(upstream = %setup.upstream, enforced = shared.meter.is_enforced(), "metering");
    print(&ready)?;
    tokio::spawn(shared.warn_if_pds_takes_larger_blobs());
    let reloader = Reloader { source, started_with, workers: Arc::clone(&workers), current };
    tokio::spawn(reloader.run(hangup, reload_requests));

    let stop = watch::Sender::new(());
    accept_until_signal(listener, &workers, &mut signals, &stop).await;
    tracing::info!("finishing the requests in flight; a second signal stops at once");
    shared.meter.set_max_held(0);
    journal.free_reserve();
    sleep(SETTLE).await;
    stop.send_replace(());
    let longest_write = setup.config.limits.body_timeout.0.saturating_add(setup.upstream_timeout);
    let result = tokio::select! {
        _ = timeout(longest_write, stop.closed()) => Ok(()),
        () = signals.next() => Err(anyhow::anyhow!("stopped with requests in flight")),
    };
    journal.close();
    result
}

/// `proxy.max_connections`, or fewer if the process may not open enough files.
fn max_connections(setup: &Setup, workers: usize) -> anyhow::Result<usize> {
    /// The caller's socket, the PDS's, and an idle one to the PDS.
    const FILES_PER_CONNECTION: usize = 3;
    let own_files = 24 + 4 * workers;

    let files = usize::try_from(rlimit::increase_nofile_limit(u64::MAX)?).unwrap_or(usize::MAX);
    let possible = (files.saturating_sub(own_files) / FILES_PER_CONNECTION).max(1);
    if possible < setup.max_connections {
        tracing::warn!(
            "only {files} files may be open, which is enough for {possible} connections; \
             raise that limit, as with LimitNOFILE"
        );
    }
    Ok(possible.min(setup.max_connections))
}

async fn accept_until_signal(
    mut listener: Listener,
    workers: &[Worker],
    signals: &mut Signals,
    stop: &watch::Sender<()>,
) {
    for worker in workers.iter().cycle() {
        tokio::select! {
            accepted = listener.accept() => worker.serve(accepted, stop.subscribe()),
            () = signals.next() => break,
        }
    }
}

/// Answers until the process ends, so that the last requests can still be watched.
async fn serve_admin(mut listener: Listener, router: Router) {
    let never = watch::Sender::new(());
    loop {
        let (router, never) = (router.clone(), never.subscribe());
        listener.accept().await.spawn(&Handle::current(), |caller, socket, place| async move {
            let handle =
                |request| router.clone().oneshot(request).map(|Ok(response)| response).boxed();
            connection::serve(&caller, socket, &place, handle, never).await;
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
