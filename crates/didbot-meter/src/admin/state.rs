//! What the admin listener's answers are made from.

use std::{path::PathBuf, sync::Arc};

use didbot_serve::write_meter::{Config, WriteMeter};
use tokio::sync::{mpsc, oneshot, watch};

use super::{census::Census, handles::Handles, history::History};
use crate::{journal::Journal, pds::Client, proxy::Shared};

/// What the proxy runs on now. A reload replaces it.
#[derive(Clone)]
pub(crate) struct Current {
    pub(crate) shared: Arc<Shared>,
    pub(crate) config: Arc<Config>,
    pub(crate) upstream: Arc<Client>,
    /// Why the last reload failed, if it did. The file is then not what the proxy runs on.
    pub(crate) reload_error: Option<String>,
}

impl Current {
    pub(super) fn meter(&self) -> &WriteMeter {
        &self.shared.meter
    }
}

/// Asks for a reload, and is told why it failed.
pub(crate) type ReloadRequest = oneshot::Sender<Result<(), String>>;

pub(crate) struct Admin {
    current: watch::Receiver<Current>,
    /// It is absolute, so that the commands on the page work in any folder.
    pub(super) config_file: Option<PathBuf>,
    pub(super) reloads: mpsc::Sender<ReloadRequest>,
    pub(super) journal: Arc<Journal>,
    pub(super) history: Arc<History>,
    pub(super) handles: Handles,
    pub(super) census: Census,
}

impl Admin {
    pub(crate) fn new(
        current: watch::Receiver<Current>,
        config_file: Option<&PathBuf>,
        reloads: mpsc::Sender<ReloadRequest>,
        journal: Arc<Journal>,
        history: Arc<History>,
    ) -> Arc<Self> {
        let config_file = config_file.and_then(|file| std::path::absolute(file).ok());
        let (handles, census) = (Handles::new(Arc::clone(&journal)), Census::default());
        Arc::new(Self { current, config_file, reloads, journal, history, handles, census })
    }

    pub(super) fn current(&self) -> Current {
        self.current.borrow().clone()
    }

    fn pds(&self) -> Arc<Client> {
        Arc::clone(&self.current.borrow().upstream)
    }

    /// Keeps learning the handles of the accounts that write, so that the journal has them.
    pub(crate) async fn collect_handles(self: Arc<Self>) {
        self.handles.collect(&self.history, || self.pds()).await;
    }

    pub(super) async fn count_accounts(self: Arc<Self>) {
        self.census.keep_counting(|| self.pds()).await;
    }
}
