//! A table of accounts that drops its idle entries by itself, in small steps during ordinary calls.

mod key;
mod scopes;

use std::{
    array,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use dashmap::{DashMap, mapref::one::RefMut};
use didbot_budget::{Micros, SECOND};

pub(super) use self::{
    key::{Key, Prehashed, Secret},
    scopes::Scopes,
};
use super::clock::Clock;

/// One call sweeps, grows or shrinks at most one part, which keeps its pause short.
const PARTS: usize = 256;
/// The fewest that a dashmap takes. The parts already keep threads apart.
const SHARDS_PER_PART: usize = 2;

/// The least time from the start of one round of sweeps to the next.
const ROUND: Micros = SECOND / 4;
/// Added to that for each entry, so that sweeping a large table takes a small share of one core.
const ROUND_PER_ENTRY: Micros = 4;

/// An entry of a [`Table`]. The default is an idle one, which is the same as no entry.
pub(super) trait Entry: Default {
    /// What an entry needs to know to tell whether it is idle.
    type Context: Clone;

    /// Drops its idle parts, and says whether it is idle as a whole.
    fn sweep(&mut self, context: &Self::Context, now: Micros) -> bool;

    /// Is told that so many entries were added, or dropped.
    fn counted(_change: isize) {}
}

pub(super) struct Table<E: Entry> {
    parts: [Arc<Part<E>>; PARTS],
    /// How many of its entries are those of addresses.
    addresses: Arc<AtomicUsize>,
    sweep_at: AtomicU64,
    round: Mutex<Round>,
}

#[derive(Default)]
struct Round {
    started: Micros,
    swept: usize,
    kept: u64,
}

impl<E: Entry> Table<E> {
    pub(super) fn new(context: E::Context, clock: &Clock) -> Self {
        let addresses = Arc::<AtomicUsize>::default();
        let part = |_| Part {
            entries: DashMap::with_hasher_and_shard_amount(Prehashed::default(), SHARDS_PER_PART),
            addresses: addresses.clone(),
            clock: clock.clone(),
            context: context.clone(),
        };
        let parts = array::from_fn(part).map(Arc::new);
        Self { parts, addresses, sweep_at: AtomicU64::new(0), round: Mutex::default() }
    }

    /// A permit holds on to its part. One `Arc` for the whole table would have every decision, on
    /// every core, write to the same reference count.
    #[inline]
    pub(super) fn part(&self, key: Key) -> &Arc<Part<E>> {
        &self.parts[key.part(PARTS)]
    }

    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(|part| part.entries.len()).sum()
    }

    /// Whether an address has an entry, or fewer than `max` addresses have.
    pub(super) fn has_room_for_address(&self, key: Key, max: usize) -> bool {
        self.addresses.load(Relaxed) < max || self.part(key).entries.contains_key(&key)
    }

    /// [`Part::update`], followed by a sweep if one is due.
    #[inline(always)]
    pub(super) fn update<R>(&self, key: Key, change: impl FnOnce(&mut E, Micros) -> R) -> R {
        let mut time = 0;
        let result = self.part(key).update(key, |entry, now| {
            time = now;
            change(entry, now)
        });
        self.sweep_if_due(time);
        result
    }

    #[inline]
    fn sweep_if_due(&self, now: Micros) {
        if now >= self.sweep_at.load(Relaxed) {
            self.sweep_next_part(now);
        }
    }

    #[cold]
    fn sweep_next_part(&self, now: Micros) {
        let Ok(mut round) = self.round.try_lock() else { return };
        if round.swept == 0 {
            round.started = now;
        }
        round.kept += self.parts[round.swept].sweep(now) as u64;
        round.swept += 1;
        if round.swept == PARTS {
            self.sweep_at.store(round.started + ROUND + round.kept * ROUND_PER_ENTRY, Relaxed);
            *round = Round::default();
        }
    }
}

/// The entries that are swept together.
pub(super) struct Part<E: Entry> {
    entries: DashMap<Key, E, Prehashed>,
    addresses: Arc<AtomicUsize>,
    clock: Clock,
    pub(super) context: E::Context,
}

impl<E: Entry> Part<E> {
    /// Hands `change` an account's entry and the time. The entry is made if there is none.
    #[inline(always)]
    pub(super) fn update<R>(&self, key: Key, change: impl FnOnce(&mut E, Micros) -> R) -> R {
        // `entry` alone would grow a full map, even for a key that is in it.
        let mut entry = self.entries.get_mut(&key).unwrap_or_else(|| self.insert(key));
        // The clock is read under the lock. A thread that read it earlier and then stalled could
        // find the entry dropped, and be given the refill since then a second time.
        change(&mut entry, self.clock.now())
    }

