//! Reads a body that must be seen to be priced.

use std::{mem, time::Duration};

use axum_core::body::Body;
use bytes::Bytes;
use didbot_budget::{Oversize, Unit};
use http_body_util::BodyExt;
use tokio::task::coop;

use super::{
    blocks::{BlockWriter, Blocks},
    replay::{Replay, Rest},
};
use crate::write_meter::{buffers::Reservation, refusal::Cause};

/// Reads `body` to its end, and leaves in its place one that delivers the same from the start,
/// also if reading stops early.
pub(crate) async fn read(
    body: &mut Body,
    limit: u64,
    timeout: Duration,
    reservation: Reservation<'_>,
) -> Result<Blocks, Cause> {
    let mut reader =
        Reader { data: BlockWriter::default(), rest: Rest::default(), limit, reservation };
    let result = tokio::time::timeout(timeout, reader.read(body)).await;
    let result = result.unwrap_or(Err(Cause::SlowBody(timeout)));
    if result.is_err() && reader.rest.error.is_none() {
        reader.rest.unread = mem::take(body);
    }
    let data = reader.data.finish();
    let buffered = reader.reservation.finish();
    *body = Body::new(Replay { data: data.clone(), buffered, rest: reader.rest });
    result.map(|()| data)
}

struct Reader<'a> {
    data: BlockWriter,
    rest: Rest,
    limit: u64,
    reservation: Reservation<'a>,
}

impl Reader<'_> {
    async fn read(&mut self, body: &mut Body) -> Result<(), Cause> {
        while let Some(frame) = body.frame().await {
            match frame.map(|frame| frame.into_data()) {
                Ok(Ok(chunk)) => self.keep(chunk)?,
                Ok(Err(trailers)) => self.rest.frame = Some(trailers),
                Err(error) => {
                    self.rest.error = Some(error);
                    return Err(Cause::BrokenBody);
                }
            }
            coop::consume_budget().await;
        }
        Ok(())
    }

    fn keep(&mut self, chunk: Bytes) -> Result<(), Cause> {
        let (more, max) = (chunk.len() as u64, self.limit);
        let cost = self.data.len() + more;
        let room = if cost > max {
            Err(Cause::Oversize(Oversize { unit: Unit::Bytes, cost, max }))
        } else {
            self.reservation.grow(more)
        };
        match room {
            Ok(()) => self.data.write(&chunk),
            Err(_) => self.rest.frame = Some(http_body::Frame::data(chunk)),
        }
        room
    }
}
