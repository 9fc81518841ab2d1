//! A body of which the meter has read some or all, from its start.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use axum_core::{BoxError, Error, body::Body};
use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::blocks::Blocks;
use crate::write_meter::buffers::Buffered;

pub(super) struct Replay {
    pub(super) data: Blocks,
    pub(super) buffered: Buffered,
    pub(super) rest: Rest,
}

/// What follows the data that was kept, in this order.
#[derive(Default)]
pub(super) struct Rest {
    /// The trailers, or the chunk at which reading stopped.
    pub(super) frame: Option<Frame<Bytes>>,
    pub(super) error: Option<Error>,
    pub(super) unread: Body,
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { data, buffered, rest } = &mut *self;
        let data =
            data.pop_front().inspect(|block| buffered.release(block.len() as u64)).map(Frame::data);
        let kept =
            data.or_else(|| rest.frame.take()).map(Ok).or_else(|| rest.error.take().map(Err));
        let polled = match kept {
            Some(kept) => Poll::Ready(Some(kept)),
            None => Pin::new(&mut rest.unread).poll_frame(cx),
        };
        polled.map_err(Error::into_inner)
    }

    fn is_end_stream(&self) -> bool {
        let Rest { frame, error, unread } = &self.rest;
        self.data.len() == 0 && frame.is_none() && error.is_none() && unread.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let Rest { frame, error, unread } = &self.rest;
        let chunk = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        let kept = self.data.len() + chunk as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(kept);
        // An exact length would let a proxy pass a broken body on as a whole one.
        if let (Some(unread), None) = (unread.size_hint().exact(), error) {
            hint.set_exact(kept.saturating_add(unread));
        }
        hint
    }
}
