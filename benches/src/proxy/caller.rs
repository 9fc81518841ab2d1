//! A client that costs little, so that it leaves the cores to the proxies.

use std::net::SocketAddr;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use hmac::{Hmac, KeyInit, Mac};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::SECRET;

/// A write by the `account`th account, with a token like a password session's.
/// Each of `headers` ends in CRLF.
pub fn request(method: &str, account: usize, headers: &str, body: &[u8]) -> Vec<u8> {
    let claims = format!(
        r#"{{"scope":"com.atproto.access","aud":"did:web:pds.example","sub":"did:plc:{account:024}","iat":1700000000,"exp":4000000000}}"#
    );
    let signed =
        [r#"{"typ":"at+jwt","alg":"HS256"}"#, &claims].map(|part| BASE64.encode(part)).join(".");
    let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes()).expect("any key will do");
    let signature = BASE64.encode(mac.chain_update(&signed).finalize().into_bytes());
    let head = format!(
        "POST /xrpc/com.atproto.repo.{method} HTTP/1.1\r\nhost: pds.example\r\n\
         authorization: Bearer {signed}.{signature}\r\ncontent-type: application/json\r\n\
         x-forwarded-for: 192.0.2.1\r\n{headers}content-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

pub struct Caller {
    pub stream: TcpStream,
    response: Vec<u8>,
}

impl Caller {
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.expect("it listens");
        Self { stream, response: Vec::with_capacity(1024) }
    }

    /// The status of the answer, which must be a flat JSON object.
    pub async fn send(&mut self, request: &[u8]) -> u16 {
        let Self { stream, response } = self;
        stream.write_all(request).await.expect("it reads");
        response.clear();
        while !response.ends_with(b"}") {
            let len = stream.read_buf(response).await.expect("it answers");
            let is_html = response.ends_with(b"</html>\r\n");
            assert!(len > 0 && !is_html, "{}", response.escape_ascii());
        }
        String::from_utf8_lossy(&response[9..12]).parse().expect("a status")
    }
}
