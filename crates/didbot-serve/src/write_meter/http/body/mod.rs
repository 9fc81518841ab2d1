//! What the meter does with a request's body: check its length, read it, or discard it.

mod blocks;
mod discard;
mod exact;
mod read;
mod replay;

pub use self::discard::discard;
pub(super) use self::{exact::require_length, read::read};
