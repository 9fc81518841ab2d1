//! What the script is asked, and what it answers. A number is a little-endian double, unless it is
//! a byte. An amount is two numbers, as `lua/amount.lua` explains.
//!
//! ```text
//! request   keys (byte), verb (byte), now, counters, terms of ops, terms of bytes,
//!           [max_scopes, counter...], [state as of the charge that is settled]
//! terms     refill, burst (amount), cost (amount; negative for a refund)
//! counter   terms, kind (byte), amount, size, period, scope (16 bytes), name, NUL, record
//!
//! answer    [-1 if nothing was paid, wait for max_scopes], record of each counter, state
//! state     now, idle_at, epoch, level of ops, level of bytes, [history of ops, history of bytes]
//! level     full_at (amount), refill, time to fill
//! history   refunded (amount), excess (amount)
//! record    its length (byte), and for a window:  expiry, wait, remaining
//!                              for a bucket:      level, history, epoch
//!                              for a shared one:  level, history, epoch, usage, now
//! ```

use std::{sync::Arc, time::Duration};

use bytes::{Buf, BufMut};
use didbot_budget::{BYTES, Figures, Limit, Micros, NAMED, OPS, Rate, Share, Unit};
use smallvec::SmallVec;

use super::keys::{self, Digest};
use crate::write_meter::{
    charge::{Charge, Settlement},
    refusal::Exceeded,
    store::level::Level,
};

const NUMBER: usize = size_of::<f64>();
const TERMS: usize = 5 * NUMBER;
const STATE: usize = 11 * NUMBER;
/// Longer than a bucket can take to fill, debt and all. Twice this is still exact.
const MAX_COST: u128 = 1 << 52;
/// About the most that the server takes for an account's ops and bytes, and for each named limit.
const MICROS_PER_COUNTER: u64 = 100;
/// A window of calls also stores a member for each unit of a call's weight.
const MICROS_PER_MEMBER: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Peek = 0,
    Charge = 1,
    Settle = 2,
    Reset = 3,
}

/// The charges that go to the script in one step: ops and bytes or neither, and then named limits.
#[derive(Default)]
pub(super) struct Request {
    items: SmallVec<[Item; 2]>,
    max_scopes: usize,
    /// The account's state as of the charge, once that is made.
    state: Vec<u8>,
}

struct Item {
    limit: Arc<Limit>,
    figures: Figures,
    scope: Digest,
    /// Negative for a refund.
    amount: i128,
    /// Its counter as of the charge, once that is made.
    record: Vec<u8>,
}

impl Request {
    pub(super) fn new(account: Digest, charges: &[Charge<'_>], max_scopes: usize) -> Self {
        let item = |&Charge { limit, figures, scope, amount }: &Charge<'_>| {
            let scope = scope.map_or([0; 16], |(name, value)| keys::scope_digest(name, value));
            let scope = if limit.is_shared { account } else { scope };
            Item { limit: limit.clone(), figures, scope, amount: amount.into(), record: Vec::new() }
        };
        Self { items: charges.iter().map(item).collect(), max_scopes, state: Vec::new() }
    }

    pub(super) fn uses_account_key(&self) -> bool {
        self.items.first().is_some_and(|item| item.limit.index == OPS)
    }

    pub(super) fn uses_host_key(&self) -> bool {
        self.items.iter().any(|item| item.limit.is_shared)
    }

    /// About the most that it takes the server to run.
    pub(super) fn cost(&self) -> Duration {
        let micros = |item: &Item| match (item.figures, item.limit.unit) {
            (Figures::Window { .. }, Unit::Calls) => {
                MICROS_PER_COUNTER + MICROS_PER_MEMBER * item.amount.unsigned_abs() as u64
            }
            _ => MICROS_PER_COUNTER,
        };
        let micros = MICROS_PER_COUNTER + self.parts().1.iter().map(micros).sum::<u64>();
        // Settling also reads and writes each bucket's latest refunds.
        Duration::from_micros(if self.state.is_empty() { micros } else { 2 * micros })
    }

