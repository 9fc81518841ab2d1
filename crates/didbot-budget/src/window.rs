//! Sliding windows: at most so much in any period, with no saving up.

use std::collections::VecDeque;

use crate::bucket::Micros;

/// What was spent in one window: a sliding window log.
///
/// Each entry is an amount and the moment at which it expires, earliest first. Amounts that expire
/// together share an entry, so a caller that rounds those moments bounds the log's length.
#[derive(Clone, Debug, Default)]
pub struct WindowLog {
    entries: VecDeque<(Micros, u64)>,
    /// The sum of `entries`, expired ones too.
    total: u128,
}

impl WindowLog {
    /// When an amount that is spent `now` expires in a window of ops or bytes. Its time is rounded
    /// up to a hundredth of the period, so the log has at most 101 live entries.
    pub fn rounded_expiry(period: Micros, now: Micros) -> Micros {
        now.next_multiple_of(period.div_ceil(100)).saturating_add(period)
    }

    /// How long until `amount` more fits within `limit`, or `None` if it does now.
    /// `amount` must be within the limit. An amount of 0 waits only while the log is over it.
    pub fn wait(&self, limit: u64, amount: u64, now: Micros) -> Option<Micros> {
        let mut excess = (self.total + u128::from(amount)).saturating_sub(limit.into());
        if excess == 0 {
            return None;
        }
        let (expiry, _) = self.entries.iter().find(|(_, freed)| {
            excess = excess.saturating_sub((*freed).into());
            excess == 0
        })?;
        (*expiry > now).then(|| expiry - now)
    }

    /// What is left of `limit`.
    pub fn remaining(&self, limit: u64, now: Micros) -> u64 {
        let expired = self.entries.iter().take_while(|(expiry, _)| *expiry <= now);
        let used = self.total - expired.map(|(_, amount)| u128::from(*amount)).sum::<u128>();
        u128::from(limit).saturating_sub(used) as u64
    }

    /// Counts `amount` until `expiry`, and forgets what has expired by `now`.
    pub fn add(&mut self, amount: u64, expiry: Micros, now: Micros) {
        while let Some((_, freed)) = self.entries.pop_front_if(|(expiry, _)| *expiry <= now) {
            self.total -= u128::from(freed);
        }
        let index = self.find(expiry).unwrap_or_else(|index| {
            // Most logs never hold a second entry, and there may be very many logs.
            self.entries.reserve_exact(usize::from(index == 0));
            self.entries.insert(index, (expiry, 0));
            index
        });
        let counted = &mut self.entries[index].1;
        let amount = amount.min(u64::MAX - *counted);
        *counted += amount;
        self.total += u128::from(amount);
    }

    /// Takes back an amount that was added with this `expiry`, if it is still there.
    pub fn remove(&mut self, amount: u64, expiry: Micros) {
        let Ok(index) = self.find(expiry) else { return };
        let counted = &mut self.entries[index].1;
        let amount = amount.min(*counted);
        *counted -= amount;
        self.total -= u128::from(amount);
        if *counted == 0 {
            self.entries.remove(index);
        }
    }

    /// The moment from which it is empty.
    pub fn idle_at(&self) -> Micros {
        self.entries.back().map_or(0, |(expiry, _)| *expiry)
    }

    fn find(&self, expiry: Micros) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&expiry, |(expiry, _)| *expiry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_waits_until_enough_has_expired() {
        let mut log = WindowLog::default();
        log.add(3, 110, 10);
        assert_eq!((log.wait(5, 2, 10), log.wait(5, 3, 10)), (None, Some(100)));
        log.add(2, 150, 50);
        assert_eq!([1, 3, 4].map(|amount| log.wait(5, amount, 109)), [Some(1), Some(1), Some(41)]);
        assert_eq!(
            (log.wait(5, 3, 110), log.wait(5, 0, 50), log.wait(2, 0, 50)),
            (None, None, Some(60))
        );
        assert_eq!([109, 110, 150].map(|now| log.remaining(5, now)), [0, 3, 5]);
        log.add(1, 210, 110);
        assert_eq!((log.entries.len(), log.total, log.idle_at()), (2, 3, 210));
    }

    #[test]
    fn only_what_was_added_is_taken_back() {
        let mut log = WindowLog::default();
        log.add(1, 100, 0);
        log.add(1, 220, 100);
        log.add(2, 200, 100);
        log.remove(1, 100);
        assert_eq!(log.wait(3, 1, 120), Some(80));
        log.remove(9, 220);
        assert_eq!((log.remaining(3, 120), log.idle_at()), (1, 200));
    }

    #[test]
    fn rounded_times_bound_the_length() {
        let mut log = WindowLog::default();
        for now in 0..5_000 {
            log.add(u64::MAX / 4, WindowLog::rounded_expiry(1_000, now), now);
            assert!(log.entries.len() <= 101);
        }
        let expiries = [0, 1, 10].map(|now| WindowLog::rounded_expiry(1_000, now));
        assert_eq!(expiries, [1_000, 1_010, 1_010]);
    }
}
