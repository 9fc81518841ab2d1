//! The client's copy of one of the server's sliding windows.

use didbot_budget::{Micros, WindowLog};

/// A sliding window log in which each amount stays as long as the server might count it.
#[derive(Debug, Default)]
pub(super) struct RemoteWindow {
    limit: u64,
    /// The period, plus the most by which the server rounds a call's time up.
    span: Micros,
    rounding: Micros,
    /// For how long the server holds a call that comes early.
    hold: Micros,
    log: WindowLog,
    /// The expiry of this pacer's latest charge.
    last_expiry: Micros,
    /// What the budget says was spent, beyond this pacer's own charges. It does not say when, so
    /// this is in the log as if it had been spent when the budget was told.
    unexplained: u64,
    unexplained_expiry: Micros,
    /// After a refusal, calls are spaced evenly until then.
    spaced_until: Micros,
    /// When the spacing allows the next call.
    next_at: Micros,
}

impl RemoteWindow {
    pub(super) fn set_figures(
        &mut self,
        limit: u64,
        period: Micros,
        rounding: Micros,
        hold: Micros,
    ) {
        (self.limit, self.span) = (limit, period.saturating_add(rounding));
        (self.rounding, self.hold) = (rounding, hold);
    }

    /// A server that holds a call which comes a little early needs no margin.
    fn needed(&self, margin: Micros) -> Micros {
        if self.hold >= margin { 0 } else { margin }
    }

    pub(super) fn ready_at(&self, now: Micros, amount: u64) -> Micros {
        self.next_at.max(now + self.log.wait(self.limit, amount, now).unwrap_or(0))
    }

    /// Whether the server may have room for `amount` sooner than [`Self::ready_at`] says.
    pub(super) fn is_estimate(&self, now: Micros, amount: u64) -> bool {
        self.unexplained > 0 && self.ready_at(now, amount) >= self.unexplained_expiry.max(now + 1)
    }

    /// The least time that it takes to admit `amount`, which may be more than the limit.
    pub(super) fn time_for(&self, now: Micros, amount: u64) -> Micros {
        let periods = (amount - 1) / self.limit;
        let first = self.ready_at(now, amount - periods * self.limit) - now;
        first.saturating_add(periods.saturating_mul(self.span))
    }

    pub(super) fn spend(&mut self, now: Micros, margin: Micros, amount: u64) {
        let span = self.span.saturating_add(self.needed(margin));
        self.last_expiry = self.last_expiry.max(now.saturating_add(span));
        self.log.add(amount, self.last_expiry, now);
        if now < self.spaced_until {
            let gap = u128::from(span) * u128::from(amount) / u128::from(self.limit);
            self.next_at = now.saturating_add(gap as Micros);
        }
    }

    /// Undoes the charge of a call. Without `sent_at`, that is taken to be the latest call.
    pub(super) fn refund(&mut self, margin: Micros, amount: u64, sent_at: Option<Micros>) {
        let span = self.span.saturating_add(self.needed(margin));
        self.log.remove(amount, sent_at.map_or(self.last_expiry, |at| at.saturating_add(span)));
    }

    /// Spaces calls evenly for one period from `until`. If the refusal named this window, its
    /// wait is better evidence than our guess of when the unexplained amount expires.
    pub(super) fn refuse(&mut self, until: Micros, is_named: bool) {
        self.spaced_until = self.spaced_until.max(until.saturating_add(self.span));
        if is_named {
            self.log.remove(self.unexplained, self.unexplained_expiry);
            self.unexplained = 0;
        }
    }

    /// Takes what a budget says remains. It is ignored while calls are spaced, or the budget that
    /// is fetched after a refusal would turn a short wait into a whole period.
    pub(super) fn set_remaining(&mut self, now: Micros, margin: Micros, remaining: u64) {
        if now < self.spaced_until {
            return;
        }
        self.log.remove(self.unexplained, self.unexplained_expiry);
        let before = if now < self.unexplained_expiry { self.unexplained } else { 0 };
        let (expiry, margin) = (now.saturating_add(self.span), self.needed(margin));

        // The budget counts at most all of our charges. For certain it counts those that are
        // neither about to expire nor from the last two margins.
        let live_at = |moment| u64::MAX - self.log.remaining(u64::MAX, moment);
        let recent = live_at(expiry.saturating_sub(margin + 1));
        let counted = live_at(now + margin + self.rounding).saturating_sub(recent);
        let spent = self.limit.saturating_sub(remaining);
        self.unexplained =
            before.clamp(spent.saturating_sub(live_at(now)), spent.saturating_sub(counted));

        if self.unexplained > before {
            self.unexplained_expiry = expiry;
        }
        if self.unexplained > 0 {
            self.log.add(self.unexplained, self.unexplained_expiry, now);
        }
    }

    pub(super) fn idle_at(&self) -> Micros {
        self.log.idle_at().max(self.spaced_until).max(self.next_at)
    }
}
