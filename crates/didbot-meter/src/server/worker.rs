//! A thread with a runtime and connections to the PDS of its own. A request stays on one thread
//! from its first byte to its last, which costs far less CPU than handing it between threads.

use std::{future, io, net::SocketAddr, sync::Arc, thread};

use tokio::{
    net::TcpStream,
    runtime::{self, Handle, RuntimeMetrics},
    sync::watch,
};

use super::connection;
use crate::proxy::{Caller, Proxy, Shared};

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

    pub(super) fn serve(
        &self,
        stream: TcpStream,
        peer: SocketAddr,
        stop: watch::Receiver<()>,
    ) -> io::Result<()> {
        let (current, stream) = (self.proxy.subscribe(), stream.into_std()?);
        let stream = {
            let _on_worker = self.runtime.enter();
            TcpStream::from_std(stream)?
        };
        self.runtime.spawn(async move {
            let caller = &Caller::new(peer.ip());
            let handle = |request| {
                let proxy = Arc::clone(&current.borrow());
                async move { proxy.handle(request, caller).await }
            };
            connection::serve(stream, handle, || caller.has_live_write(), stop).await;
        });
        Ok(())
    }
}
