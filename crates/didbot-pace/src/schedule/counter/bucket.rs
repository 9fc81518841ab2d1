//! The client's copy of one of the server's token buckets.

use std::collections::VecDeque;

use didbot_budget::{Bucket, Micros, Rate};

/// A bucket whose charges reach the server at some unknown moment within the margin.
///
/// A charge may arrive at once, so it counts from the moment it is sent. It may also arrive at the
/// end of the margin, and a full bucket gains nothing until then, so its refill starts only then.
/// In between, the charge is *pending*.
#[derive(Debug)]
pub(super) struct RemoteBucket {
    rate: Rate,
    /// The bucket without the pending charges.
    arrived: Bucket,
    /// The same with only this pacer's charges. A refusal gives back no more than this lacks.
    own: Bucket,
    /// The pending charges, each with the moment by which it has arrived.
    pending: VecDeque<(Micros, u64)>,
    /// Their sum, in tokens.
    pending_total: u128,
    /// The charges of the last two margins, each with the end of that time. A budget needs a
    /// margin to travel back, so one that is received now may not count these.
    recent: VecDeque<(Micros, u64)>,
}

impl RemoteBucket {
    pub(super) fn new(rate: Rate) -> Self {
        Self {
            rate,
            arrived: Bucket::default(),
            own: Bucket::default(),
            pending: VecDeque::new(),
            pending_total: 0,
            recent: VecDeque::new(),
        }
    }

    /// Applies the charges that have arrived by `now`, and returns the deficit of `arrived`.
    fn advance(&mut self, now: Micros) -> u128 {
        while let Some((at, amount)) = self.pending.pop_front_if(|(at, _)| *at <= now) {
            self.arrived.charge(&self.rate, at, amount);
            self.own.charge(&self.rate, at, amount);
            self.pending_total -= u128::from(amount);
        }
        while self.recent.pop_front_if(|(until, _)| *until < now).is_some() {}
        self.arrived.deficit(&self.rate, now)
    }

    fn pending_scaled(&self) -> u128 {
        self.pending_total * u128::from(self.rate.period)
    }

    /// The least time that it takes to pay `amount`, which may be more than a burst.
    pub(super) fn time_for(&mut self, now: Micros, amount: u64) -> Micros {
        let deficit = self.advance(now) + self.pending_scaled();
        self.rate.wait(deficit, amount).unwrap_or(0)
    }

    /// The earliest moment at which it may be able to pay `amount`. If that is `now`, it can.
    pub(super) fn ready_at(&mut self, now: Micros, amount: u64) -> Micros {
        let refilled_at = now.saturating_add(self.time_for(now, amount));
        let needs_an_arrival = self.rate.wait(self.pending_scaled(), amount).is_some();
        let arrival = self.pending.front().filter(|_| needs_an_arrival);
        refilled_at.max(arrival.map_or(0, |&(at, _)| at))
    }

    pub(super) fn spend(&mut self, now: Micros, margin: Micros, amount: u64) {
        self.pending.push_back((now + margin, amount));
        self.recent.push_back((now + 2 * margin, amount));
        self.pending_total += u128::from(amount);
    }

    /// Undoes the charge of a refused call, less what has been refilled since.
    pub(super) fn refund(&mut self, now: Micros, amount: u64) {
        let scaled = self.rate.scaled(amount);
        let arrived = self.advance(now).min(self.own.deficit(&self.rate, now)).min(scaled);
        // We do not know whether that charge is still pending. Refunding from `arrived` where
        // possible is the safe choice, because a pending charge that stays is refilled later.
        if arrived < scaled
            && let Some(index) = self.pending.iter().position(|&(_, pending)| pending == amount)
        {
            self.pending.remove(index);
            self.pending_total -= u128::from(amount);
        } else {
            self.arrived.full_at -= arrived;
            self.own.full_at -= arrived;
        }
    }

    /// Lowers it so that it holds at most `amount` at `until`. If the refusal named this bucket,
    /// the server's holds exactly that much then, and all that we counted before is replaced.
    pub(super) fn refuse(&mut self, now: Micros, until: Micros, amount: u64, is_named: bool) {
        self.advance(now);
        let mut drained = Bucket::default();
        drained.charge(&self.rate, until, self.rate.burst.saturating_sub(amount));
        if is_named {
            *self = Self { arrived: drained, ..Self::new(self.rate) };
        } else {
            drained.full_at = drained.full_at.saturating_sub(self.pending_scaled());
            self.arrived = self.arrived.max(drained);
        }
    }

    /// Takes new figures. What was spent stays spent, unless the budget tells what remains.
    pub(super) fn update(&mut self, now: Micros, rate: Rate, remaining: Option<u64>) {
        let mut deficit = self.advance(now);
        let is_same = rate == self.rate;
        if is_same && remaining.is_none() {
            return;
        }
        if rate.period != self.rate.period {
            deficit = deficit.div_ceil(self.rate.period.into()) * u128::from(rate.period);
        }
        (self.rate, self.own) = (rate, Bucket::default());
        let pending = self.pending_scaled();
        if let Some(remaining) = remaining {
            let told = rate.scaled(rate.burst.saturating_sub(remaining));
            let recent: u128 = self.recent.iter().map(|&(_, amount)| rate.scaled(amount)).sum();
            // What remains is rounded down. If our own count explains it, that is the more exact.
            let is_explained = is_same && deficit + pending + rate.scaled(1) > told;
            let least = if is_explained { 0 } else { told };
            deficit = deficit.clamp(least, told + recent.saturating_sub(pending));
        }
        // The budget may count pending charges already. Counted twice, they must not make a debt.
        let max_deficit = rate.scaled(rate.burst).saturating_sub(pending);
        self.arrived = Bucket { full_at: rate.refilled(now) + deficit.min(max_deficit) };
    }

    /// The earliest moment at which it may be full. If that is `now`, it is.
    pub(super) fn idle_at(&mut self, now: Micros) -> Micros {
        self.ready_at(now, self.rate.burst)
    }
}