    #[cold]
    fn insert(&self, key: Key) -> RefMut<'_, Key, E> {
        self.entries.entry(key).or_insert_with(|| {
            E::counted(1);
            if key.is_address() {
                self.addresses.fetch_add(1, Relaxed);
            }
            E::default()
        })
    }

    /// Like [`update`](Self::update), but makes no entry.
    pub(super) fn read<R>(&self, key: Key, look: impl FnOnce(&mut E, Micros) -> R) -> R {
        let mut entry = self.entries.get_mut(&key);
        look(entry.as_deref_mut().unwrap_or(&mut E::default()), self.clock.now())
    }

    /// Drops the idle entries, and returns how many are kept.
    fn sweep(&self, now: Micros) -> usize {
        let (mut kept, mut dropped, mut addresses) = (0, 0, 0);
        self.entries.retain(|key, entry| {
            let is_idle = entry.sweep(&self.context, now);
            kept += usize::from(!is_idle);
            dropped += isize::from(is_idle);
            addresses += usize::from(is_idle && key.is_address());
            !is_idle
        });
        self.entries.shrink_to_fit();
        self.addresses.fetch_sub(addresses, Relaxed);
        E::counted(-dropped);
        kept
    }
}

impl<E: Entry> Drop for Part<E> {
    fn drop(&mut self) {
        E::counted(-(self.entries.len() as isize));
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, collections::BTreeSet, hash::BuildHasher, time::Duration};

    use super::*;
    use crate::write_meter::clock::ManualClock;

    thread_local!(static COUNTED: Cell<isize> = const { Cell::new(0) });

    /// Idle from the moment that it holds.
    impl Entry for Micros {
        type Context = ();

        fn sweep(&mut self, (): &(), now: Micros) -> bool {
            *self <= now
        }

        fn counted(change: isize) {
            COUNTED.set(COUNTED.get() + change);
        }
    }

    fn table_of_1000_idle_after_a_second() -> (Table<Micros>, ManualClock, Key) {
        let (clock, secret) = (ManualClock::new(), Secret::random());
        let table = Table::new((), &clock.clone().into());
        for n in 0..1_000 {
            table.update(secret.payer(n.to_string().as_bytes()), |idle_at, _| *idle_at = SECOND);
        }
        (table, clock, secret.payer(b"0"))
    }

    fn calls(table: &Table<Micros>, key: Key, count: usize) {
        (0..count).for_each(|_| table.update(key, |idle_at, _| *idle_at = Micros::MAX));
    }

    #[test]
    fn idle_entries_go_in_small_steps_and_never_early() {
        let (table, clock, key) = table_of_1000_idle_after_a_second();
        clock.advance(Duration::from_micros(SECOND - 1));
        calls(&table, key, PARTS);
        assert_eq!(table.len(), 1_000);
        clock.advance(Duration::from_secs(1));
        calls(&table, key, 1);
        assert!(table.len() > 950);
        calls(&table, key, PARTS - 1);
        assert_eq!((table.len(), COUNTED.get()), (1, 1));
        assert!(table.parts.iter().map(|part| part.entries.capacity()).sum::<usize>() < 10);
        drop(table);
        assert_eq!(COUNTED.get(), 0);
    }

    #[test]
    fn keys_spread_over_the_parts_and_within_each() {
        let (table, ..) = table_of_1000_idle_after_a_second();
        for entries in table.parts.iter().map(|part| &part.entries) {
            let hashes = BTreeSet::from_iter(
                entries.iter().map(|entry| entries.hasher().hash_one(entry.key())),
            );
            assert!(entries.len() < 30 && hashes.len() == entries.len());
        }
    }

    #[test]
    fn a_larger_table_rests_longer_between_rounds() {
        let (table, clock, key) = table_of_1000_idle_after_a_second();
        clock.advance(Duration::from_micros(SECOND - 1));
        calls(&table, key, PARTS);
        clock.advance(Duration::from_micros(250_000 + 1_000 * 4 - 1));
        calls(&table, key, PARTS);
        assert_eq!(table.len(), 1_000);
        clock.advance(Duration::from_micros(1));
        calls(&table, key, PARTS);
        assert_eq!(table.len(), 1);
    }

    #[test]
    fn the_rest_between_rounds_counts_from_a_rounds_first_sweep() {
        let (table, clock, key) = table_of_1000_idle_after_a_second();
        clock.advance(Duration::from_micros(SECOND / 2));
        calls(&table, key, 1);
        clock.advance(Duration::from_micros(SECOND / 2 - 1));
        calls(&table, key, PARTS - 1);
        clock.advance(Duration::from_micros(1));
        calls(&table, key, PARTS);
        assert_eq!(table.len(), 1);
    }

    #[test]
    fn a_known_key_never_grows_its_map() {
        let (table, ..) = table_of_1000_idle_after_a_second();
        for part in &table.parts {
            let (capacity, entries) = (part.entries.capacity(), part.entries.iter());
            for key in Vec::from_iter(entries.map(|entry| *entry.key())) {
                part.update(key, |_, _| ());
            }
            assert_eq!(part.entries.capacity(), capacity);
        }
    }

    #[test]
    fn reading_makes_no_entry() {
        let (table, _, known) = table_of_1000_idle_after_a_second();
        let read = |key| table.part(key).read(key, |idle_at, _| *idle_at);
        assert_eq!([known, Secret::random().payer(b"new")].map(read), [SECOND, 0]);
        assert_eq!(table.len(), 1_000);
    }
}
