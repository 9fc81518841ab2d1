use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use didbot_budget::Micros;

use super::key::Key;

/// The most that one sweep drops one by one, which keeps its pause short.
const SWEEP_STEP: usize = 256;

/// One account's state for itself and for each scope value that it has in use.
///
/// A scope of `None` is the account itself. B-trees grow and shrink a node at a time, so an account
/// that makes up values never stalls its neighbours with a rehash.
#[derive(Default)]
pub(crate) struct Scopes<T> {
    pub(crate) unscoped: T,
    values: BTreeMap<Key, Value<T>>,
    by_idle_at: BTreeSet<(Micros, Key)>,
}

#[derive(Default)]
struct Value<T> {
    state: T,
    idle_at: Micros,
}

impl<T: Default> Scopes<T> {
    pub(crate) fn get(&self, scope: Option<Key>) -> Option<&T> {
        scope.map_or(Some(&self.unscoped), |key| Some(&self.values.get(&key)?.state))
    }

    /// Changes a scope's state. `idle_at` tells from when the changed state is as good as none.
    pub(crate) fn update<R>(
        &mut self,
        scope: Option<Key>,
        change: impl FnOnce(&mut T) -> R,
        idle_at: impl FnOnce(&T) -> Micros,
    ) -> R {
        let Some(key) = scope else { return change(&mut self.unscoped) };
        let entry = self.values.entry(key);
        let is_new = matches!(entry, Entry::Vacant(_));
        let value = entry.or_default();
        let result = change(&mut value.state);
        let idle_at = idle_at(&value.state);
        if is_new || idle_at != value.idle_at {
            self.by_idle_at.remove(&(value.idle_at, key));
            value.idle_at = idle_at;
            self.by_idle_at.insert((idle_at, key));
        }
        result
    }

    /// From when all its values are idle.
    pub(crate) fn idle_at(&self) -> Micros {
        self.by_idle_at.last().map_or(0, |(idle_at, _)| *idle_at)
    }

    /// Drops idle values until `keys`, which are distinct, fit within `max`. If those in use leave
    /// no room, the error is the moment at which the first of them goes idle.
    ///
    /// Settling and restoring are never refused, so more than `max` can be in use. Those still fit.
    pub(crate) fn make_room(
        &mut self,
        keys: &[Key],
        max: usize,
        now: Micros,
    ) -> Result<(), Micros> {
        // For each new value an idle one is dropped, so memory follows the values in use.
        if keys.iter().any(|key| !self.values.contains_key(key)) {
            self.drop_one_idle(now);
        }
        let is_in_use = |key| self.values.get(key).is_some_and(|value| value.idle_at > now);
        let new = keys.iter().filter(|key| !is_in_use(key)).count();
        while new > 0 && self.values.len() + new > max {
            if !self.drop_one_idle(now) {
                return self.by_idle_at.first().map_or(Ok(()), |&(idle_at, _)| Err(idle_at));
            }
        }
        Ok(())
    }

    /// Drops idle values, and says whether none is left.
    pub(crate) fn sweep_values(&mut self, now: Micros) -> bool {
        if self.idle_at() <= now {
            (self.values, self.by_idle_at) = Default::default();
            return true;
        }
        (0..SWEEP_STEP).all(|_| self.drop_one_idle(now));
        false
    }

    fn drop_one_idle(&mut self, now: Micros) -> bool {
        let Some(&(_, key)) = self.by_idle_at.first().filter(|(idle_at, _)| *idle_at <= now) else {
            return false;
        };
        self.by_idle_at.pop_first();
        self.values.remove(&key);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write_meter::table::Secret;

    /// Values that go idle at 10, 20, 30 and so on, and the key of one more.
    fn in_use(count: u64) -> (Scopes<()>, Vec<Key>) {
        let (mut scopes, secret) = (Scopes::default(), Secret::random());
        let keys: Vec<_> = (0..=count).map(|n| secret.scope("s", &n.to_le_bytes())).collect();
        (1..=count).for_each(|n| scopes.update(Some(keys[n as usize]), |()| (), |()| n * 10));
        (scopes, keys)
    }

    #[test]
    fn a_new_value_fits_once_an_old_one_is_idle() {
        let (mut scopes, keys) = in_use(2);
        assert_eq!(scopes.make_room(&keys[1..], 2, 9), Ok(()));
        assert_eq!(scopes.make_room(&keys[..1], 3, 9), Ok(()));
        assert_eq!(scopes.make_room(&keys[..1], 2, 9), Err(10));
        assert_eq!(scopes.make_room(&keys[..2], 2, 10), Err(20));
        assert_eq!(scopes.make_room(&keys[..1], 2, 10), Ok(()));
    }

    #[test]
    fn a_value_is_new_again_from_the_moment_that_it_is_idle() {
        let (mut scopes, keys) = in_use(2);
        assert_eq!([9, 10].map(|now| scopes.make_room(&keys[1..2], 1, now)), [Ok(()), Err(20)]);
    }

    #[test]
    fn a_new_value_retires_one_idle_value_and_a_known_one_none() {
        let (mut scopes, keys) = in_use(5);
        assert_eq!((scopes.make_room(&keys[5..], 100, 50), scopes.values.len()), (Ok(()), 5));
        assert_eq!((scopes.make_room(&keys[..1], 100, 50), scopes.values.len()), (Ok(()), 4));
        assert_eq!((scopes.make_room(&keys[..1], 4, 50), scopes.values.len()), (Ok(()), 3));
    }

    #[test]
    fn sweeping_drops_idle_values_a_step_at_a_time() {
        let (mut scopes, _) = in_use(1_000);
        assert_eq!((scopes.sweep_values(25), scopes.values.len()), (false, 998));
        assert_eq!((scopes.sweep_values(9_999), scopes.values.len()), (false, 998 - SWEEP_STEP));
        assert_eq!((scopes.sweep_values(10_000), scopes.values.len()), (true, 0));
    }
}
