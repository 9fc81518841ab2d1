//! A model of the counters with which Bluesky's relay limits one host.

use std::time::Duration;

pub(crate) const HOUR: Duration = Duration::from_secs(3_600);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);

/// A sliding window counter: the events of this fixed window, plus those of the last one, weighted
/// by how much of it still overlaps.
///
/// The real relay holds events back at its limit. This goes on counting, to show by how much the
/// limit would be passed.
pub(crate) struct Counter {
    limit: u32,
    period: Duration,
    window: u64,
    previous: u32,
    current: u32,
    peak: f64,
}

impl Counter {
    /// The hourly and the daily counter, for a host that the relay allows so many accounts.
    pub(crate) fn for_host(account_limit: u32) -> [Self; 2] {
        [Self::new(2_500 + account_limit, HOUR), Self::new(20_000 + 10 * account_limit, DAY)]
    }

    fn new(limit: u32, period: Duration) -> Self {
        Self { limit, period, window: 0, previous: 0, current: 0, peak: 0.0 }
    }

    pub(crate) fn add_event(&mut self, now: Duration) {
        let windows = now.div_duration_f64(self.period);
        let window = windows as u64;
        if window > self.window {
            self.previous = if window == self.window + 1 { self.current } else { 0 };
            (self.window, self.current) = (window, 0);
        }
        self.current += 1;
        let count = f64::from(self.previous) * (1.0 - windows.fract()) + f64::from(self.current);
        self.peak = self.peak.max(count);
    }

    /// Its highest count so far, as a share of its limit.
    pub(crate) fn peak(&self) -> f64 {
        self.peak / f64::from(self.limit)
    }
}
