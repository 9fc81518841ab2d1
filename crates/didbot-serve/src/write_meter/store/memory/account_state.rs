//! All of one account's counters, and the packed form that nearly every account has.

use std::{mem, num::NonZeroU16, sync::Arc};

use didbot_budget::{Bucket, Micros, Rate};

use super::{
    bucket::BucketState,
    counter::{Counter, Mark},
};
use crate::write_meter::{
    key::Key,
    policy::{BYTES, Kind, Limit, LimitId, OPS},
    table::Scopes,
};

/// Every limit of every plan, by [`LimitId`].
type Limits = [Arc<Limit>];

/// An account in 24 bytes. One that has more than its ops and its bytes goes to the heap.
pub(super) enum AccountState {
    Packed([PackedBucket; 2]),
    Unpacked(Box<Unpacked>),
}

#[derive(Default)]
pub(super) struct Unpacked {
    scopes: Scopes<Counters>,
    resets: u32,
    /// Until then a charge from before the last reset may ask for a refund.
    keep_until: Micros,
}

/// The counters of an account, or of one value of its scope, each with the limit that it last
/// counted for.
type Counters = Vec<(LimitId, Counter)>;

impl AccountState {
    /// The bucket of a limit, if it is packed and has the limit's figures. Unpacking it instead would
    /// add a third to the time of a decision.
    #[inline]
    pub(super) fn packed<'a>(&mut self, limit: &'a Limit) -> Option<(&mut PackedBucket, &'a Rate)> {
        let (Self::Packed(buckets), Kind::Bucket(rate)) = (self, &limit.kind) else { return None };
        Some((buckets.get_mut(limit.position).filter(|it| it.limit() == limit.id)?, rate))
    }

    /// Hands `change` the counter of a limit, once that has the limit's figures. A new counter is
    /// kept only if something is spent of it.
    #[inline]
    pub(super) fn update<R>(
        &mut self,
        limits: &Limits,
        limit: &Limit,
        scope: Option<Key>,
        now: Micros,
        change: impl FnOnce(&mut Counter) -> R,
    ) -> R {
        if let (Self::Unpacked(unpacked), None) = (&mut *self, scope)
            && let Some(found) = unpacked.scopes.unscoped.iter_mut().find(|it| it.0 == limit.id)
        {
            return change(&mut found.1);
        }
        self.find_and_update(limits, limit, scope, now, change)
    }

    /// The rest of [`update`](Self::update): the counter is packed, scoped, new or of other figures.
    #[inline(never)]
    fn find_and_update<R>(
        &mut self,
        limits: &Limits,
        limit: &Limit,
        scope: Option<Key>,
        now: Micros,
        change: impl FnOnce(&mut Counter) -> R,
    ) -> R {
        let change = |(id, counter): &mut (LimitId, Counter)| {
            if *id != limit.id {
                counter.change_limit(&limits[*id as usize], limit, now);
                *id = limit.id;
            }
            change(counter)
        };
        let is_same = |(id, _): &(LimitId, _)| limits[*id as usize].position == limit.position;
        let packed = match self {
            Self::Packed(buckets) => buckets.get_mut(limit.position),
            Self::Unpacked(unpacked) => {
                let scopes = &mut unpacked.scopes;
                if let Some(index) = scopes.get(scope).and_then(|it| it.iter().position(is_same)) {
                    return scopes.update(
                        scope,
                        |it| change(&mut it[index]),
                        |it| idle_at(it, limits),
                    );
                }
                None
            }
        };
        let mut entry =
            packed.as_ref().map_or_else(|| (limit.id, Counter::new(limit)), |it| it.unpack());
        let result = change(&mut entry);
        match (packed, PackedBucket::new(limit.id, &entry.1)) {
            (Some(packed), Some(changed)) => *packed = changed,
            (None, _) if entry.1.idle_at(limit) <= now => {}
            _ => {
                let insert = |counters: &mut Counters| {
                    counters.retain(|other| !is_same(other));
                    // Most scopes have one counter, and there may be very many scopes.
                    counters.reserve_exact(1);
                    counters.push(entry);
                };
                self.unpacked().scopes.update(scope, insert, |it| idle_at(it, limits));
            }
        }
        result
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
            Self::Unpacked(unpacked) => unpacked.scopes.make_room(keys, max, now),
        }
    }

    /// Forgets all that the account has spent of its own limits.
    pub(super) fn reset(&mut self, limits: &Limits) {
        let Unpacked { scopes, resets, keep_until } = self.unpacked();
        *resets = resets.wrapping_add(1);
        *keep_until = idle_at(&scopes.unscoped, limits).max(scopes.idle_at()).max(*keep_until);
        let mut usage = mem::take(scopes).unscoped;
        usage.retain(|(_, counter)| matches!(counter, Counter::Usage(_)));
        scopes.unscoped = usage;
    }

    /// How often it was reset. A charge from before a reset gets no refund.
    pub(super) fn resets(&self) -> u32 {
        match self {
            Self::Packed(_) => 0,
            Self::Unpacked(unpacked) => unpacked.resets,
        }
    }

    /// Drops its idle scope values, and says whether it is idle as a whole.
    pub(super) fn drop_idle(&mut self, limits: &Limits, now: Micros) -> bool {
        match self {
            Self::Packed(buckets) => idle_at(&buckets.map(PackedBucket::unpack), limits) <= now,
            Self::Unpacked(unpacked) => {
                let Unpacked { scopes, keep_until, .. } = &mut **unpacked;
                scopes.sweep_values(now)
                    && idle_at(&scopes.unscoped, limits).max(*keep_until) <= now
            }
        }
    }

    fn unpacked(&mut self) -> &mut Unpacked {
        match self {
            Self::Unpacked(unpacked) => unpacked,
            Self::Packed(buckets) => {
                let mut unpacked = Box::<Unpacked>::default();
                unpacked.scopes.unscoped = buckets.map(PackedBucket::unpack).into();
                *self = Self::Unpacked(unpacked);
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
        let limit = NonZeroU16::MIN.checked_add(limit.try_into().ok()?)?;
        Self { low: 0, high: 0, limit }.with(*bucket)
    }

    fn with(self, Bucket { full_at }: Bucket) -> Option<Self> {
        Some(Self { low: full_at as u64, high: (full_at >> 64).try_into().ok()?, ..self })
    }

    fn limit(self) -> LimitId {
        LimitId::from(self.limit.get() - 1)
    }

    pub(super) fn bucket(self) -> Bucket {
        Bucket { full_at: u128::from(self.high) << 64 | u128::from(self.low) }
    }

    /// Spends `amount`, unless the bucket would then no longer fit.
    #[inline]
    pub(super) fn charge(&mut self, rate: &Rate, now: Micros, amount: u64) -> Option<Mark> {
        let mut state = BucketState { bucket: self.bucket(), history: None };
        let mark = state.charge(rate, now, amount);
        *self = self.with(state.bucket)?;
        Some(Mark::Bucket(mark))
    }

    fn unpack(self) -> (LimitId, Counter) {
        (self.limit(), Counter::Bucket(BucketState { bucket: self.bucket(), history: None }))
    }
}

#[cfg(test)]
mod tests {
    use crate::write_meter::config::Settings;

    use super::*;
    use crate::write_meter::policy::Policy;

    #[test]
    fn an_account_takes_40_bytes_of_its_table() {
        assert_eq!(size_of::<(Key, AccountState)>(), 40);
    }

    #[test]
    fn an_account_stays_packed_while_it_has_spent_of_no_named_limit() {
        let config = "buckets.more = { per_hour = 1, burst = 1_000 }".parse().unwrap();
        let limits = Policy::new(&Settings::new(&config).unwrap()).limits;
        let mut account = AccountState::default();
        for limit in limits.iter() {
            account.update(&limits, limit, None, 0, |_| ());
        }
        assert!(matches!(account, AccountState::Packed(_)));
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
