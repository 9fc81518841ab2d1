//! SIGHUP: reads the config again, and reloads the meter in place.

use std::{path::PathBuf, sync::Arc};

use anyhow::Context;
use didbot_serve::write_meter::config::ProxySection;
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
};

use super::worker::Worker;
use crate::{
    admin::{Current, ReloadRequest},
    cli::check,
    proxy::Shared,
    setup::{Flags, Setup},
    template,
};

/// Where the config comes from.
pub(super) struct Source {
    pub(super) file: Option<PathBuf>,
    pub(super) flags: Flags,
}

impl Source {
    pub(super) fn read(&self) -> anyhow::Result<Setup> {
        let config = match &self.file {
            Some(file) => {
                template::read_whole(file)?.parse().with_context(|| file.display().to_string())?
            }
            None => template::without_file().parse()?,
        };
        let setup = Setup::new(config, self.flags.clone())?;
        for warning in check::warnings(&setup, true).0 {
            tracing::warn!("{warning}");
        }
        Ok(setup)
    }
}

pub(super) fn current(setup: &Setup, shared: Shared) -> Current {
    Current {
        upstream: Arc::new(shared.connect()),
        shared: Arc::new(shared),
        config: Arc::new(setup.config.clone()),
        reload_error: None,
    }
}

pub(super) struct Reloader {
    pub(super) source: Source,
    /// `[proxy]` as it was at the start.
    pub(super) started_with: ProxySection,
    pub(super) workers: Arc<[Worker]>,
    pub(super) current: watch::Sender<Current>,
}

impl Reloader {
    /// One reload runs at a time. Signals that come during it cause one more.
    pub(super) async fn run(self, mut hangup: Signal, mut requests: mpsc::Receiver<ReloadRequest>) {
        loop {
            let request = tokio::select! {
                Some(()) = hangup.recv() => None,
                Some(request) = requests.recv() => Some(request),
                else => return,
            };
            let outcome = self.reload().await.map_err(|error| format!("{error:#}"));
            if let Err(reason) = &outcome {
                self.current.send_modify(|current| current.reload_error = Some(reason.clone()));
                tracing::error!("the config was not reloaded, and nothing has changed: {reason}");
            }
            if let Some(request) = request {
                request.send(outcome).ok();
            }
        }
    }

    async fn reload(&self) -> anyhow::Result<()> {
        let shared = Arc::clone(&self.current.borrow().shared);
        // The journal's calls are restored under one config.
        shared.recorder.restored().await;
        let setup = self.source.read()?;
        let current = current(&setup, shared.reload(&setup)?);
        for worker in self.workers.iter() {
            worker.switch_to(Arc::clone(&current.shared));
        }
        let enforced = current.shared.meter.is_enforced();
        self.current.send_replace(current);

        let (old, new) = (&self.started_with, &setup.config.proxy);
        let changes = [
            ("listen", old.listen != new.listen && self.source.flags.listen.is_none()),
            ("admin_listen", old.admin_listen != new.admin_listen),
            ("state_dir", old.state_dir != new.state_dir),
            ("max_connections", old.max_connections != new.max_connections),
            ("keep", old.keep != new.keep),
        ];
        for (key, _) in changes.into_iter().filter(|(_, has_changed)| *has_changed) {
            tracing::warn!("proxy.{key} has changed, which takes effect only at a restart");
        }
        tracing::info!(upstream = %setup.upstream, enforced, "reloaded");
        Ok(())
    }
}
