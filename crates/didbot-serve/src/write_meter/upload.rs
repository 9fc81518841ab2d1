//! The charges of a call whose body is still arriving.
//!
//! Every byte is paid for before the handler gets it. A stated length is paid at once, and any other
//! body in installments, ahead of its bytes. What was paid for and never came is given back at the end.

use std::{
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use didbot_budget::{Call, OPS, Route, Unit};
use futures_util::FutureExt;
use http::Extensions;
use tokio::runtime::Handle;

use super::{
    account::Account,
    charge::{Charge, Charges, Payer, Settlement, Spent, check_size},
    decide::{Active, Decider},
    observe::Decision,
    permit::Permit,
    refusal::{Cause, Exceeded, Refusal},
    store::{Quota, Receipt},
    sync::lock,
};

/// An installment is a sixteenth of what was paid before it, and at least this. So 100 MB take 70 installments.
const MIN_INSTALLMENT_BYTES: u64 = 256 * 1024;
/// Only a trickle at the end of its budget takes more installments. The older ones then stay charged.
const MAX_INSTALLMENTS: usize = 256;

/// The body and the response's future share it. The last to let go settles what is left.
pub(super) struct Upload {
    pub(super) decider: Arc<Decider>,
    pub(super) active: Arc<Active>,
    account: Account,
    route: usize,
    call: Call,
    state: Mutex<State>,
}

struct State {
    installments: Vec<Installment>,
    /// The body's bytes, once it has ended.
    arrived: Option<u64>,
    settlement: Settlement,
    refusal: Option<Refusal>,
    is_cut_off: bool,
    held: Option<Duration>,
    /// The request's, kept for the hook.
    extensions: Option<Extensions>,
}

/// One charge, for `bytes` of the body from the offset `from`.
struct Installment {
    from: u64,
    bytes: u64,
    /// The first installment also paid for the call and its ops.
    is_first: bool,
    receipt: Receipt,
}

impl Upload {
    /// Takes the charge of `call` out of its permit. Only in shadow mode is a refused body streamed.
    pub(super) fn new(
        decider: &Arc<Decider>,
        active: &Arc<Active>,
        account: Account,
        route: &Route,
        call: Call,
        extensions: &Extensions,
        outcome: Result<&mut Permit, Cause>,
    ) -> Arc<Self> {
        let (receipt, held, refusal) = match outcome {
            Ok(permit) => (permit.take_receipt(), permit.held(), None),
            Err(cause) => (None, None, Some(Refusal(cause))),
        };
        let first = receipt.map(|receipt| Installment {
            from: 0,
            bytes: call.bytes(),
            is_first: true,
            receipt,
        });
        let state = Mutex::new(State {
            installments: first.into_iter().collect(),
            arrived: None,
            settlement: Settlement::UNCHANGED,
            refusal,
            is_cut_off: false,
            held,
            extensions: decider.observer.has_hook().then(|| extensions.clone()),
        });
        let (decider, active) = (decider.clone(), active.clone());
        Arc::new(Self { decider, active, account, route: route.index, call, state })
    }

    fn route(&self) -> &Route {
        &self.active.policy.routes()[self.route]
    }

    /// The bytes that the call was admitted with.
    pub(super) fn first_bytes(&self) -> u64 {
        self.call.bytes()
    }

    /// Pays for the body from `paid` up to at least `needed` bytes, and tells how far it is then paid.
    pub(super) async fn pay(self: Arc<Self>, paid: u64, needed: u64) -> Result<u64, Cause> {
        if lock(&self.state).refusal.is_some() {
            return Ok(u64::MAX);
        }
        // The config in force by now, so that a block binds an upload that has begun.
        let active = Arc::clone(&self.decider.active());
        let (route, call) =
            (active.policy.route(self.call.name()), self.call.clone().with_bytes(needed));
        let payer = self.decider.payer(&active, &self.account);
        let charges = payer.charges(route, &call, route.cost(&call), |_| ());
        check_size(route, &call, &charges)?;
        let of_bytes = charges.iter().filter(|charge| charge.limit.unit == Unit::Bytes);
        let capacities = of_bytes.map(|charge| charge.figures.capacity());
        let largest = capacities.chain(route.max_bytes).min().unwrap_or(u64::MAX);
        if charges.iter().all(|charge| charge.limit.unit != Unit::Bytes) {
            return Ok(largest);
        }

        let least = needed - paid;
        let mut bytes = (paid / 16).max(MIN_INSTALLMENT_BYTES).min(largest - paid).max(least);
        loop {
            match self.decider.store.reserve(&payer, &only_bytes(&charges, bytes)).await {
                Ok(receipt) => {
                    self.add(Installment { from: paid, bytes, is_first: false, receipt });
                    return Ok(paid + bytes);
                }
                // The body may end before the budget does.
                Err(Cause::Exceeded(exceeded)) if bytes > least => {
                    bytes = (bytes.min(exceeded.left) / 2).max(least);
                }
                Err(Cause::Exceeded(exceeded)) => match self.hold_for(&exceeded) {
                    Some(_) if !self.active.is_enforced() => return Ok(needed),
                    Some(wait) if self.decider.held.pause(payer.key, wait).await => {}
                    _ => {
                        let exceeded = Exceeded { cost: needed, ..exceeded };
                        return Err(self.until_any_fits(exceeded, &payer, charges, largest).await);
                    }
                },
                Err(cause) => return Err(cause),
            }
        }
    }

    fn add(&self, installment: Installment) {
        let installments = &mut lock(&self.state).installments;
        if installments.len() == MAX_INSTALLMENTS {
            installments.remove(1);
        }
        installments.push(installment);
    }

    /// The wait, if all the waits of this call are then still within `[meter] hold`.
    fn hold_for(&self, exceeded: &Exceeded) -> Option<Duration> {
        let (wait, mut state) = (Duration::from_millis(exceeded.wait_ms()), lock(&self.state));
        let held = state.held.unwrap_or_default() + wait;
        (exceeded.can_be_held() && held <= self.active.policy.options().hold?).then(|| {
            state.held = Some(held);
            wait
        })
    }

    /// Nobody knows how long the body is. A retry that came too soon would be cut off again, and
    /// spend the budget for nothing. So it is told the wait for the largest body.
    async fn until_any_fits(
        &self,
        exceeded: Exceeded,
        payer: &Payer<'_>,
        mut charges: Charges<'_>,
        largest: u64,
    ) -> Cause {
        for charge in charges.iter_mut().filter(|charge| charge.limit.unit == Unit::Bytes) {
            charge.amount = largest;
        }
        let retry = self.decider.store.check(payer, &charges).await;
        let wait = retry.map_or(0, |retry| retry.wait).max(exceeded.wait);
        Cause::Exceeded(Exceeded { wait, ..exceeded })
    }

    /// Notes that the meter has refused the rest of the body.
    pub(super) fn cut_off(&self, refusal: &Refusal) {
        let mut state = lock(&self.state);
        if state.refusal.is_none() {
            (state.refusal, state.is_cut_off) = (Some(refusal.clone()), true);
        }
    }

    /// What the caller must be told in place of the handler's answer.
    pub(super) fn refusal(&self) -> Option<Refusal> {
        lock(&self.state).refusal.clone().filter(|_| self.active.is_enforced())
    }

    /// Notes that the body ended after so many bytes. Only now is the decision known, and reported.
    pub(super) fn end(&self, bytes: u64) {
        let mut state = lock(&self.state);
        if state.arrived.is_some() {
            return;
        }
        state.arrived = Some(bytes);
        let State { is_cut_off, held, .. } = *state;
        let (refusal, extensions) = (state.refusal.clone(), state.extensions.take());
        drop(state);
        let call = self.call.clone().with_bytes(bytes);
        let decision = self.decider.decision(&self.active, Some(&self.account), &call);
        let (refusal, extensions) = (refusal.as_ref(), extensions.as_ref());
        let decision = Decision { refusal, is_cut_off, held, extensions, ..decision };
        self.decider.report(&self.active, self.route(), decision);
    }

    /// Settles the call by its response, and tells its tightest limit afterwards. If its bytes
    /// are not known yet, the settlement waits for the body's end.
    pub(super) async fn settle(self: Arc<Self>, settlement: Settlement) -> Option<Quota> {
        let (installments, arrived) = {
            let mut state = lock(&self.state);
            let says_no_bytes = matches!(settlement, Settlement::Spent(Spent { bytes: None, .. }));
            if state.arrived.is_none() && says_no_bytes {
                state.settlement = settlement;
                let paid = state.installments.last().map_or(0, Installment::end);
                return tightest(
                    state.installments.iter().map(|installment| installment.receipt.quota()),
                    paid,
                );
            }
            (mem::take(&mut state.installments), state.arrived)
        };
        settle_all(installments, settlement, arrived.unwrap_or(u64::MAX)).await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        if state.installments.is_empty() {
            return;
        }
        let (installments, arrived) =
            (mem::take(&mut state.installments), state.arrived.unwrap_or(u64::MAX));
        let mut settling = settle_all(installments, state.settlement, arrived).boxed();
        if (&mut settling).now_or_never().is_none()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(settling);
        }
    }
}

