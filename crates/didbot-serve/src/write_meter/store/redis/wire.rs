//! What the script is asked, and what it answers. A number is a little-endian double, unless it is
//! a byte. An amount is two numbers, as `lua/amount.lua` explains.
//!
//! ```text
//! request   keys (byte), verb (byte), now, counters, terms of ops, terms of bytes,
//!           [max_scopes, counter...], [state as of the charge that is settled], [addresses.max]
//! keys      a bit for each that it has: the account's, the host's, a spare, the list of addresses
//! terms     refill, burst (amount), cost (amount; negative for a refund)
//! counter   terms, kind (byte), amount, size, period, scope (16 bytes), name, NUL, record
//!
//! answer    [-1 if nothing was paid, wait for max_scopes], record of each counter, state
//! state     now, idle_at, epoch, level of ops, level of bytes, [history of ops, history of bytes]
//! level     full_at (amount), refill, time to fill
//! history   refunded (amount), excess (amount)
//! record    its length (byte), and for a window:  expiry, wait, remaining
//!                              for a bucket:      level, history, epoch
//!                              for a shared one:  level, history, epoch, lasting, at, recent
//! ```

use std::{sync::Arc, time::Duration};

use bytes::{Buf, BufMut};
use didbot_budget::{Figures, Limit, Micros, NAMED, OPS, Rate, Share, Unit, Usage};
use smallvec::SmallVec;

use super::script::{Digest, PayerDigest, scope_digest};
use crate::write_meter::{
    charge::{Charge, Payer, Settlement},
    refusal::Exceeded,
    store::level::Level,
    table::{Key, Secret},
};

/// The answer to a request that did nothing, and must be sent again with a spare key.
pub(super) const NEEDS_SPARE_KEY: &[u8] = b"spare";
/// The answer to a request that did nothing, because there is no room for its address.
pub(super) const NO_ROOM: &[u8] = b"full";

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

/// The charges that go to the script in one step, and its last answer to them.
#[derive(Clone)]
pub(super) struct Request {
    pub(super) owner: PayerDigest,
    /// Ops and bytes or neither, and then named limits.
    pub(super) items: Vec<Item>,
    max_scopes: usize,
    pub(super) is_paid: bool,
    scopes_wait: Micros,
    /// The account's state in the last answer.
    state: Vec<u8>,
}

/// One charge.
#[derive(Clone)]
pub(super) struct Item {
    pub(super) limit: Arc<Limit>,
    pub(super) figures: Figures,
    /// Its scope value's name in memory, and in the store.
    pub(super) scope: Option<(Key, Digest)>,
    pub(super) amount: u64,
    /// What the next step spends, or asks about. It is negative for a refund.
    pub(super) change: i128,
    /// Its counter after the last step, once there is an answer.
    pub(super) level: Option<Level>,
    record: Vec<u8>,
}

impl Request {
    pub(super) fn new(owner: PayerDigest, items: Vec<Item>, max_scopes: usize) -> Self {
        Self { owner, items, max_scopes, is_paid: false, scopes_wait: 0, state: Vec::new() }
    }

