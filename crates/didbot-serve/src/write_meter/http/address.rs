//! Finds the address of a caller that has no account.

use std::net::{IpAddr, SocketAddr};

use http::{Extensions, HeaderMap, HeaderName};

use crate::write_meter::config::AddressesSection;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// The nearest hop of a request that is not a trusted proxy.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Caller {
    pub(super) address: IpAddr,
    /// Whether it says that it forwards for someone else, which is not believed.
    forwards: bool,
}

impl Caller {
    /// Each proxy appends the peer that it saw to `X-Forwarded-For`. So the header is read from
    /// its end, and only for as long as a trusted proxy has written it.
    pub(super) fn behind(peer: IpAddr, headers: &HeaderMap, addresses: &AddressesSection) -> Self {
        let lines = headers.get_all(X_FORWARDED_FOR).into_iter().rev();
        let mut address = peer.to_canonical();
        for entry in lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b',')) {
            if !addresses.trusted_proxies.iter().any(|range| range.contains(&address)) {
                return Self { address, forwards: true };
            }
            // Whatever comes before an entry such as `unknown` may be the caller's own text.
            let Some(earlier) = parse(entry) else { break };
            address = earlier.to_canonical();
        }
        Self { address, forwards: false }
    }

    /// Whether it is most likely the host's own proxy, left out of `trusted_proxies`.
    pub(super) fn is_unknown_proxy(&self) -> bool {
        let is_private = match self.address {
            IpAddr::V4(address) => {
                let is_carrier_nat = matches!(address.octets(), [100, 64..128, ..]);
                address.is_private() || address.is_link_local() || is_carrier_nat
            }
            IpAddr::V6(address) => address.is_unique_local() || address.is_unicast_link_local(),
        };
        self.forwards && (is_private || self.address.is_loopback())
    }
}

/// The other end of the request's connection, if the server has told it.
pub(super) fn peer(extensions: &Extensions) -> Option<IpAddr> {
    let peer = extensions.get::<SocketAddr>();
    #[cfg(feature = "axum")]
    let peer = {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        let real = extensions.get().map(|ConnectInfo(peer)| peer);
        real.or_else(|| extensions.get().map(|MockConnectInfo(peer)| peer)).or(peer)
    };
    peer.map(SocketAddr::ip)
}

/// Some proxies add a port, or put an IPv6 address in brackets.
fn parse(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry.trim_ascii()).ok()?;
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    bare.parse().ok().or_else(|| Some(text.parse::<SocketAddr>().ok()?.ip()))
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;

    use super::*;

    fn caller(peer: &str, lines: &[&[u8]]) -> Caller {
        let mut addresses = AddressesSection::default();
        addresses.trusted_proxies.push("10.0.0.0/8".parse().unwrap());
        let line = |line: &&[u8]| (X_FORWARDED_FOR, HeaderValue::from_bytes(line).unwrap());
        Caller::behind(peer.parse().unwrap(), &lines.iter().map(line).collect(), &addresses)
    }

    #[test]
    fn the_caller_is_the_last_hop_that_is_not_trusted() {
        let cases: [(&str, &[&[u8]], &str); 12] = [
            ("192.0.2.1", &[b"192.0.2.9"], "192.0.2.1"),
            ("127.0.0.1", &[], "127.0.0.1"),
            ("127.0.0.1", &[b"192.0.2.9, 192.0.2.1"], "192.0.2.1"),
            ("127.0.0.1", &[b"192.0.2.9", b"192.0.2.1 ,\t10.1.1.1", b"10.2.2.2"], "192.0.2.1"),
            ("127.0.0.1", &[b"\xff\", 192.0.2.1"], "192.0.2.1"),
            ("::ffff:127.0.0.1", &[b"192.0.2.1, ::ffff:10.1.1.1"], "192.0.2.1"),
            ("::1", &[b"192.0.2.1:4711"], "192.0.2.1"),
            ("::1", &[b"[2001:db8::1]:4711"], "2001:db8::1"),
            ("::1", &[b"[2001:db8::1]"], "2001:db8::1"),
            ("127.0.0.1", &[b"10.1.1.1, 10.2.2.2"], "10.1.1.1"),
            ("127.0.0.1", &[b"192.0.2.9, unknown, 10.1.1.1"], "10.1.1.1"),
            ("127.0.0.1", &[b"192.0.2.9,"], "127.0.0.1"),
        ];
        for (peer, lines, expected) in cases {
            assert_eq!(caller(peer, lines).address.to_string(), expected, "{peer} {lines:?}");
        }
    }

    #[test]
    fn only_a_private_hop_that_forwards_looks_like_a_proxy() {
        assert!(caller("172.17.0.1", &[b"192.0.2.1"]).is_unknown_proxy());
        assert!(caller("127.0.0.1", &[b"192.0.2.1, fd00::1"]).is_unknown_proxy());
        assert!(!caller("172.17.0.1", &[]).is_unknown_proxy());
        assert!(!caller("192.0.2.1", &[b"192.0.2.9"]).is_unknown_proxy());
    }
}
