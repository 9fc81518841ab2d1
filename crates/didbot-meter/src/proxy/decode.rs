//! Compressed writes. The meter reads them decoded, and so limits and charges what the PDS stores.

use std::{
    io,
    pin::{Pin, pin},
    time::Duration,
};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder};
use axum_core::body::Body;
use bytes::Bytes;
use didbot_serve::write_meter::Account;
use futures_util::{TryStreamExt, stream};
use http::{
    HeaderMap, Request, Response,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT},
};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, copy, sink},
    sync::{Semaphore, mpsc},
    task::yield_now,
    time::{Instant, timeout},
};
use tokio_util::io::StreamReader;

use super::{caller::Caller, keyed_semaphore::KeyedSemaphore};

/// An account's other compressed bodies wait.
const DECODERS_PER_ACCOUNT: usize = 2;
/// A few bytes of brotli can make its decoder fill a window of 16 MiB, so all accounts share a few.
/// A small body is received whole and then has a decoder that no slow caller can hold.
const SMALL_BODY_BYTES: u64 = 64 * 1024;
const SMALL_BODY_DECODERS: usize = 1;
/// An account has one at a time, so it cannot hold them all.
const LARGE_BROTLI_DECODERS: usize = 2;
const CHUNK_BYTES: usize = 16 * 1024;
const MIN_TURN: Duration = Duration::from_millis(500);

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
    of_account: KeyedSemaphore,
    without_account: Semaphore,
    small: Semaphore,
    large_brotli: Semaphore,
    large_brotli_of_account: KeyedSemaphore,
}

impl Default for Decoders {
    fn default() -> Self {
        Self {
            of_account: KeyedSemaphore::new(DECODERS_PER_ACCOUNT),
            without_account: Semaphore::new(DECODERS_PER_ACCOUNT),
            small: Semaphore::new(SMALL_BODY_DECODERS),
            large_brotli: Semaphore::new(LARGE_BROTLI_DECODERS),
            large_brotli_of_account: KeyedSemaphore::new(1),
        }
    }
}

impl Decoders {
    /// Has `handle` answer the decoded request. Decoding ends with the answer, so the rest of a
    /// refused body is discarded undecoded.
    pub(super) async fn run<F: Future<Output = Response<Body>>>(
        &self,
        account: Option<Account>,
        caller: &Caller,
        encoding: Encoding,
        max_bytes: u64,
        request: Request<Body>,
        handle: impl FnOnce(Request<Body>) -> F,
    ) -> Response<Body> {
        let (mut head, raw) = request.into_parts();
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_LENGTH);
        head.headers.remove(EXPECT);

        let (chunks, decoded) = mpsc::channel(1);
        let mut answer = pin!(handle(Request::from_parts(head, body_of(decoded))));
        let decode = async {
            let mut output = Output { chunks, bytes: 0, max_bytes };
            if let Err(error) = self.decode(account, caller, encoding, raw, &mut output).await {
                output.chunks.send(Err(error)).await.ok();
            }
        };
        tokio::select! {
            biased;
            response = &mut answer => return response,
            () = decode => {}
        }
        answer.await
    }

    /// Sends the decoded chunks, and then an empty one.
    async fn decode(
        &self,
        account: Option<Account>,
        caller: &Caller,
        encoding: Encoding,
        raw: Body,
        output: &mut Output,
    ) -> io::Result<()> {
        let mut raw = StreamReader::new(raw.into_data_stream().map_err(io::Error::other));
        let Some(account) = account else {
            // Anyone can send these, so none may keep a decoder while it stalls.
            let (whole, true) = read_start(&mut raw).await? else {
                return Err(io::Error::other("it is too large to decode without an account"));
            };
            let _of_all = self.without_account.acquire().await;
            return self.decode_small(encoding, &whole, output).await;
        };

        // A body that waits for a decoder is as good as stalled, since stalled bodies have them all.
        caller.set_awaited(true);
        let _of_account = self.of_account.acquire(account.clone()).await;
        caller.set_awaited(false);
        if !matches!(encoding, Encoding::Brotli) {
            return output.send_all(encoding.decoder(raw)).await;
        }
        let (start, is_whole) = read_start(&mut raw).await?;
        if is_whole {
            return self.decode_small(encoding, &start, output).await;
        }
        caller.set_awaited(true);
        let _large_of_account = self.large_brotli_of_account.acquire(account).await;
        let _of_all = self.large_brotli.acquire().await;
        caller.set_awaited(false);
        output.send_all(encoding.decoder(start.as_slice().chain(raw))).await
    }

    /// Has the decoder for one turn at a time, so that a write that is held, or that decodes to a
    /// large blob, keeps nobody else waiting for long. Each turn must begin at the start again.
    async fn decode_small(
        &self,
        encoding: Encoding,
        raw: &[u8],
        output: &mut Output,
    ) -> io::Result<()> {
        loop {
            let permit = self.small.acquire().await;
            let (mut decoder, began) = (encoding.decoder(raw), Instant::now());
            copy(&mut (&mut decoder).take(output.bytes), &mut sink()).await?;
            // A turn grows with the work that it repeats, so that there are few.
            let turn = MIN_TURN.max(4 * began.elapsed());
            if let Ok(result) = timeout(turn, output.send_all(decoder)).await {
                return result;
            }
            drop(permit);
            drop(output.chunks.reserve().await);
        }
    }
}

/// Reads as much as a small body has, and says whether that was all.
async fn read_start(mut raw: impl AsyncBufRead + Unpin) -> io::Result<(Vec<u8>, bool)> {
    let mut start = Vec::new();
    (&mut raw).take(SMALL_BODY_BYTES).read_to_end(&mut start).await?;
    start.shrink_to_fit();
    Ok((start, raw.fill_buf().await?.is_empty()))
}

/// Where a decoded body goes.
struct Output {
    chunks: mpsc::Sender<io::Result<Bytes>>,
    /// How much has been sent.
    bytes: u64,
    max_bytes: u64,
}

impl Output {
    async fn send_all(&mut self, mut decoder: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(place) = self.chunks.reserve().await {
            let len = decoder.read(&mut buffer).await?;
            self.bytes += len as u64;
            if self.bytes > self.max_bytes {
                return Err(io::Error::other("it decodes to more than any route accepts"));
            }
            place.send(Ok(Bytes::copy_from_slice(&buffer[..len])));
            if len == 0 {
                break;
            }
            yield_now().await;
        }
        Ok(())
    }
}

/// An empty chunk marks the end. If the channel closes without one, the body was cut short and fails.
fn body_of(chunks: mpsc::Receiver<io::Result<Bytes>>) -> Body {
    let chunks = stream::try_unfold(chunks, |mut chunks| async {
        let chunk = chunks.recv().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        io::Result::Ok((!chunk.is_empty()).then_some((chunk, chunks)))
    });
    Body::from_stream(chunks)
}
