//! Where the PDS listens.

use std::{fmt, net::SocketAddr, str::FromStr};

use anyhow::{Context, ensure};
use http::{
    HeaderValue, Uri,
    uri::{Authority, InvalidUriParts, Scheme},
};

#[derive(Clone, Debug)]
pub(crate) struct Address {
    host_and_port: Authority,
    pub(super) host_header: HeaderValue,
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> anyhow::Result<Self> {
        const FORM: &str = "expected http://HOST:PORT, with no TLS, user or path";
        let url: Uri = url.parse().context(FORM)?;
        let authority = url.authority().context(FORM)?;
        let host_and_port = format!("{}:{}", authority.host(), url.port_u16().unwrap_or(80));
        ensure!(
            url.scheme_str() == Some("http")
                && [authority.host(), &host_and_port].contains(&authority.as_str())
                && url.path() == "/"
                && url.query().is_none(),
            FORM
        );
        Ok(Self { host_and_port: host_and_port.parse()?, host_header: authority.as_str().parse()? })
    }
}

impl Address {
    /// The URL at the PDS of a request's path and query.
    pub(super) fn url_of(&self, target: Uri) -> Result<Uri, InvalidUriParts> {
        let mut parts = target.into_parts();
        parts.scheme = Some(Scheme::HTTP);
        parts.authority = Some(self.host_and_port.clone());
        Uri::from_parts(parts)
    }

    /// Whether it is plainly a listener on `address`.
    pub(crate) fn is(&self, address: SocketAddr) -> bool {
        let ours =
            self.host_and_port.as_str().replace("localhost:", "127.0.0.1:").parse::<SocketAddr>();
        ours.is_ok_and(|ours| {
            let is_covered = ours.ip().is_loopback() && address.ip().is_unspecified();
            ours.port() == address.port() && (ours.ip() == address.ip() || is_covered)
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.host_and_port)
    }
}

#[test]
fn only_a_plain_http_origin_is_an_address() {
    let parse = |url: &str| url.parse::<Address>().ok().map(|address| address.to_string());
    assert_eq!(parse("http://pds/").unwrap(), "http://pds:80");
    assert_eq!(parse("http://[::1]:3000").unwrap(), "http://[::1]:3000");
    for url in ["", "pds:3000", "https://pds", "http://a:b@pds", "http://pds/x", "http://pds:70000"]
    {
        assert_eq!(parse(url), None, "{url}");
    }
}
