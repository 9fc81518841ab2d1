//! Fixed-size keys for accounts and scope values.

use std::{
    hash::{BuildHasher, BuildHasherDefault, Hash, Hasher, RandomState},
    num::NonZeroU64,
};

use siphasher::sip128::{Hash128, Hasher128, SipHasher13};

/// An account's or a scope value's digest, under a secret that is random for each meter.
///
/// So a text's length does not matter to memory, and nobody outside can choose two texts that share
/// a key or crowd one shard. The lowest bit is always set, so that an `Option<Key>` is no larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u64, NonZeroU64);

impl Key {
    fn new(digest: Hash128) -> Self {
        Self(digest.h1, NonZeroU64::MIN | digest.h2)
    }

    /// Picks one of `shards`, by bits that its hash does not use.
    pub(super) fn shard(self, shards: usize) -> usize {
        (self.1.get() >> 1) as usize % shards
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0);
    }
}

/// For maps of [`Key`]s, which are hashed already.
pub(super) type Prehashed = BuildHasherDefault<nohash_hasher::NoHashHasher<u64>>;

/// Makes [`Key`]s.
#[derive(Clone, Copy)]
pub(super) struct Secret(SipHasher13);

impl Secret {
    pub(super) fn random() -> Self {
        let random = RandomState::new();
        Self(SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)))
    }

    pub(super) fn account(&self, account: &str) -> Key {
        Key::new(self.0.hash(account.as_bytes()))
    }

    pub(super) fn scope(&self, name: &str, value: &[u8]) -> Key {
        let mut hasher = self.0;
        (name, value).hash(&mut hasher);
        Key::new(hasher.finish128())
    }
}