    /// The account's own charges, and the shared ones.
    pub(super) fn split(self) -> [Self; 2] {
        let (shared, own) = self.items.into_iter().partition(|item| item.limit.is_shared);
        [own, shared].map(|items| Self {
            items,
            max_scopes: self.max_scopes,
            state: self.state.clone(),
        })
    }

    /// Keeps what settling needs of the answer that paid it.
    pub(super) fn paid(mut self, answer: Answer) -> Self {
        let counters = self.items.iter_mut().filter(|item| item.limit.index >= NAMED);
        counters.zip(answer.records).for_each(|(item, record)| item.record = record);
        Self { state: answer.state, ..self }
    }

    pub(super) fn is_changed_by(&self, settlement: Settlement) -> bool {
        self.items
            .iter()
            .any(|item| settlement.amount(&item.limit, item.amount as u64) != item.amount as u64)
    }

    /// The request that settles this one, which was paid.
    pub(super) fn settling(mut self, settlement: Settlement) -> Self {
        for Item { limit, amount, .. } in &mut self.items {
            *amount = i128::from(settlement.amount(limit, *amount as u64)) - *amount;
        }
        self
    }

    /// With no `now`, the script reads the store's clock.
    pub(super) fn encode(&self, verb: Verb, now: Option<Micros>) -> Vec<u8> {
        let (built_in, counters) = self.parts();
        let mut bytes = Vec::with_capacity(2 * STATE);
        bytes.put_u8(u8::from(self.uses_account_key()) | u8::from(self.uses_host_key()) << 1);
        bytes.put_u8(verb as u8);
        bytes.put_f64_le(now.map_or(-1.0, |now| now as f64));
        bytes.put_f64_le(counters.len() as f64);
        if built_in.is_empty() {
            // Buckets that pay a cost of nothing.
            (0..NAMED).for_each(|_| put_terms(&mut bytes, &Rate::per_hour(1, 0), 0));
        }
        built_in.iter().for_each(|item| item.put_terms(&mut bytes));
        if !counters.is_empty() {
            bytes.put_f64_le(self.max_scopes as f64);
        }
        counters.iter().for_each(|item| item.put_counter(&mut bytes));
        bytes.put_slice(&self.state);
        bytes
    }

    /// `None` if `bytes` are too few to be its answer.
    pub(super) fn answer(&self, mut bytes: Vec<u8>) -> Option<Answer> {
        let mut rest = &bytes[..];
        let is_paid = !rest.starts_with(&(-1_f64).to_le_bytes());
        let scopes_wait = match is_paid {
            true => 0,
            false => number(rest.split_off(..2 * NUMBER)?, 1),
        };
        let record = |_| {
            let length = usize::from(rest.try_get_u8().ok()?);
            rest.split_off(..length).map(<[u8]>::to_vec)
        };
        let records = self.parts().1.iter().map(record).collect::<Option<_>>()?;
        bytes.drain(..bytes.len() - rest.len());
        (bytes.len() >= STATE).then_some(Answer { is_paid, scopes_wait, records, state: bytes })
    }

