//! The server's bucket, as seen from the other end of a trip.

use std::collections::VecDeque;

use didbot_budget::internal::{Bucket, Micros, Rate};

/// A bucket whose charges arrive at some moment within the margin.
///
/// A charge counts from the moment it leaves, since it may arrive at once, but is refilled only
/// from the end of its trip, since the server's bucket may have stood full until then.
#[derive(Debug)]
pub(super) struct RemoteBucket {
    rate: Rate,
    arrived: Bucket,
    /// The part of that which our own charges account for. The rest was told.
    own: Bucket,
    /// The charges under way, with the moments by which they have arrived.
    trips: VecDeque<(Micros, u64)>,
    /// Their sum, in drops.
    under_way: u128,
    /// The charges that a budget may not count yet, since it too makes a trip, and until when.
    untold: VecDeque<(Micros, u64)>,
}

impl RemoteBucket {
    pub(super) fn new(rate: Rate) -> Self {
        let (arrived, own, trips, under_way, untold) = Default::default();
        Self { rate, arrived, own, trips, under_way, untold }
    }

    /// The drops by which what has arrived leaves it short of full.
    fn settle(&mut self, now: Micros) -> u128 {
        while let Some((at, cost)) = self.trips.pop_front_if(|(at, _)| *at <= now) {
            self.arrived.charge(&self.rate, at, cost);
            self.own.charge(&self.rate, at, cost);
            self.under_way -= self.rate.scaled(cost);
        }
        while self.untold.pop_front_if(|(until, _)| *until < now).is_some() {}
        self.arrived.deficit(&self.rate, now)
    }

    /// The least time that it takes to pay `cost`, which may be more than a burst.
    pub(super) fn time_for(&mut self, now: Micros, cost: u64) -> Micros {
        let lack = self.settle(now) + self.under_way;
        self.rate.wait(lack, cost).unwrap_or(0)
    }

    /// A moment before which it cannot pay `cost`. It can if that is `now`.
    pub(super) fn opens_at(&mut self, now: Micros, cost: u64) -> Micros {
        let refilled_at = now.saturating_add(self.time_for(now, cost));
        let needs_an_arrival = self.rate.wait(self.under_way, cost).is_some();
        let arrival = self.trips.front().filter(|_| needs_an_arrival);
        refilled_at.max(arrival.map_or(0, |&(at, _)| at))
    }

    pub(super) fn spend(&mut self, now: Micros, margin: Micros, cost: u64) {
        self.trips.push_back((now + margin, cost));
        self.untold.push_back((now + 2 * margin, cost));
        self.under_way += self.rate.scaled(cost);
    }

    /// Takes back the booking of a refused call, less what has been refilled since.
    pub(super) fn give_back(&mut self, now: Micros, cost: u64) {
        let drops = self.rate.scaled(cost);
        let arrived = self.settle(now).min(self.own.deficit(&self.rate, now)).min(drops);
        // Either may be that call. A trip that is kept is refilled later, which is the safe side.
        if arrived < drops
            && let Some(trip) = self.trips.iter().position(|&(_, booked)| booked == cost)
        {
            self.trips.remove(trip);
            self.under_way -= drops;
        } else {
            self.arrived.full_at -= arrived;
            self.own.full_at -= arrived;
        }
    }

    /// Leaves it holding no more than `cost` at `until`. If the server `named` it, that is exactly
    /// what it will hold, and what was booked for refused calls is void.
    pub(super) fn drain(&mut self, now: Micros, until: Micros, cost: u64, named: bool) {
        self.settle(now);
        let mut drained = Bucket::default();
        drained.charge(&self.rate, until, self.rate.burst.saturating_sub(cost));
        if named {
            *self = Self { arrived: drained, ..Self::new(self.rate) };
        } else {
            drained.full_at = drained.full_at.saturating_sub(self.under_way);
            self.arrived = self.arrived.max(drained);
        }
    }

    /// Takes new figures, and keeps what was spent unless what remains is told.
    pub(super) fn retell(&mut self, now: Micros, rate: Rate, remaining: Option<u64>) {
        let known = self.settle(now);
        if rate != self.rate || remaining.is_some() {
            let lack = remaining.map_or(known, |left| {
                let told = rate.scaled(rate.burst.saturating_sub(left));
                let untold: u128 = self.untold.iter().map(|&(_, cost)| rate.scaled(cost)).sum();
                known.clamp(told, told + untold.saturating_sub(self.under_way))
            });
            // The server may have counted what is under way already, but never goes below empty.
            let most = rate.scaled(rate.burst).saturating_sub(self.under_way);
            self.arrived = Bucket { full_at: rate.refilled(now) + lack.min(most) };
            (self.rate, self.own) = (rate, Bucket::default());
        }
    }

    /// A moment before which it is not full. It is if that is `now`.
    pub(super) fn idle_at(&mut self, now: Micros) -> Micros {
        self.opens_at(now, self.rate.burst)
    }
}
