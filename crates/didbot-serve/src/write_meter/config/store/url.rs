//! The store's URL, which may hold a password.

use std::fmt;

use http::Uri;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// A URL that is printed without its credentials.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoreUrl(pub String);

/// What a [`StoreUrl`] says.
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "the URL is only checked"))]
pub(crate) struct StoreAddress {
    pub(crate) is_tls: bool,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) database: u32,
}

impl StoreUrl {
    /// The error quotes nothing, since any part of a malformed URL may be the password.
    pub(super) fn parse(&self) -> Result<StoreAddress, &'static str> {
        const FORM: &str = "is not of the form redis://[[user]:password@]host[:port][/database]; \
                            in a password, percent-encode all but letters and digits";
        let text = self.0.trim();
        let uri: Uri = text.parse().ok().filter(|_| !text.contains(['?', '#'])).ok_or(FORM)?;
        let is_tls = match uri.scheme_str() {
            Some("redis" | "valkey") => false,
            Some("rediss" | "valkeys") => true,
            _ => return Err("does not start with redis:// or rediss://"),
        };
        let authority = uri.authority().ok_or(FORM)?;
        let (login, server) =
            authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        if !user.is_empty() && !login.contains(':') {
            return Err("has a user and no password; a password alone is written `:password@`");
        }
        let decode = |text: &str| match percent_decode_str(text).decode_utf8() {
            Ok(text) => Ok((!text.is_empty()).then(|| text.into_owned())),
            Err(_) => Err("has a user or a password that is not UTF-8"),
        };
        let host = Some(authority.host()).filter(|host| !host.is_empty()).ok_or(FORM)?;
        Ok(StoreAddress {
            is_tls,
            user: decode(user)?,
            password: decode(password)?,
            host: host.trim_matches(['[', ']']).into(),
            port: if server == host { 6379 } else { authority.port_u16().ok_or(FORM)? },
            database: match uri.path().trim_matches('/') {
                "" => 0,
                number => number.parse().map_err(|_| FORM)?,
            },
        })
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redact(&self.0))
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", redact(&self.0))
    }
}

/// Hides the credentials and the query of a URL in `text`. It does not parse the URL, since those
/// that do not parse are the ones that end up in errors.
pub(in crate::write_meter::config) fn redact(text: &str) -> String {
    let (scheme, rest) = text.split_at(text.find("://").map_or(0, |at| at + 3));
    match rest.rsplit_once('@') {
        _ if !scheme.is_empty() && rest.contains('?') => format!("{scheme}***"),
        Some((credentials, host)) if !scheme.is_empty() || credentials.contains(':') => {
            format!("{scheme}***@{host}")
        }
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<StoreAddress, &'static str> {
        StoreUrl(url.into()).parse()
    }

    #[test]
    fn every_part_of_a_url_is_read() {
        let url = parse("rediss://me:p%40ss:word@[::1]:7000/3\n").unwrap();
        assert_eq!((url.user.as_deref(), url.password.as_deref()), (Some("me"), Some("p@ss:word")));
        assert_eq!((url.is_tls, &*url.host, url.port, url.database), (true, "::1", 7000, 3));
        let url = parse("redis://localhost").unwrap();
        assert_eq!((url.is_tls, url.user, url.password, url.port), (false, None, None, 6379));
    }

    #[test]
    fn a_malformed_url_is_refused_and_printed_without_its_password() {
        for url in [
            "http://:hunter2@localhost",
            "redis://hunter2@localhost",
            "redis://:hunter2@",
            "redis://:hunter2@localhost:65536",
            "redis://:hunter2@localhost/first",
            "redis://me:12#hunter2@localhost",
            "redis://me:12/hunter2@localhost",
            "redis://:hunter2%ff@localhost",
            "redis://localhost?password=hunter2",
            ":hunter2@localhost",
        ] {
            assert!(parse(url).is_err(), "{url}");
            assert!(!StoreUrl(url.into()).to_string().contains("hunter2"), "{url}");
        }
    }
}