impl Installment {
    fn end(&self) -> u64 {
        self.from + self.bytes
    }

    /// Its part of the whole call's settlement.
    fn share_of(&self, settlement: Settlement, arrived: u64, is_last: bool) -> Settlement {
        let Settlement::Spent(spent) = settlement else { return settlement };
        let bytes = spent.bytes.unwrap_or(arrived).saturating_sub(self.from);
        // Only a handler can say that the call cost more than was paid.
        let bytes = if is_last && spent.bytes.is_some() { bytes } else { bytes.min(self.bytes) };
        let ops = spent.ops.filter(|_| self.is_first);
        Settlement::Spent(Spent { ops, bytes: Some(bytes), ..spent })
    }
}

/// An installment's charges. A store takes an account's ops and bytes together, so the ops stay, as 0.
fn only_bytes<'a>(charges: &[Charge<'a>], bytes: u64) -> Charges<'a> {
    let of_installment = |charge: &Charge<'a>| match charge.limit.unit {
        Unit::Bytes => Some(Charge { amount: bytes, ..*charge }),
        _ => (charge.limit.index == OPS).then_some(Charge { amount: 0, ..*charge }),
    };
    charges.iter().filter_map(of_installment).collect()
}

async fn settle_all(
    installments: Vec<Installment>,
    settlement: Settlement,
    arrived: u64,
) -> Option<Quota> {
    let (paid, mut quotas) = (installments.last()?.end(), Vec::new());
    for installment in installments {
        let share = installment.share_of(settlement, arrived, installment.end() == paid);
        quotas.push(match installment.receipt.is_changed_by(share) {
            true => installment.receipt.settle(share).await,
            false => installment.receipt.quota(),
        });
    }
    tightest(quotas, arrived.min(paid))
}

/// The limit that allows the fewest more calls of so many bytes. It has the first installment's ops and
/// calls to go by, and the last installment's bytes.
fn tightest(quotas: impl IntoIterator<Item = Option<Quota>>, bytes: u64) -> Option<Quota> {
    let mut quotas = quotas.into_iter().flatten();
    let (first, last) = (quotas.next()?, quotas.last());
    let first = Some(first).filter(|first| first.unit != Unit::Bytes || last.is_none());
    let for_whole_body = |quota: Quota| match quota.unit {
        Unit::Bytes => Quota { amount: bytes, ..quota },
        _ => quota,
    };
    first.into_iter().chain(last).map(for_whole_body).min_by_key(Quota::calls)
}