    pub(super) fn of(payer: &Payer<'_>, charges: &[Charge<'_>], secret: &Secret) -> Self {
        let item = |&Charge { limit, figures, scope, amount }: &Charge<'_>| Item {
            limit: limit.clone(),
            figures,
            scope: scope
                .map(|(name, value)| (secret.scope(name, value), scope_digest(name, value))),
            amount,
            change: amount.into(),
            level: None,
            record: Vec::new(),
        };
        let items = charges.iter().map(item).collect();
        Self::new(PayerDigest::new(payer.identity), items, payer.policy.max_scopes())
    }

    pub(super) fn uses_account_key(&self) -> bool {
        self.items.first().is_some_and(|item| item.limit.index == OPS)
    }

    pub(super) fn uses_host_key(&self) -> bool {
        self.items.iter().any(|item| item.limit.is_shared)
    }

    /// `addresses.max`, if it uses the list of addresses.
    pub(super) fn max_addresses(&self) -> Option<usize> {
        self.owner.max_addresses.filter(|_| self.uses_account_key())
    }

    /// About the most that it takes the server to run.
    pub(super) fn cost(&self) -> Duration {
        let micros = |item: &Item| match (item.figures, item.limit.unit) {
            (Figures::Window { .. }, Unit::Calls) => {
                MICROS_PER_COUNTER + MICROS_PER_MEMBER * item.change.unsigned_abs() as u64
            }
            _ => MICROS_PER_COUNTER,
        };
        let micros = MICROS_PER_COUNTER + self.parts().1.iter().map(micros).sum::<u64>();
        // Settling also reads and writes each bucket's latest refunds.
        Duration::from_micros(if self.state.is_empty() { micros } else { 2 * micros })
    }

    /// Takes the shared charges out, into a request of their own.
    pub(super) fn split_off_shared(&mut self) -> Self {
        let shared = self.items.extract_if(.., |item| item.limit.is_shared).collect();
        Self::new(self.owner, shared, self.max_scopes)
    }

    pub(super) fn is_changed_by(&self, settlement: Settlement) -> bool {
        self.items.iter().any(|item| settlement.amount(&item.limit, item.amount) != item.amount)
    }

    /// Makes its next step the one that settles its charges.
    pub(super) fn prepare(&mut self, settlement: Settlement) {
        for Item { limit, amount, change, .. } in &mut self.items {
            *change = i128::from(settlement.amount(limit, *amount)) - i128::from(*amount);
        }
    }

    /// With no `now`, the script reads the store's clock.
    pub(super) fn encode(&self, verb: Verb, now: Option<Micros>, has_spare_key: bool) -> Vec<u8> {
        let ((built_in, counters), max_addresses) = (self.parts(), self.max_addresses());
        let keys =
            [self.uses_account_key(), self.uses_host_key(), has_spare_key, max_addresses.is_some()];
        let mut bytes = Vec::with_capacity(2 * STATE);
        bytes.put_u8(keys.iter().rfold(0, |bits, &is_used| bits << 1 | u8::from(is_used)));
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
        counters.iter().for_each(|item| item.put_counter(&mut bytes, self.owner));
        bytes.put_slice(&self.state);
        if let Some(max) = max_addresses {
            bytes.put_f64_le(max as f64);
        }
        bytes
    }

    /// Takes in the answer to `verb`. `None` if `bytes` are too few to be that.
    pub(super) fn decode(&mut self, verb: Verb, mut bytes: Vec<u8>) -> Option<()> {
        let mut rest = &bytes[..];
        self.is_paid = !rest.starts_with(&(-1_f64).to_le_bytes());
        self.scopes_wait = if self.is_paid { 0 } else { number(rest.split_off(..2 * NUMBER)?, 1) };
        let record = |_| {
            let length = usize::from(rest.try_get_u8().ok()?);
            rest.split_off(..length)
        };
        let records: SmallVec<[&[u8]; 4]> =
            self.parts().1.iter().map(record).collect::<Option<_>>()?;
        let (now, is_spent) = (number(rest.get(..STATE)?, 0), self.is_paid || verb == Verb::Settle);
        let built_in = self.parts().0.len();
        for (index, item) in self.items.iter_mut().enumerate() {
            let record = match index.checked_sub(built_in) {
                None => &rest[(3 + 4 * index) * NUMBER..],
                Some(counter) => {
                    item.record = records[counter].to_vec();
                    records[counter]
                }
            };
            // A settlement may meet a bucket that has moved on to another rate.
            let has_rate = item.figures.rate().is_none_or(|rate| rate.refill == number(record, 2));
            item.level = has_rate.then(|| item.read_level(record, now, is_spent));
        }
        let state_at = bytes.len() - rest.len();
        drop(records);
        bytes.drain(..state_at);
        self.state = bytes;
        Some(())
    }

    /// Each charge that has been answered, with its level.
    pub(super) fn levels(&self) -> impl Iterator<Item = (&Item, Level)> {
        self.items.iter().filter_map(|item| Some((item, item.level?)))
    }

    /// The limit with the longest wait, among those that could not pay.
    pub(super) fn exceeded(&self) -> Option<Exceeded> {
        if self.is_paid {
            return None;
        }
        let limits =
            self.levels().filter_map(|(item, level)| level.exceeded(&item.limit, item.amount));
        let scopes =
            (self.scopes_wait > 0).then(|| Exceeded::scopes(self.max_scopes, self.scopes_wait, 0));
        Exceeded::longest(limits.chain(scopes))
    }

    fn parts(&self) -> (&[Item], &[Item]) {
        self.items.split_at(if self.uses_account_key() { NAMED } else { 0 })
    }
}

