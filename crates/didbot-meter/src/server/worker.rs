//! A thread with a runtime and connections to the PDS of its own. A request stays on one thread
//! from its first byte to its last, which costs far less CPU than handing it between threads.

use std::{
    future, io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    thread,
};

use axum_core::body::Body;
use futures_util::{FutureExt, future::BoxFuture};
use http::Response;
use tokio::{
    runtime::{self, Handle, RuntimeMetrics},
    sync::watch,
};

use super::{
    connection,
    listener::{Accepted, Place},
};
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

    pub(super) fn serve(&self, accepted: Accepted, stop: watch::Receiver<()>) {
        let current = self.proxy.subscribe();
        accepted.spawn(&self.runtime, |caller, socket, place| async move {
            let place = Arc::new(place);
            let handle = |request| {
                let (proxy, own) = (Arc::clone(&current.borrow()), Arc::clone(&caller));
                let answer = Box::pin(async move { proxy.handle(request, &own).await });
                Answering { answer: Some(answer), caller: &caller, place: &place }
            };
            connection::serve(&caller, socket, &place, handle, stop).await;
        });
    }
}

/// A request's future. If its connection ends once it is forwarded, it goes on in a task of its own.
///
/// Only the PDS's answer gives back what a rejected call took of a shared bucket. Without it, callers
/// that hang up could use up the day's sign-ups with no invite code.
struct Answering<'a> {
    /// `None` once it has ended.
    answer: Option<BoxFuture<'static, Response<Body>>>,
    caller: &'a Caller,
    /// The task keeps it, so that such requests are bounded as connections are.
    place: &'a Arc<Place>,
}

impl Future for Answering<'_> {
    type Output = Response<Body>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let response = ready!(self.answer.as_mut().expect("it has not ended").poll_unpin(cx));
        self.answer = None;
        Poll::Ready(response)
    }
}

impl Drop for Answering<'_> {
    fn drop(&mut self) {
        if let Some(answer) = self.answer.take().filter(|_| self.caller.progress().is_forwarded) {
            let place = Arc::clone(self.place);
            tokio::spawn(answer.map(|_| drop(place)));
        }
    }
}
