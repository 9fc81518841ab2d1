//! Small additions to the standard library's types.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Mutex, MutexGuard, PoisonError},
};

/// Ignores poison, because these locks are also taken in `Drop`, where a second panic aborts.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Frees the memory of a map that is mostly empty, and says whether it did.
pub(crate) fn shrink<K: Eq + Hash, V>(map: &mut HashMap<K, V>) -> bool {
    let is_sparse = map.capacity() > 64.max(8 * map.len());
    if is_sparse {
        map.shrink_to(2 * map.len());
    }
    is_sparse
}
