//! Accepts connections, and bounds their number.
//!
//! A connection's buffers have a fixed size, so that number bounds the proxy's memory and its open
//! files. When it is reached, the connections that have stalled longest make room for new ones.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::AbortHandle,
    time::{Instant, Interval, interval, sleep, timeout},
};

use crate::{
    counters,
    proxy::{Activity, Caller, Progress, Socket},
    throttle::Throttle,
};

const BACKLOG: u32 = 4096;
const RETRY: Duration = Duration::from_millis(50);
/// How long a connection may be silent, so also idle. The front must be the one to close an idle
/// connection, or a request that it sends at that moment is lost. Caddy keeps one for 120 seconds,
/// Traefik for 90 and nginx for 60.
const MAX_SILENCE: Duration = Duration::from_secs(150);
const SILENCE_CHECK: Duration = Duration::from_secs(5);
/// A shorter stall never has to make room. New callers wait in the backlog instead.
const MIN_STALL: Duration = Duration::from_millis(250);
/// After this, a read that waits for the PDS counts as stalled. A write never does.
const SLOW_ANSWER: Duration = Duration::from_secs(5);
/// An upload or a WebSocket that has moved within this time is still moving, however slowly.
const MAX_PAUSE: Duration = Duration::from_secs(30);
const SPARED_UPLOADS_PER_ACCOUNT: usize = 4;

pub(super) struct Listener {
    socket: TcpListener,
    max_connections: usize,
    places: Arc<Semaphore>,
    connections: Arc<Connections>,
    next_id: u64,
    silence_check: Interval,
}

#[derive(Default)]
struct Connections {
    /// By id, so the oldest come first.
    open: Mutex<BTreeMap<u64, (Arc<Caller>, AbortHandle)>>,
    is_full: AtomicBool,
}

/// A connection that has a place, and that no task serves yet.
pub(super) struct Accepted {
    stream: TcpStream,
    peer: SocketAddr,
    place: Place,
}

/// One of a listener's places for a connection, which is free again when this is dropped.
pub(super) struct Place {
    id: u64,
    connections: Arc<Connections>,
    _permit: OwnedSemaphorePermit,
}

impl Listener {
    pub(super) fn bind(address: SocketAddr, max_connections: usize) -> anyhow::Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        Ok(Self {
            socket: listen().with_context(|| format!("cannot listen on {address}"))?,
            max_connections,
            places: Arc::new(Semaphore::new(max_connections)),
            connections: Arc::default(),
            next_id: 0,
            silence_check: interval(SILENCE_CHECK),
        })
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Waits for a caller, and for a place for it. Silent connections are closed meanwhile.
    pub(super) async fn accept(&mut self) -> Accepted {
        static LOG: Throttle = Throttle::new();

        let (stream, peer) = loop {
            let accepted = tokio::select! {
                accepted = self.socket.accept() => accepted,
                now = self.silence_check.tick() => {
                    self.close("silent", |open| silent(open, now));
                    continue;
                }
            };
            match accepted {
                Ok(accepted) => break accepted,
                Err(error) if LOG.is_due() => tracing::warn!(%error, "cannot accept a connection"),
                Err(_) => {}
            }
            // The cause is most often that there are no files left.
            self.make_room();
            sleep(RETRY).await;
        };
        stream.set_nodelay(true).ok();
        // Or the kernel would keep megabytes for each caller that does not read.
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&stream).set_tcp_notsent_lowat(64 * 1024).ok();

        let _permit = self.free_place().await;
        self.next_id += 1;
        let place = Place { id: self.next_id, connections: Arc::clone(&self.connections), _permit };
        Accepted { stream, peer, place }
    }

    async fn free_place(&self) -> OwnedSemaphorePermit {
        static LOG: Throttle = Throttle::new();

        if let Ok(permit) = Arc::clone(&self.places).try_acquire_owned() {
            return permit;
        }
        if LOG.is_due() {
            let max = self.max_connections;
            tracing::warn!("all {max} connections are in use, so those that stall are closed");
        }
        self.connections.is_full.store(true, Relaxed);
        loop {
            self.make_room();
            if let Ok(Ok(permit)) = timeout(RETRY, Arc::clone(&self.places).acquire_owned()).await {
                self.connections.is_full.store(false, Relaxed);
                return permit;
            }
        }
    }

    fn make_room(&self) {
        self.close("full", |open| longest_stalled(open, self.max_connections, Instant::now()));
    }

    /// Closes the connections at the indexes that `choose` gives.
    fn close(&self, reason: &'static str, choose: impl FnOnce(&[Progress]) -> Vec<usize>) {
        let (progress, tasks): (Vec<_>, Vec<_>) = {
            let open = self.connections.open.lock();
            open.values().map(|(caller, task)| (caller.progress(), task.clone())).unzip()
        };
        for index in choose(&progress) {
            tasks[index].abort();
            counters::closed_connections(reason).increment(1);
        }
    }
}

impl Accepted {
    /// Serves the connection in a task of `runtime`.
    pub(super) fn spawn<F: Future<Output = ()> + Send + 'static>(
        self,
        runtime: &Handle,
        serve: impl FnOnce(Arc<Caller>, Socket, Place) -> F,
    ) {
        let Self { stream, peer, place } = self;
        let stream = stream.into_std().and_then(|stream| {
            let _in_runtime = runtime.enter();
            TcpStream::from_std(stream)
        });
        let (caller, socket) = match stream {
            Ok(stream) => Caller::new(stream, peer),
            Err(error) => return tracing::warn!(%error, "cannot serve a connection"),
        };
        let (id, connections) = (place.id, Arc::clone(&place.connections));
        let serve = serve(Arc::clone(&caller), socket, place);
        // Locked first, so that a task that ends at once finds its entry.
        let mut open = connections.open.lock();
        open.insert(id, (caller, runtime.spawn(serve).abort_handle()));
    }
}

