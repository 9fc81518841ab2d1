//! A body's bytes, in blocks of one size.
//!
//! One growing buffer could take twice the body's size, and be freed only as a whole. Blocks waste
//! little, and each is freed as soon as the handler is done with it.

use std::{borrow::Cow, collections::VecDeque, mem};

use bytes::Bytes;

const BLOCK_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct BlockWriter {
    full: VecDeque<Bytes>,
    last: Vec<u8>,
}

impl BlockWriter {
    pub(super) fn len(&self) -> u64 {
        (self.full.len() * BLOCK_BYTES + self.last.len()) as u64
    }

    /// Copies `chunk`. Keeping it instead would let one byte pin a whole read buffer.
    pub(super) fn write(&mut self, mut chunk: &[u8]) {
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

    pub(super) fn finish(mut self) -> Blocks {
        let len = self.len();
        if !self.last.is_empty() {
            self.full.push_back(self.last.into());
        }
        Blocks { blocks: self.full, len }
    }
}

/// Clones share their memory.
#[derive(Clone)]
pub(crate) struct Blocks {
    blocks: VecDeque<Bytes>,
    len: u64,
}

impl Blocks {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The bytes in one piece, for a parser. It is a copy if there are several blocks.
    pub(crate) fn joined(&mut self) -> Cow<'_, [u8]> {
        match self.blocks.make_contiguous() {
            [block] => Cow::Borrowed(block),
            blocks => Cow::Owned(blocks.concat()),
        }
    }

    pub(super) fn pop_front(&mut self) -> Option<Bytes> {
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
