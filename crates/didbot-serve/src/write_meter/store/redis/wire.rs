//! What the script is asked, and what it answers. Every number is a little-endian double.
//!
//! ```text
//! request     verb, now, slots, terms of ops, terms of bytes, [max_scopes, slot...], [paid]
//! terms       refill, burst (2), cost (2)
//! slot        limit, period, 16 bytes of scope, name, NUL
//! paid        each slot's free_at, state
//! not paid    -1, the longest wait of a window, which slot has it, state
//! state       now, idle_at, epoch, ops, bytes, [amendments of ops, amendments of bytes]
//! bucket      full_at (2), refill, burst
//! amendments  refunded (2), excess (2)
//! ```

use bytes::{Buf, BufMut};
use didbot_budget::internal::{Micros, Rate};
use ring::digest::{Context, SHA256};

use crate::write_meter::{
    account::Account,
    policy::{BYTES, Charge, Kind, OPS},
    refusal::Exceeded,
    store::level::{Level, OpsLevel},
};

/// Changes with anything that the script stores, so that two formats never share a key.
const FORMAT: &str = "v1";

pub(super) const SOURCE: &str = concat!(
    "local function amend_lua()\n",
    include_str!("lua/amend.lua"),
    "end\nlocal function windows_lua()\n",
    include_str!("lua/windows.lua"),
    "end\n",
    include_str!("lua/decide.lua"),
);

const NUMBER: usize = size_of::<f64>();
const STATE: usize = 11 * NUMBER;

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Peek = 0,
    Charge = 1,
    Refund = 2,
}

/// An account's key. Its text is hashed, so it cannot bring a hash tag or another key's name.
pub(super) fn key(prefix: &str, account: &Account) -> String {
    let digest = u128::from_be_bytes(digest(&[account.as_str().as_bytes()]));
    format!("{prefix}:{FORMAT}:{{{digest:032x}}}")
}

fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    *context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}

/// A request, less its verb and its time.
pub(super) struct Request {
    bytes: Vec<u8>,
    slots: usize,
    pub(super) rates: [Rate; 2],
}

impl Request {
    pub(super) fn new(charges: &[Charge<'_>], max_scopes: usize) -> Self {
        let slots = charges.len() - 2;
        // With room for the answer, which a refund sends back.
        let mut bytes = Vec::with_capacity(2 * STATE);
        bytes.put_f64_le(slots as f64);
        for (index, charge) in charges.iter().enumerate() {
            if index == 2 {
                bytes.put_f64_le(max_scopes as f64);
            }
            match charge.limit.kind {
                Kind::Bucket(rate) => {
                    bytes.put_f64_le(rate.refill as f64);
                    for scaled in [rate.scaled(rate.burst), rate.scaled(charge.amount)] {
                        bytes.put_f64_le((scaled / u128::from(rate.refill)) as u64 as f64);
                        bytes.put_f64_le((scaled % u128::from(rate.refill)) as u64 as f64);
                    }
                }
                Kind::Window { size, period } => {
                    bytes.put_f64_le(size as f64);
                    bytes.put_f64_le(period as f64);
                    bytes.put_slice(&charge.scope.map_or([0; 16], |(name, value)| {
                        digest(&[&(name.len() as u64).to_be_bytes(), name.as_bytes(), value])
                    }));
                    bytes.put_slice(charge.limit.name.as_bytes());
                    bytes.put_u8(0);
                }
            }
        }
        Self { bytes, slots, rates: rates(charges) }
    }

    /// The request that undoes this one, which was answered with `paid`.
    pub(super) fn refund(mut self, paid: &Answer) -> Self {
        self.bytes.put_slice(&paid.bytes);
        self
    }

    /// With no `now`, the script reads the store's clock.
    pub(super) fn encode(&self, verb: Verb, now: Option<Micros>) -> Vec<u8> {
        let head = [f64::from(verb as u8), now.map_or(-1.0, |now| now as f64)];
        [head.map(f64::to_le_bytes).as_flattened(), &self.bytes].concat()
    }

    /// `None` if `bytes` are too few to be its answer.
    pub(super) fn answer(&self, bytes: Vec<u8>) -> Option<Answer> {
        let is_paid = f64::from_le_bytes(*bytes.first_chunk()?) >= 0.0;
        let state = NUMBER * if is_paid { self.slots } else { 3 };
        (bytes.len() >= state + STATE).then_some(Answer { bytes, is_paid, state })
    }
}

fn rates(charges: &[Charge<'_>]) -> [Rate; 2] {
    [OPS, BYTES].map(|position| match charges[position].limit.kind {
        Kind::Bucket(rate) => rate,
        Kind::Window { .. } => unreachable!("every list of charges starts with ops and bytes"),
    })
}

pub(super) struct Answer {
    bytes: Vec<u8>,
    pub(super) is_paid: bool,
    /// Where the state starts.
    state: usize,
}

impl Answer {
    fn numbers<const N: usize>(&self, from: usize) -> [u64; N] {
        let mut rest = &self.bytes[from..];
        std::array::from_fn(|_| rest.get_f64_le() as u64)
    }

    fn deficits(&self, [ops, bytes]: &[Rate; 2]) -> [u128; 2] {
        let [now, _, _, ops_at, ops_rest, _, _, bytes_at, bytes_rest] = self.numbers(self.state);
        [(ops, ops_at, ops_rest), (bytes, bytes_at, bytes_rest)]
            .map(|(rate, at, rest)| rate.refilled(at.saturating_sub(now)) + u128::from(rest))
    }

    pub(super) fn buckets<'a>(&self, rates: &'a [Rate; 2]) -> [Level<'a>; 2] {
        let deficits = self.deficits(rates);
        [OPS, BYTES].map(|it| Level::Bucket { rate: &rates[it], deficit: deficits[it] })
    }

    pub(super) fn ops_level(&self, Request { rates, .. }: &Request) -> OpsLevel {
        OpsLevel { rate: rates[OPS], deficit: self.deficits(rates)[OPS] }
    }

    /// The limit with the longest wait, among those that did not pay.
    pub(super) fn exceeded(&self, charges: &[Charge<'_>], max_scopes: usize) -> Option<Exceeded> {
        let window = match self.numbers(NUMBER) {
            [0, _] => None,
            [wait, 0] => Some(Exceeded::scopes(max_scopes, wait, 0)),
            [wait, slot] => charges.get(slot as usize + 1).map(|it| it.limit.exceeded(1, 0, wait)),
        };
        let rates = rates(charges);
        let buckets = self.buckets(&rates).into_iter().zip(charges);
        Exceeded::longest(buckets.filter_map(|(level, it)| level.exceeded(it)).chain(window))
    }
}