impl Item {
    /// The same counter, with nothing charged or answered.
    pub(super) fn unspent(&self) -> Self {
        let Self { limit, figures, scope, .. } = self.clone();
        Self { limit, figures, scope, amount: 0, change: 0, level: None, record: Vec::new() }
    }

    pub(super) fn scope_key(&self) -> Option<Key> {
        self.scope.map(|(key, _)| key)
    }

    fn put_terms(&self, bytes: &mut Vec<u8>) {
        match &self.figures {
            Figures::Bucket(rate) => put_terms(bytes, rate, self.change),
            Figures::Window { .. } => bytes.put_bytes(0, TERMS),
        }
    }

    fn put_counter(&self, bytes: &mut Vec<u8>, owner: PayerDigest) {
        let (kind, period) = match self.figures {
            Figures::Window { period, .. } if self.limit.unit == Unit::Calls => (1, period),
            Figures::Window { period, .. } => (2, period),
            Figures::Bucket(rate) if self.limit.is_shared => (4, Share::new(rate).step),
            Figures::Bucket(_) => (3, 0),
        };
        self.put_terms(bytes);
        bytes.put_u8(kind);
        for number in [self.change as f64, self.figures.capacity() as f64, period as f64] {
            bytes.put_f64_le(number);
        }
        let scope = self.scope.map(|(_, digest)| digest).unwrap_or_default();
        bytes.put_slice(if self.limit.is_shared { &owner.digest } else { &scope });
        bytes.put_slice(self.limit.name.as_bytes());
        bytes.put_slice(&[0, self.record.len() as u8]);
        bytes.put_slice(&self.record);
    }

    fn read_level(&self, record: &[u8], now: Micros, is_spent: bool) -> Level {
        let deficit = |rate: Rate| {
            rate.refilled(number(record, 0).saturating_sub(now)) + u128::from(number(record, 1))
        };
        match self.figures {
            Figures::Bucket(rate) if self.limit.is_shared => {
                let [lasting, at, recent] = [9, 10, 11].map(|index| number(record, index));
                let usage = Usage { lasting, recent, at };
                Level::Shared { share: Share::new(rate), deficit: deficit(rate), usage, now }
            }
            Figures::Bucket(rate) => Level::Bucket { rate, deficit: deficit(rate) },
            Figures::Window { limit: size, period } => {
                // A window's record is from before the step.
                let remaining =
                    i128::from(number(record, 2)) - if is_spent { self.change } else { 0 };
                Level::Window {
                    size,
                    period,
                    remaining: remaining.clamp(0, size.into()) as u64,
                    wait: Some(number(record, 1)).filter(|&wait| wait > 0),
                    empty_in: number(record, 0).saturating_sub(now),
                }
            }
        }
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

fn number(numbers: &[u8], index: usize) -> u64 {
    numbers.as_chunks().0.get(index).map_or(0, |bytes| f64::from_le_bytes(*bytes) as u64)
}