    /// Each limit with its level, in the order of the charges.
    pub(super) fn levels<'a>(
        &'a self,
        answer: &Answer,
    ) -> impl Iterator<Item = (&'a Arc<Limit>, Level)> {
        let (built_in, counters) = self.parts();
        let built_in = built_in
            .iter()
            .zip([OPS, BYTES].map(|index| &answer.state[(3 + 4 * index) * NUMBER..]));
        let all = built_in.chain(counters.iter().zip(answer.records.iter().map(Vec::as_slice)));
        all.map(|(item, record)| (&item.limit, item.level(record, number(&answer.state, 0))))
    }

    /// Each limit with its level after the step that `answer` made. A window tells the one before.
    pub(super) fn levels_after(
        &self,
        answer: &Answer,
    ) -> impl Iterator<Item = (Arc<Limit>, Level)> {
        self.levels(answer).zip(&self.items).map(|((limit, mut level), item)| {
            if let Level::Window { size, remaining, .. } = &mut level {
                *remaining = (i128::from(*remaining) - item.amount).clamp(0, (*size).into()) as u64;
            }
            (limit.clone(), level)
        })
    }

    pub(super) fn amounts(&self) -> impl Iterator<Item = u64> {
        self.items.iter().map(|item| item.amount as u64)
    }

    /// The limit with the longest wait, among those that cannot pay.
    pub(super) fn exceeded(&self, answer: &Answer) -> Option<Exceeded> {
        let levels = self.levels(answer).zip(&self.items);
        let limits =
            levels.filter_map(|((limit, level), item)| level.exceeded(limit, item.amount as u64));
        let scopes = (answer.scopes_wait > 0)
            .then(|| Exceeded::scopes(self.max_scopes, answer.scopes_wait, 0));
        Exceeded::longest(limits.chain(scopes))
    }

    fn parts(&self) -> (&[Item], &[Item]) {
        self.items.split_at(if self.uses_account_key() { NAMED } else { 0 })
    }
}

impl Item {
    fn put_terms(&self, bytes: &mut Vec<u8>) {
        match &self.figures {
            Figures::Bucket(rate) => put_terms(bytes, rate, self.amount),
            Figures::Window { .. } => bytes.put_bytes(0, TERMS),
        }
    }

    fn level(&self, record: &[u8], now: Micros) -> Level {
        let deficit = |rate: Rate| {
            rate.refilled(number(record, 0).saturating_sub(now)) + u128::from(number(record, 1))
        };
        match self.figures {
            Figures::Bucket(rate) if self.limit.is_shared => {
                let share = Share::new(rate);
                let usage = share.usage(number(record, 9), now);
                Level::Shared { share, deficit: deficit(rate), usage, now }
            }
            Figures::Bucket(rate) => Level::Bucket { rate, deficit: deficit(rate) },
            Figures::Window { limit, period } => Level::Window {
                size: limit,
                period,
                remaining: number(record, 2),
                wait: Some(number(record, 1)).filter(|&wait| wait > 0),
                empty_in: number(record, 0).saturating_sub(now),
            },
        }
    }

    fn put_counter(&self, bytes: &mut Vec<u8>) {
        let (kind, period) = match self.figures {
            Figures::Window { period, .. } if self.limit.unit == Unit::Calls => (1, period),
            Figures::Window { period, .. } => (2, period),
            Figures::Bucket(rate) if self.limit.is_shared => (4, Share::new(rate).step),
            Figures::Bucket(_) => (3, 0),
        };
        self.put_terms(bytes);
        bytes.put_u8(kind);
        [self.amount as f64, self.figures.capacity() as f64, period as f64]
            .iter()
            .for_each(|number| bytes.put_f64_le(*number));
        bytes.put_slice(&self.scope);
        bytes.put_slice(self.limit.name.as_bytes());
        bytes.put_slice(&[0, self.record.len() as u8]);
        bytes.put_slice(&self.record);
    }
}

fn put_terms(bytes: &mut Vec<u8>, rate: &Rate, cost: i128) {
    bytes.put_f64_le(rate.refill as f64);
    for tokens in [rate.burst.into(), cost] {
        let (scaled, refill) = (rate.scaled(tokens.unsigned_abs() as u64), u128::from(rate.refill));
        for part in [(scaled / refill).min(MAX_COST), scaled % refill] {
            bytes.put_f64_le(part as u64 as f64 * tokens.signum() as f64);
        }
    }
}

pub(super) struct Answer {
    pub(super) is_paid: bool,
    scopes_wait: Micros,
    records: Vec<Vec<u8>>,
    state: Vec<u8>,
}

fn number(numbers: &[u8], index: usize) -> u64 {
    numbers.as_chunks().0.get(index).map_or(0, |bytes| f64::from_le_bytes(*bytes) as u64)
}