impl Place {
    /// Whether another caller waits for a place.
    pub(super) fn is_wanted(&self) -> bool {
        self.connections.is_full.load(Relaxed)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.connections.open.lock().remove(&self.id);
    }
}

/// The connections whose callers have neither sent nor read for [`MAX_SILENCE`], though it was
/// their turn.
fn silent(open: &[Progress], now: Instant) -> Vec<usize> {
    let is_silent = |progress: &Progress| {
        let is_callers_turn = match progress.activity {
            Activity::Accepted | Activity::Open => true,
            Activity::Request | Activity::Write { .. } => progress.is_awaited,
            Activity::WebSocket => false,
        };
        (is_callers_turn || progress.is_blocked) && progress.moved_at + MAX_SILENCE <= now
    };
    (0..open.len()).filter(|&index| is_silent(&open[index])).collect()
}

/// The next few connections that must make room. `open` has the oldest first.
///
/// A quarter of all places is spared for quiet WebSockets, and an eighth for accounts' uploads that
/// keep moving. Anyone can have more of those, so the others count as stalled.
fn longest_stalled(open: &[Progress], max_connections: usize, now: Instant) -> Vec<usize> {
    let (mut websockets, mut uploads) = (max_connections / 4, max_connections / 8);
    let mut uploads_of_account = HashMap::new();
    let spare = |places: &mut usize| places.checked_sub(1).map(|left| *places = left).is_some();

    let mut stalled_since = |progress: &Progress| {
        let is_moving = now < progress.moved_at + MAX_PAUSE;
        let is_spared = match progress.activity {
            Activity::Accepted => true,
            Activity::Request if !progress.is_awaited => {
                return Some(progress.behind_since + SLOW_ANSWER);
            }
            Activity::Write { .. } if !progress.is_awaited && !progress.is_blocked => true,
            Activity::Write { account: Some(account) } if is_moving => {
                spare(uploads_of_account.entry(account).or_insert(SPARED_UPLOADS_PER_ACCOUNT))
                    && spare(&mut uploads)
            }
            Activity::WebSocket if is_moving || !progress.is_blocked => spare(&mut websockets),
            _ => false,
        };
        (!is_spared).then_some(progress.behind_since)
    };
    let mut stalled: Vec<(Instant, usize)> = (0..open.len())
        .filter_map(|index| Some((stalled_since(&open[index])?, index)))
        .filter(|(since, _)| *since + MIN_STALL <= now)
        .collect();
    stalled.sort_unstable();
    stalled.into_iter().take(max_connections.div_ceil(32)).map(|(_, index)| index).collect()
}

#[cfg(test)]
mod tests {
    use super::{Activity::*, *};

    const UPLOAD: Activity = Write { account: Some(1) };

    /// Each is an activity, whether its body is awaited, and the milliseconds since it moved.
    fn open<const N: usize>(connections: [(Activity, bool, u64); N]) -> ([Progress; N], Instant) {
        let now = Instant::now() + Duration::from_secs(3_600);
        let progress = connections.map(|(activity, is_awaited, millis)| {
            let moved_at = now - Duration::from_millis(millis);
            Progress {
                activity,
                is_awaited,
                is_blocked: false,
                is_forwarded: false,
                moved_at,
                behind_since: moved_at,
            }
        });
        (progress, now)
    }

    #[test]
    fn an_idle_connection_outlasts_the_two_minutes_that_caddy_keeps_it() {
        let (open, now) = open([(Open, false, 130_000), (Open, false, 150_000)]);
        assert_eq!(silent(&open, now), [1]);
    }

    #[test]
    fn silence_ends_a_stalled_body_and_a_caller_that_does_not_read_but_no_quiet_websocket() {
        let kinds = [(Request, true), (UPLOAD, true), (UPLOAD, false), (WebSocket, false)];
        let (mut open, now) = open(kinds.map(|(kind, is_awaited)| (kind, is_awaited, 200_000)));
        assert_eq!(silent(&open, now), [0, 1]);
        open[3].is_blocked = true;
        assert_eq!(silent(&open, now), [0, 1, 3]);
    }

    #[test]
    fn what_has_stalled_longest_makes_room_first() {
        let (open, now) = open([
            (Open, false, 1_000),
            (Request, true, 3_000),
            (Request, true, 100),
            (UPLOAD, true, 40_000),
            (Request, false, 4_000),
            (Request, false, 7_000),
            (Write { account: None }, true, 500),
        ]);
        assert_eq!(longest_stalled(&open, 1_024, now), [3, 1, 5, 0, 6]);
        assert_eq!(longest_stalled(&open, 64, now), [3, 1]);
    }

    #[test]
    fn a_write_that_waits_for_the_meter_or_the_pds_never_makes_room() {
        let (open, now) = open([(UPLOAD, false, 50_000), (Accepted, false, 50_000)]);
        assert!(longest_stalled(&open, 2, now).is_empty());
    }

    #[test]
    fn only_the_oldest_websockets_and_a_few_uploads_of_each_account_are_spared() {
        let (websockets, now) = open([(WebSocket, false, 900_000); 17]);
        assert_eq!(longest_stalled(&websockets, 64, now), [16]);

        let (mut uploads, now) = open([(UPLOAD, true, 10_000); 6]);
        uploads[5].activity = Write { account: Some(2) };
        assert_eq!(longest_stalled(&uploads, 64, now), [4]);
    }
}
