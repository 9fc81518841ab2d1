//! The other end of a connection: its socket, what it is doing, and how well it keeps up.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use http::HeaderValue;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
    time::Instant,
};

/// The time that one byte makes up for. A caller that moves less than 64 kB a second falls behind.
const TIME_PER_BYTE: Duration = Duration::from_nanos(15_625);

pub(crate) struct Caller {
    pub(super) peer: SocketAddr,
    /// As it is appended to `X-Forwarded-For`.
    pub(super) address: HeaderValue,
    state: Mutex<State>,
}

struct State {
    /// It is there for as long as the [`Socket`] is.
    stream: Option<TcpStream>,
    progress: Progress,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    pub(crate) activity: Activity,
    /// Whether the request's body has more to come, which has not arrived yet.
    pub(crate) is_awaited: bool,
    /// Whether the caller has yet to read what it was sent.
    pub(crate) is_blocked: bool,
    /// Whether the request has been charged, and is on its way to the PDS.
    pub(crate) is_forwarded: bool,
    /// When a byte last moved, or the activity began.
    pub(crate) moved_at: Instant,
    /// Like `moved_at`, but a few bytes advance it only a little. So a trickle counts as a stall.
    pub(crate) behind_since: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// No worker has looked at the connection yet.
    Accepted,
    /// It is reading an answer, or is between requests.
    Open,
    /// Its request has no answer yet.
    Request,
    /// The same, for a metered request. `account` is a hash of its verified account.
    Write {
        account: Option<u64>,
    },
    WebSocket,
}

impl Caller {
    pub(crate) fn new(stream: TcpStream, peer: SocketAddr) -> (Arc<Self>, Socket) {
        let address = HeaderValue::try_from(peer.ip().to_canonical().to_string());
        let now = Instant::now();
        let progress = Progress {
            activity: Activity::Accepted,
            is_awaited: false,
            is_blocked: false,
            is_forwarded: false,
            moved_at: now,
            behind_since: now,
        };
        let caller = Arc::new(Self {
            peer,
            address: address.expect("an IP address is a header value"),
            state: Mutex::new(State { stream: Some(stream), progress }),
        });
        (Arc::clone(&caller), Socket(caller))
    }

    pub(crate) fn progress(&self) -> Progress {
        self.state.lock().progress
    }

    pub(crate) fn begin(&self, activity: Activity) {
        let now = Instant::now();
        let progress = &mut self.state.lock().progress;
        *progress = Progress {
            activity,
            is_awaited: false,
            is_forwarded: false,
            moved_at: now,
            behind_since: now,
            ..*progress
        };
    }

    /// Notes what the request in flight has turned out to be.
    pub(super) fn continue_as(&self, activity: Activity) {
        self.state.lock().progress.activity = activity;
    }

    pub(super) fn note_forwarded(&self) {
        self.state.lock().progress.is_forwarded = true;
    }

    /// Notes whether the request now waits for more of its body.
    pub(super) fn set_awaited(&self, is_awaited: bool) {
        let progress = &mut self.state.lock().progress;
        if is_awaited && !progress.is_awaited {
            progress.moved_at = Instant::now();
        }
        progress.is_awaited = is_awaited;
    }

    /// Whether the runtime has been told that the caller closed its end. hyper learns that only
    /// once it has read all that came before.
    pub(super) fn has_hung_up(&self) -> bool {
        self.state.lock().stream.as_ref().is_none_or(|stream| {
            let readiness = pin!(stream.ready(Interest::READABLE)).now_or_never();
            readiness.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()))
        })
    }

    /// Asks the kernel whether the caller's close is the next thing to read. That close can wait
    /// behind a large body, and so arrive only with its last bytes.
    pub(super) fn is_at_end(&self) -> bool {
        self.state.lock().stream.as_ref().is_none_or(|stream| {
            matches!(SockRef::from(stream).peek(&mut [MaybeUninit::uninit()]), Ok(0))
        })
    }
}

impl Progress {
    fn add(&mut self, bytes: usize) {
        if bytes > 0 {
            let made_up = TIME_PER_BYTE * u32::try_from(bytes).unwrap_or(u32::MAX);
            self.moved_at = Instant::now();
            self.behind_since = self.moved_at.min(self.behind_since + made_up);
        }
    }
}

/// A caller's connection, which notes its progress. Dropping it closes the connection.
pub(crate) struct Socket(Arc<Caller>);

impl Socket {
    fn poll<T>(
        &self,
        poll: impl FnOnce(Pin<&mut TcpStream>, &mut Progress) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let State { stream, progress } = &mut *self.0.state.lock();
        poll(Pin::new(stream.as_mut().expect("only a drop takes it")), progress)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.0.state.lock().stream = None;
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(|stream, progress| {
            let before = buffer.filled().len();
            let polled = stream.poll_read(cx, buffer);
            progress.add(buffer.filled().len() - before);
            polled
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(|stream, progress| {
            let polled = stream.poll_write_vectored(cx, slices);
            progress.is_blocked = polled.is_pending();
            if let Poll::Ready(Ok(bytes)) = polled {
                progress.add(bytes);
            }
            polled
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(|stream, _| stream.poll_shutdown(cx))
    }
}
