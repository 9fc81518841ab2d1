//! Fixed-size keys for accounts and scope values.

use std::{
    hash::{BuildHasher, BuildHasherDefault, Hash, Hasher, RandomState},
    num::NonZeroU64,
};

use siphasher::sip128::{Hash128, Hasher128, SipHasher13};

/// An account's or a scope value's digest, under a secret that is random for each meter.
///
/// So a text's length does not matter to memory, and nobody outside can choose two texts that share
/// a key or crowd one part of a table. The lowest bit is always set, so that an `Option<Key>` is no
/// larger. The next bit marks an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(u64, NonZeroU64);

impl Key {
    const ADDRESS: u64 = 0b10;

    #[inline]
    fn new(digest: Hash128) -> Self {
        Self(digest.h1, NonZeroU64::MIN | (digest.h2 & !Self::ADDRESS))
    }

    /// Marks it as one of those that count towards `addresses.max`.
    pub(crate) fn of_address(self) -> Self {
        Self(self.0, self.1 | Self::ADDRESS)
    }

    pub(crate) fn is_address(self) -> bool {
        self.1.get() & Self::ADDRESS != 0
    }

    /// Picks one of `parts`, by bits that its hash does not use.
    #[inline]
    pub(super) fn part(self, parts: usize) -> usize {
        (self.1.get() >> 2) as usize % parts
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0);
    }
}

/// For maps of [`Key`]s, which are hashed already.
pub(crate) type Prehashed = BuildHasherDefault<nohash_hasher::NoHashHasher<u64>>;

/// Makes [`Key`]s.
#[derive(Clone, Copy)]
pub(crate) struct Secret(SipHasher13);

impl Secret {
    pub(crate) fn random() -> Self {
        let random = RandomState::new();
        Self(SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)))
    }

    #[inline]
    pub(crate) fn payer(&self, identity: &[u8]) -> Key {
        Key::new(self.0.hash(identity))
    }

    pub(crate) fn scope(&self, name: &str, value: &[u8]) -> Key {
        let mut hasher = self.0;
        (name, value).hash(&mut hasher);
        Key::new(hasher.finish128())
    }
}
