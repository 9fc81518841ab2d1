use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poison, because locks are also taken in `Drop`, where a second panic would abort.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
