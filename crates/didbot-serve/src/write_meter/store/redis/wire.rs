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
use didbot_budget::internal::{Cost, Micros, Rules, Window};
use didbot_config::internal::Allowance;
use ring::digest::{Context, SHA256};

use crate::write_meter::{Account, over::Over, store::Bill};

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
}

impl Request {
    /// For a call that costs nothing.
    pub(super) fn free(allowance: &Allowance) -> Self {
        Self::priced(allowance, Cost::default(), 0)
    }

    pub(super) fn new(bill: &Bill<'_>, rules: &Rules) -> Self {
        let mut request = Self::priced(bill.payer.allowance, bill.cost, slots(bill, rules).count());
        let bytes = &mut request.bytes;
        if request.slots > 0 {
            bytes.put_f64_le(rules.max_scopes() as f64);
        }
        for (window, value) in slots(bill, rules) {
            bytes.put_f64_le(window.limit.into());
            bytes.put_f64_le(window.period as f64);
            bytes.put_slice(&window.scope.as_ref().map_or([0; 16], |name| {
                digest(&[&(name.len() as u64).to_be_bytes(), name.as_bytes(), value])
            }));
            bytes.put_slice(window.name.as_bytes());
            bytes.put_u8(0);
        }
        request
    }

    fn priced(allowance: &Allowance, cost: Cost, slots: usize) -> Self {
        // With room for the answer, which a refund sends back.
        let mut bytes = Vec::with_capacity(2 * STATE);
        bytes.put_f64_le(slots as f64);
        for (rate, cost) in [(allowance.ops, cost.ops), (allowance.bytes, cost.bytes)] {
            bytes.put_f64_le(rate.refill as f64);
            for drops in [rate.scaled(rate.burst), rate.scaled(cost)] {
                bytes.put_f64_le((drops / u128::from(rate.refill)) as u64 as f64);
                bytes.put_f64_le((drops % u128::from(rate.refill)) as u64 as f64);
            }
        }
        Self { bytes, slots }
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

/// The windows that a bill spends, each with the call's value for its scope.
fn slots<'a>(bill: &Bill<'a>, rules: &'a Rules) -> impl Iterator<Item = (&'a Window, &'a [u8])> {
    let call = bill.call;
    bill.route.windows.iter().filter_map(move |&window| {
        let window = &rules.windows()[window];
        Some((window, window.scope.as_ref().map_or(Some(&[][..]), |name| call.scope(name))?))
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

    /// The drops that the ops bucket and the bytes bucket lack.
    pub(super) fn deficit(&self, Allowance { ops, bytes, .. }: &Allowance) -> [u128; 2] {
        let [now, _, _, ops_at, ops_drops, _, _, bytes_at, bytes_drops] = self.numbers(self.state);
        [(ops, ops_at, ops_drops), (bytes, bytes_at, bytes_drops)]
            .map(|(rate, at, drops)| rate.refilled(at.saturating_sub(now)) + u128::from(drops))
    }

    /// How the windows refuse a bill that was not paid, if they do.
    pub(super) fn windows(&self, bill: &Bill<'_>, rules: &Rules) -> Option<Over> {
        match self.numbers(NUMBER) {
            [0, _] => None,
            [wait, 0] => Some(Over::scopes(rules.max_scopes(), wait, 0)),
            [wait, slot] => {
                slots(bill, rules).nth(slot as usize - 1).map(|it| Over::window(it.0, wait))
            }
        }
    }
}
