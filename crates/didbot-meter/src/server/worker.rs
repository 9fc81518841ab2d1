//! A thread with a runtime and connections to the PDS of its own. A request stays on one thread
//! from its first byte to its last, which costs far less CPU than handing it between threads.

use std::{future, io, sync::Arc, thread};

use tokio::{
    runtime::{self, Handle, RuntimeMetrics},
    sync::watch,
};

use super::{connection, listener::Accepted};
use crate::proxy::{Proxy, Shared};

pub(super) struct Worker {
    runtime: Handle,
    /// All that follows from the config. Each request takes the current value, and keeps it to its
    /// end, so the value can be replaced while connections stay open.
    proxy: watch::Sender<Arc<Proxy>>,
}

impl Worker {
    /// The thread lasts as long as the process.
    pub(super) fn start(shared: Arc<Shared>) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let proxy = watch::Sender::new(Arc::new(Proxy::new(shared)));
        let worker = Self { runtime: runtime.handle().clone(), proxy };
        thread::Builder::new()
            .name("worker".into())
            .spawn(move || runtime.block_on(future::pending::<()>()))?;
        Ok(worker)
    }

    /// Later requests use `shared`, on connections that are open too.
    pub(super) fn switch_to(&self, shared: Arc<Shared>) {
        self.proxy.send_replace(Arc::new(Proxy::new(shared)));
    }

    pub(super) fn metrics(&self) -> RuntimeMetrics {
        self.runtime.metrics()
    }

    pub(super) fn serve(&self, accepted: Accepted, stop: watch::Receiver<()>) {
        let current = self.proxy.subscribe();
        accepted.spawn(&self.runtime, |caller, socket, place| async move {
            let caller = &caller;
            let handle = |request| {
                let proxy = Arc::clone(&current.borrow());
                async move { proxy.handle(request, caller).await }
            };
            connection::serve(caller, socket, &place, handle, stop).await;
        });
    }
}
