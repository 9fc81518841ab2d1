//! Reads a body, or its start, before the call is priced. The handler then gets it whole.

use std::{
    borrow::Cow,
    collections::VecDeque,
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum_core::{BoxError, Error, body::Body};
use bytes::Bytes;
use didbot_budget::{Oversize, Unit};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::task::coop;

use crate::write_meter::{buffers::Reservation, refusal::Cause};

const BLOCK_BYTES: usize = 64 * 1024;

/// How far a body is read.
pub(super) struct ReadLimits {
    /// Past this, the rest is left unread.
    pub(super) enough_bytes: u64,
    /// Past this, the body is refused.
    pub(super) max_bytes: u64,
    pub(super) timeout: Duration,
}

/// What was read of a body.
pub(super) enum Read {
    Whole(Blocks),
    /// So many bytes have come, and more may.
    Start(u64),
}

/// Reads `body`, and leaves in its place one that delivers the same from the start, also if
/// reading fails.
pub(super) async fn read(
    body: &mut Body,
    limits: ReadLimits,
    reservation: Reservation,
) -> Result<Read, Cause> {
    let mut data = BlockWriter::default();
    let (rest, blocks) = (mem::take(body), Blocks::default());
    let mut replay = Replay { blocks, reservation, frame: None, error: None, rest };
    let result = tokio::time::timeout(limits.timeout, replay.fill(&mut data, &limits)).await;
    replay.blocks = data.finish();
    let blocks = replay.blocks.clone();
    *body = Body::new(replay);
    let stopped_at = result.unwrap_or(Err(Cause::SlowBody(limits.timeout)))?;
    Ok(stopped_at.map_or(Read::Whole(blocks), Read::Start))
}

/// A body of which some or all was read. It delivers its fields in their order.
struct Replay {
    blocks: Blocks,
    /// It covers `blocks`.
    reservation: Reservation,
    /// The trailers, or the chunk at which reading stopped.
    frame: Option<Frame<Bytes>>,
    error: Option<Error>,
    rest: Body,
}

impl Replay {
    /// Moves `rest` into `data`. If it stops before the end, it tells the bytes that have come.
    async fn fill(
        &mut self,
        data: &mut BlockWriter,
        limits: &ReadLimits,
    ) -> Result<Option<u64>, Cause> {
        while let Some(frame) = self.rest.frame().await {
            let frame = frame.map_err(|error| {
                (self.error, self.rest) = (Some(error), Body::empty());
                Cause::BrokenBody
            })?;
            if let Some(chunk) = self.frame.insert(frame).data_ref() {
                let (cost, max) = (data.len() + chunk.len() as u64, limits.max_bytes);
                if cost > max {
                    return Err(Cause::Oversize(Oversize { unit: Unit::Bytes, cost, max }));
                }
                if cost > limits.enough_bytes {
                    return Ok(Some(cost));
                }
                self.reservation.grow(chunk.len() as u64)?;
                data.write(chunk);
                self.frame = None;
            }
            coop::consume_budget().await;
        }
        self.rest = Body::empty();
        Ok(None)
    }
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { blocks, reservation, frame, error, rest } = &mut *self;
        let block = blocks.pop_front().inspect(|block| reservation.release(block.len() as u64));
        let frame = block.map(Frame::data).or_else(|| frame.take());
        let polled = match frame.map(Ok).or_else(|| error.take().map(Err)) {
            Some(kept) => Poll::Ready(Some(kept)),
            None => Pin::new(rest).poll_frame(cx),
        };
        polled.map_err(Error::into_inner)
    }

    fn is_end_stream(&self) -> bool {
        let Self { blocks, frame, error, rest, .. } = self;
        blocks.len() == 0 && frame.is_none() && error.is_none() && rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let chunk = self.frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        let kept = self.blocks.len() + chunk as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(kept);
        // An exact length would let a proxy pass a broken body on as a whole one.
        if let (Some(rest), None) = (self.rest.size_hint().exact(), &self.error) {
            hint.set_exact(kept.saturating_add(rest));
        }
        hint
    }
}

/// Keeps bytes in blocks of one size.
///
/// One growing buffer could take twice the body's size, and be freed only as a whole. Blocks waste
/// little, and each is freed as soon as the handler is done with it.
#[derive(Default)]
struct BlockWriter {
    full: VecDeque<Bytes>,
    last: Vec<u8>,
}

impl BlockWriter {
    fn len(&self) -> u64 {
        (self.full.len() * BLOCK_BYTES + self.last.len()) as u64
    }

    /// Copies `chunk`. Keeping it instead would let one byte pin a whole read buffer.
    fn write(&mut self, mut chunk: &[u8]) {
        while !chunk.is_empty() {
            if self.last.len() == BLOCK_BYTES {
                let full = mem::replace(&mut self.last, Vec::with_capacity(BLOCK_BYTES));
                self.full.push_back(full.into());
            }
            let (fits, rest) = chunk.split_at(chunk.len().min(BLOCK_BYTES - self.last.len()));
            self.last.extend_from_slice(fits);
            chunk = rest;
        }
    }

    fn finish(mut self) -> Blocks {
        let len = self.len();
        if !self.last.is_empty() {
            self.full.push_back(self.last.into());
        }
        Blocks { blocks: self.full, len }
    }
}

/// The bytes that were read. Clones share their memory.
#[derive(Clone, Default)]
pub(super) struct Blocks {
    blocks: VecDeque<Bytes>,
    len: u64,
}

impl Blocks {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// The bytes in one piece, for a parser. It is a copy if there are several blocks.
    pub(super) fn joined(&mut self) -> Cow<'_, [u8]> {
        match self.blocks.make_contiguous() {
            [block] => Cow::Borrowed(block),
            blocks => Cow::Owned(blocks.concat()),
        }
    }

    fn pop_front(&mut self) -> Option<Bytes> {
        self.blocks.pop_front().inspect(|block| self.len -= block.len() as u64)
    }
}

#[test]
fn chunks_of_any_size_come_back_whole_and_in_order() {
    let bytes = Vec::from_iter((0..3 * BLOCK_BYTES).map(|n| (n % 251) as u8));
    for (len, chunk) in [(0, 1), (9, 2), (BLOCK_BYTES, 1 << 10), (3 * BLOCK_BYTES - 1, 150_000)] {
        let mut writer = BlockWriter::default();
        bytes[..len].chunks(chunk).for_each(|chunk| writer.write(chunk));
        let mut blocks = writer.finish();
        assert_eq!((blocks.len(), &*blocks.joined()), (len as u64, &bytes[..len]));
    }
}
