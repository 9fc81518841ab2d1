//! Compressed writes. The meter reads them decoded, and so limits and charges what the PDS stores.

use std::{
    io,
    pin::{Pin, pin},
};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder};
use axum_core::body::Body;
use bytes::Bytes;
use didbot_serve::write_meter::{Account, discard};
use futures_util::{TryStreamExt, stream};
use http::{
    HeaderMap, Request, Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT},
};
use http_body_util::BodyExt;
use tokio::{
    io::{AsyncBufRead, AsyncRead, AsyncReadExt},
    sync::mpsc,
};
use tokio_util::io::StreamReader;

use super::turns::Turns;

/// A few bytes of brotli can claim a 16 MiB window, so an account's other bodies wait their turn.
const DECODERS_PER_ACCOUNT: usize = 2;
const CHUNK_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Gzip,
    Deflate,
    Brotli,
}

impl Encoding {
    /// `None` also for an unknown encoding and for a stack of them, which the meter refuses.
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let mut lines = headers.get_all(CONTENT_ENCODING).into_iter();
        let (Some(name), None) = (lines.next(), lines.next()) else { return None };
        match &name.as_bytes().to_ascii_lowercase()[..] {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            b"br" => Some(Self::Brotli),
            _ => None,
        }
    }

    fn decoder<'a>(
        self,
        raw: impl AsyncBufRead + Send + 'a,
    ) -> Pin<Box<dyn AsyncRead + Send + 'a>> {
        match self {
            Self::Gzip => {
                let mut decoder = GzipDecoder::new(raw);
                decoder.multiple_members(true);
                Box::pin(decoder)
            }
            Self::Deflate => Box::pin(ZlibDecoder::new(raw)),
            Self::Brotli => Box::pin(BrotliDecoder::new(raw)),
        }
    }
}

pub(super) struct Decoders {
    turns: Turns,
    /// Ends a giant that the meter lets by: in shadow mode, or on a route that counts no bytes.
    max_decoded_bytes: u64,
}

impl Decoders {
    pub(super) fn new(max_decoded_bytes: u64) -> Self {
        Self { turns: Turns::new(DECODERS_PER_ACCOUNT), max_decoded_bytes }
    }

    /// Has `handle` answer the decoded request. Decoding ends with the answer, so the rest of a
    /// refused giant is discarded as it came.
    pub(super) async fn run<F: Future<Output = Response<Body>>>(
        &self,
        account: Account,
        encoding: Encoding,
        request: Request<Body>,
        handle: impl FnOnce(Request<Body>) -> F,
    ) -> Response<Body> {
        let (mut head, mut raw) = request.into_parts();
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_LENGTH);
        let mut waits_to_be_asked = head.headers.remove(EXPECT).is_some();

        let (chunks, decoded) = mpsc::channel(1);
        let mut answer = pin!(handle(Request::from_parts(head, body_of(decoded))));
        let decode = async {
            let _turn = self.turns.wait(account).await;
            waits_to_be_asked = false;
            let raw =
                StreamReader::new(BodyExt::into_data_stream(&mut raw).map_err(io::Error::other));
            if let Err(error) = self.pump(encoding.decoder(raw), &chunks).await {
                chunks.send(Err(error)).await.ok();
            }
        };
        let early = tokio::select! {
            biased;
            response = &mut answer => Some(response),
            () = decode => None,
        };
        if !waits_to_be_asked {
            discard(Request::new(raw));
        }
        match early {
            Some(response) => response,
            None => answer.await,
        }
    }

    /// Sends the decoded chunks, and then an empty one.
    async fn pump(
        &self,
        mut decoder: impl AsyncRead + Unpin,
        chunks: &mpsc::Sender<io::Result<Bytes>>,
    ) -> io::Result<()> {
        let (mut buffer, mut total) = (vec![0; CHUNK_BYTES], 0);
        loop {
            let len = decoder.read(&mut buffer).await?;
            total += len as u64;
            if total > self.max_decoded_bytes {
                return Err(io::Error::other("it decodes to more than any route accepts"));
            }
            let chunk = Bytes::copy_from_slice(&buffer[..len]);
            if chunks.send(Ok(chunk)).await.is_err() || len == 0 {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }
}

/// Only an empty chunk ends the body well: one that was cut short must not pass for whole.
fn body_of(chunks: mpsc::Receiver<io::Result<Bytes>>) -> Body {
    let chunks = stream::try_unfold(chunks, |mut chunks| async {
        let chunk = chunks.recv().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        io::Result::Ok((!chunk.is_empty()).then_some((chunk, chunks)))
    });
    Body::from_stream(chunks)
}
