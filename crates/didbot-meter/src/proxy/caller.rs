//! What the proxy knows about the other end of a connection.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::HeaderValue;

pub(crate) struct Caller {
    /// As it is appended to `X-Forwarded-For`.
    pub(super) address: HeaderValue,
    is_writing: AtomicBool,
    /// Whether the write's body has more to come, which has not arrived yet.
    is_awaited: AtomicBool,
    has_sent_more: AtomicBool,
}

impl Caller {
    pub(crate) fn new(address: IpAddr) -> Arc<Self> {
        let address = HeaderValue::try_from(address.to_canonical().to_string());
        Arc::new(Self {
            address: address.expect("an IP address is a header value"),
            is_writing: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            has_sent_more: AtomicBool::new(false),
        })
    }

    /// Whether a write is in flight that has not stalled: its body is complete, or more of it has
    /// arrived since the last time that this was asked.
    pub(crate) fn has_live_write(&self) -> bool {
        let has_sent_more = self.has_sent_more.swap(false, Relaxed);
        self.is_writing.load(Relaxed) && (has_sent_more || !self.is_awaited.load(Relaxed))
    }

    /// Notes that a write is in flight until the guard is dropped.
    pub(super) fn start_write(&self) -> WriteGuard<'_> {
        self.is_writing.store(true, Relaxed);
        WriteGuard(self)
    }

    /// Notes whether more of the body was there when it was read.
    pub(super) fn note_read(&self, has_more: bool) {
        self.is_awaited.store(!has_more, Relaxed);
        if has_more {
            self.has_sent_more.store(true, Relaxed);
        }
    }
}

pub(super) struct WriteGuard<'a>(&'a Caller);

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        self.0.is_writing.store(false, Relaxed);
    }
}
