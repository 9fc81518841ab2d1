//! All of one account's counters, and the packed form that nearly every account has.

use std::{num::NonZeroU16, sync::Arc};

use didbot_budget::internal::{Bucket, Micros};

use super::{bucket::BucketState, counter::Counter};
use crate::write_meter::{
    key::Key,
    policy::{BYTES, Limit, LimitId, OPS},
    table::Scopes,
};

/// Every limit of every plan, by [`LimitId`].
type Limits = [Arc<Limit>];

/// An account in 24 bytes. One that has more than its ops and its bytes goes to the heap.
pub(super) enum AccountState {
    Packed([PackedBucket; 2]),
    Unpacked(Box<Scopes<Counters>>),
}

/// The counters of an account, or of one value of its scope, each with the limit that it last
/// counted for.
pub(super) type Counters = Vec<(LimitId, Counter)>;

impl AccountState {
    /// Hands `change` the counter of a limit. A new one is kept only if something is spent of it.
    pub(super) fn update<R>(
        &mut self,
        limits: &Limits,
        limit: &Limit,
        scope: Option<Key>,
        now: Micros,
        change: impl FnOnce(&mut Counter) -> R,
    ) -> R {
        let is_same = |(id, _): &(LimitId, _)| limits[*id as usize].position == limit.position;
        let (mut counter, packed) = match self {
            Self::Packed(buckets) => match buckets.get_mut(limit.position) {
                Some(packed) => (packed.unpack().1, Some(packed)),
                None => (Counter::new(limit), None),
            },
            Self::Unpacked(scopes) => {
                match scopes.get(scope).and_then(|it| it.iter().position(is_same)) {
                    Some(index) => {
                        let change = |counters: &mut Counters| {
                            counters[index].0 = limit.id;
                            change(&mut counters[index].1)
                        };
                        return scopes.update(scope, change, |counters| idle_at(counters, limits));
                    }
                    None => (Counter::new(limit), None),
                }
            }
        };
        let result = change(&mut counter);
        match (packed, PackedBucket::new(limit.id, &counter)) {
            (Some(packed), Some(changed)) => *packed = changed,
            _ if counter.idle_at(limit) > now => self.insert(limits, limit, scope, counter),
            _ => {}
        }
        result
    }

    fn insert(&mut self, limits: &Limits, limit: &Limit, scope: Option<Key>, counter: Counter) {
        let insert = |counters: &mut Counters| {
            counters.retain(|(id, _)| limits[*id as usize].position != limit.position);
            // Most scopes have one counter, and there may be very many scopes.
            counters.reserve_exact(1);
            counters.push((limit.id, counter));
        };
        self.unpacked().update(scope, insert, |counters| idle_at(counters, limits));
    }

    /// Drops idle scope values until `keys` fit within `max`. See [`Scopes::make_room`].
    pub(super) fn make_room(
        &mut self,
        keys: &[Key],
        max: usize,
        now: Micros,
    ) -> Result<(), Micros> {
        match self {
            Self::Packed(_) => Ok(()),
            Self::Unpacked(scopes) => scopes.make_room(keys, max, now),
        }
    }

    /// Drops its idle scope values, and says whether it is idle as a whole.
    pub(super) fn sweep(&mut self, limits: &Limits, now: Micros) -> bool {
        match self {
            Self::Packed(buckets) => idle_at(&buckets.map(PackedBucket::unpack), limits) <= now,
            Self::Unpacked(all) => all.sweep_values(now) && idle_at(&all.unscoped, limits) <= now,
        }
    }

    fn unpacked(&mut self) -> &mut Scopes<Counters> {
        match self {
            Self::Unpacked(scopes) => scopes,
            Self::Packed(buckets) => {
                let mut scopes = Box::<Scopes<Counters>>::default();
                scopes.unscoped = buckets.map(PackedBucket::unpack).into();
                *self = Self::Unpacked(scopes);
                self.unpacked()
            }
        }
    }
}

fn idle_at(counters: &[(LimitId, Counter)], limits: &Limits) -> Micros {
    counters.iter().map(|(id, counter)| counter.idle_at(&limits[*id as usize])).max().unwrap_or(0)
}

impl Default for AccountState {
    /// The default plan's limits come first, so their ids are their positions.
    fn default() -> Self {
        let full = |id| PackedBucket { low: 0, high: 0, limit: NonZeroU16::MIN.saturating_add(id) };
        Self::Packed([full(OPS as u16), full(BYTES as u16)])
    }
}

/// A bucket that has no history, and whose `full_at` fits in 80 bits.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(super) struct PackedBucket {
    low: u64,
    high: u16,
    /// The [`LimitId`] plus one, which leaves 0 to mark [`AccountState::Unpacked`].
    limit: NonZeroU16,
}

impl PackedBucket {
    fn new(limit: LimitId, counter: &Counter) -> Option<Self> {
        let Counter::Bucket(BucketState { bucket, history: None }) = counter else { return None };
        Some(Self {
            low: bucket.full_at as u64,
            high: (bucket.full_at >> 64).try_into().ok()?,
            limit: NonZeroU16::MIN.checked_add(limit.try_into().ok()?)?,
        })
    }

    fn unpack(self) -> (LimitId, Counter) {
        let Self { low, high, limit } = self;
        let bucket = Bucket { full_at: u128::from(high) << 64 | u128::from(low) };
        (LimitId::from(limit.get() - 1), Counter::Bucket(BucketState { bucket, history: None }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_takes_40_bytes_of_its_table() {
        assert_eq!(size_of::<(Key, AccountState)>(), 40);
    }

    #[test]
    fn a_bucket_is_packed_only_if_no_bit_is_lost() {
        let repacked = |id, full_at| {
            let counter =
                Counter::Bucket(BucketState { bucket: Bucket { full_at }, history: None });
            let (id, Counter::Bucket(state)) = PackedBucket::new(id, &counter)?.unpack() else {
                panic!("it was a bucket")
            };
            Some((id, state.bucket.full_at))
        };
        assert_eq!(repacked(65_534, (1 << 80) - 1), Some((65_534, (1 << 80) - 1)));
        assert_eq!([repacked(65_535, 1), repacked(0, 1 << 80)], [None; 2]);
    }
}
