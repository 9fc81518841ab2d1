use std::fmt;

use super::{
    calls::InFlight,
    policy::Settlement,
    spent::Spent,
    store::{OpsLevel, Receipt},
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
}

impl Permit {
    pub(super) fn new(receipt: Receipt, in_flight: Option<InFlight>) -> Self {
        Self { receipt: Some(receipt), _in_flight: in_flight }
    }

    /// For a call that paid nothing: an exempt account's, or one that only shadow mode lets pass.
    pub(super) fn free() -> Self {
        Self { receipt: None, _in_flight: None }
    }

    /// Gives back what a call spent of its buckets and windows, because it wrote nothing.
    ///
    /// It never leaves more in a bucket than if the call had not come, so a late refund gives back
    /// less, or nothing. What the call spent of `[calls]` stays spent.
    pub async fn refund(self) {
        self.finish(Settlement::Refund).await;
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
    pub async fn settle(self, spent: Spent) {
        self.finish(Settlement::Spent(spent)).await;
    }

    /// Settles the call, and tells the level of the ops bucket afterwards.
    pub(super) async fn finish(self, settlement: Settlement) -> Option<OpsLevel> {
        self.receipt?.settle(settlement).await
    }

    /// The level of the ops bucket just after the charge.
    pub(super) fn ops_level(&self) -> Option<OpsLevel> {
        self.receipt.as_ref()?.ops_level()
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
