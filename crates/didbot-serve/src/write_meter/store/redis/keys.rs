//! The names under which things are stored. No text of an account or a scope reaches the store.

use ring::digest::{Context, SHA256};

use crate::write_meter::charge::Identity;

/// Changes with anything that an earlier release could not read, so that two formats never share
/// a key.
const FORMAT: &str = "v1";

pub(super) type Digest = [u8; 16];

pub(super) fn account_digest(identity: Identity<'_>) -> Digest {
    digest(&[&identity.bytes()])
}

pub(super) fn scope_digest(name: &str, value: &[u8]) -> Digest {
    digest(&[&(name.len() as u64).to_be_bytes(), name.as_bytes(), value])
}

pub(super) fn account_key(prefix: &str, digest: Digest) -> String {
    format!("{prefix}:{FORMAT}:{{{:032x}}}", u128::from_be_bytes(digest))
}

/// The key of all shared buckets.
pub(super) fn host_key(prefix: &str) -> String {
    format!("{prefix}:{FORMAT}:{{shared}}")
}

fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    *context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}
