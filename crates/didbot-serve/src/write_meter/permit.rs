use std::{fmt, num::NonZeroU64, time::Duration};

use didbot_budget::Outcome;

use super::{
    calls::InFlight,
    charge::{Settlement, Spent},
    store::{Quota, Receipt},
};

/// An admitted call. It is in flight until this is dropped, and stays charged unless refunded.
///
/// ```
/// # use didbot_serve::write_meter::*;
/// # fn append() -> std::io::Result<()> { Ok(()) }
/// # async fn example(meter: WriteMeter, account: Account) -> Result<(), Refusal> {
/// let permit = meter.charge(&account, &Call::new("send")).await?;
/// if append().is_err() {
///     permit.refund().await;
/// }
/// # Ok(()) }
/// ```
#[must_use = "the call is in flight only until its permit is dropped"]
pub struct Permit {
    receipt: Option<Receipt>,
    _in_flight: Option<InFlight>,
    held_micros: Option<NonZeroU64>,
}

impl Permit {
    #[inline]
    pub(super) fn new(receipt: Receipt) -> Self {
        Self { receipt: Some(receipt), _in_flight: None, held_micros: None }
    }

    /// For a call that paid nothing: an exempt account's, or one that only shadow mode lets pass.
    pub(super) fn free() -> Self {
        Self { receipt: None, _in_flight: None, held_micros: None }
    }

    pub(super) fn in_flight(self, in_flight: Option<InFlight>) -> Self {
        Self { _in_flight: in_flight, ..self }
    }

    pub(super) fn held_for(self, time: Duration) -> Self {
        Self { held_micros: NonZeroU64::new((time.as_micros() as u64).max(1)), ..self }
    }

    #[inline]
    pub(super) fn held(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.held_micros?.get()))
    }

    /// Gives back what a call spent of its buckets and windows, because it wrote nothing.
    ///
    /// It never leaves more in a bucket than if the call had not come, so a late refund gives back
    /// less, or nothing. What the call spent of `[calls]` stays spent.
    pub async fn refund(mut self) {
        self.close(Settlement::Refund).await;
    }

    /// Corrects the charge to what the call really cost.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # fn import_rows() -> u64 { 11 }
    /// # async fn example(meter: WriteMeter, account: Account) -> Result<(), Refusal> {
    /// let permit = meter.charge(&account, &Call::new("import")).await?;
    /// let rows = import_rows();
    /// permit.settle(Spent::ops(rows)).await;
    /// # Ok(()) }
    /// ```
    ///
    /// Settling for less is a partial [refund](Self::refund). Settling for more is never refused.
    /// The account's limits go into debt, and its later calls wait until that is worked off.
    /// Limits that count calls stay as they were charged.
    pub async fn settle(mut self, spent: Spent) {
        self.close(Settlement::Spent(spent)).await;
    }

    /// Says how the call ended. Each limit whose `counts` leaves out that outcome gives its charge back.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # async fn example(meter: WriteMeter, caller: Account, is_right: bool) -> Result<(), Refusal> {
    /// let permit = meter.charge(&caller, &Call::new("login")).await?;
    /// permit.finish(if is_right { Outcome::Success } else { Outcome::Failure }).await;
    /// # Ok(()) }
    /// ```
    ///
    /// A permit that is only dropped stays charged to every limit.
    pub async fn finish(self, outcome: Outcome) {
        self.settle(outcome.into()).await;
    }

    /// Whether [`close`](Self::close) would change any charge. If not, it need not be waited for.
    pub(super) fn is_changed_by(&self, settlement: Settlement) -> bool {
        self.receipt.as_ref().is_some_and(|receipt| receipt.is_changed_by(settlement))
    }

    /// Settles the call, and tells its tightest limit afterwards.
    pub(super) async fn close(&mut self, settlement: Settlement) -> Option<Quota> {
        if !self.is_changed_by(settlement) {
            return self.quota();
        }
        self.take_receipt()?.settle(settlement).await
    }

    /// Hands its charge to whoever will settle it. The call is still in flight.
    pub(super) fn take_receipt(&mut self) -> Option<Receipt> {
        self.receipt.take()
    }

    /// Its tightest limit, just after the charge.
    pub(super) fn quota(&self) -> Option<Quota> {
        self.receipt.as_ref()?.quota()
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
