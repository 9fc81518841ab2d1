//! Says once what the host may have overlooked in its own setup.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    net::IpAddr,
    sync::{
        Once, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use http::Method;

use crate::write_meter::refusal::Cause;

pub(crate) struct Hints {
    layer_order: Once,
    no_address: Once,
    unknown_proxy: Once,
    patterns: Seen<4_096>,
    /// Callers choose these, so they are kept apart and cannot crowd a pattern out.
    paths: Seen<16>,
}

/// A write that matched none of the config's routes.
#[derive(Hash)]
pub(crate) struct UnlistedWrite<'a> {
    pub(crate) method: &'a Method,
    /// The router's pattern, or the request's path if there is none.
    pub(crate) path: &'a str,
    pub(crate) is_pattern: bool,
    pub(crate) has_payer: bool,
}

impl Hints {
    pub(super) fn new() -> Self {
        Self {
            layer_order: Once::new(),
            no_address: Once::new(),
            unknown_proxy: Once::new(),
            patterns: Seen::default(),
            paths: Seen::default(),
        }
    }

    pub(crate) fn layer_order(&self) {
        self.layer_order.call_once(|| {
            tracing::warn!(
                "a write reached the meter with no Account in its extensions. If it was \
                 authenticated, check the layer order: the auth layer must run first, so with axum \
                 add it after the meter's layer"
            );
        });
    }

    pub(crate) fn no_address(&self) {
        self.no_address.call_once(|| tracing::error!("{}", Cause::NoAddress));
    }

    pub(crate) fn unknown_proxy(&self, peer: IpAddr) {
        self.unknown_proxy.call_once(|| {
            tracing::warn!(
                %peer,
                "a private address forwards requests and is not trusted, so all its callers share \
                 one budget. If it is your proxy, add it to addresses.trusted_proxies"
            );
        });
    }

    /// Where the config lists no routes, every write is unlisted, and that is no cause for a warning.
    pub(crate) fn unlisted(&self, write: &UnlistedWrite<'_>, lists_routes: bool) {
        let is_new = match write.is_pattern {
            true => self.patterns.insert(write),
            false => self.paths.insert(write),
        };
        if !is_new {
            return;
        }
        let (method, path) = (write.method.as_str(), format!("{:.200}", write.path));
        let path = path.as_str();
        if !write.has_payer {
            tracing::warn!(
                method,
                path,
                "an unlisted write has no account, so it passes unmetered. If it was authenticated, \
                 run the auth layer before the meter. If not, list it with payer = \"address\" or \
                 \"nobody\""
            );
        } else if lists_routes {
            tracing::warn!(
                method,
                path,
                "an unlisted write is charged one op and its bytes. If its route was renamed, \
                 correct the path in [routes]"
            );
        } else {
            tracing::info!(method, path, "an unlisted write is charged one op and its bytes");
        }
    }
}

/// The hashes of at most `N` values. Every unlisted write looks here, so it takes no lock.
#[derive(Default)]
struct Seen<const N: usize>(OnceLock<Box<[AtomicU64]>>);

impl<const N: usize> Seen<N> {
    const PROBES: usize = 16;

    /// Whether `value` is new. Once there is no room, none is.
    fn insert(&self, value: impl Hash) -> bool {
        let slots = self.0.get_or_init(|| (0..N).map(|_| AtomicU64::new(0)).collect());
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(value).max(1);
        for slot in (0..Self::PROBES).map(|probe| &slots[(hash as usize % N + probe) % N]) {
            let taken = match slot.load(Relaxed) {
                0 => slot.compare_exchange(0, hash, Relaxed, Relaxed).err(),
                other => Some(other),
            };
            if taken.is_none_or(|other| other == hash) {
                return taken.is_none();
            }
        }
        false
    }
}

#[test]
fn each_value_is_new_once_until_there_is_no_room() {
    let seen = Seen::<16>::default();
    let new_among = |count| (0..count).filter(|value| seen.insert(value)).count();
    assert_eq!([new_among(10), new_among(10), new_among(1_000)], [10, 0, 6]);
}
