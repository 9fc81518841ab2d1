//! Gives a request the head that the PDS will see, before it is priced: what was priced is then
//! what is forwarded.

use bytes::{BufMut, BytesMut};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Uri, Version,
    header::{CONNECTION, EXPECT, Entry, HOST, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};

use crate::pds::X_FORWARDED_FOR;

pub(super) fn prepare(head: &mut Parts, peer: &HeaderValue) -> Result<(), &'static str> {
    let target = head.uri.path_and_query().filter(|_| head.method != Method::CONNECT);
    let target = target.ok_or("The request's target must be a path")?;

    // A no-break space anywhere sends the PDS's router to a lenient URL parser, which would find a
    // route where the meter found none: it turns backslashes, and skips a leading `//user@host`.
    let path = target.path();
    if path.contains('\\') || !path.is_ascii() {
        return Err("A path may hold neither a backslash nor raw non-ASCII bytes");
    }
    if path.starts_with("//") && !target.as_str().is_ascii() {
        return Err("A target that starts with two slashes may not hold raw non-ASCII bytes");
    }

    if let Some(authority) = head.uri.authority() {
        if let Ok(host) = authority.as_str().parse() {
            head.headers.entry(HOST).or_insert(host);
        }
        head.uri = Uri::from(target.clone());
    }

    // After any other upgrade, h2c for one, writes could pass unseen.
    let is_websocket = head.method == Method::GET
        && head
            .headers
            .get(UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && connection_options(&head.headers).any(|option| option.eq_ignore_ascii_case("upgrade"));
    remove_hop_by_hop(&mut head.headers);
    if is_websocket {
        head.headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        head.headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }

    // A caller on HTTP/1.0 sends its body without waiting to be asked.
    if head.version == Version::HTTP_10 {
        head.headers.remove(EXPECT);
    }
    head.version = Version::HTTP_11;
    append_peer(&mut head.headers, peer);
    Ok(())
}

/// Removes the headers that are about one connection (RFC 9110, section 7.6.1).
/// `TE` stays unless `Connection` names it, since trailers are relayed.
pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop_by_hop = |name: &HeaderName| {
        matches!(*name, CONNECTION | TRANSFER_ENCODING | UPGRADE)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let named: Vec<HeaderName> = connection_options(headers)
        .filter(|option| !option.eq_ignore_ascii_case("keep-alive"))
        .filter_map(|option| option.parse().ok())
        .collect();
    for name in named {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_hop_by_hop(name)).cloned() {
        headers.remove(name);
    }
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(CONNECTION).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

fn append_peer(headers: &mut HeaderMap, peer: &HeaderValue) {
    match headers.entry(X_FORWARDED_FOR) {
        Entry::Vacant(entry) => drop(entry.insert(peer.clone())),
        Entry::Occupied(mut entry) => {
            let mut list = BytesMut::with_capacity(entry.get().len() + 2 + peer.len());
            for line in entry.iter() {
                list.put(line.as_bytes());
                list.put(&b", "[..]);
            }
            list.put(peer.as_bytes());
            let list = HeaderValue::from_maybe_shared(list.freeze());
            entry.insert(list.expect("header values joined by commas are a header value"));
        }
    }
}
