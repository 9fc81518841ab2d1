//! What a store outside this process must do, and the receipt of either kind of store.
//!
//! Its futures are boxed, so that they do not make every caller's future larger.

use futures_util::future::BoxFuture;

use super::{level::Quota, memory};
use crate::write_meter::{
    charge::{Charge, Payer, Settlement},
    refusal::{Cause, Exceeded},
};

/// [`Store`](super::Store) says what each method does.
pub(super) trait Remote: Send + Sync {
    fn reserve<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Result<Receipt, Cause>>;

    fn check<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Exceeded>>;

    fn look<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Vec<u64>>>;

    fn reset<'a>(&'a self, payer: &'a Payer<'_>) -> BoxFuture<'a, bool>;

    fn restore(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Receipt>;

    fn is_up(&self) -> bool;
}

/// [`Receipt`] says what each method does.
pub(crate) trait RemoteReceipt: Send + Sync {
    fn is_changed_by(&self, settlement: Settlement) -> bool;

    fn settle(self: Box<Self>, settlement: Settlement) -> BoxFuture<'static, Option<Quota>>;

    fn quota(&self) -> Option<Quota>;
}

/// Charges that were reserved. It owns all that is needed to settle them.
pub(crate) enum Receipt {
    Memory(memory::Receipt),
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Remote(Box<dyn RemoteReceipt>),
}

impl Receipt {
    /// Whether settling would change any charge.
    pub(crate) fn is_changed_by(&self, settlement: Settlement) -> bool {
        match self {
            Self::Memory(receipt) => receipt.is_changed_by(settlement),
            Self::Remote(receipt) => receipt.is_changed_by(settlement),
        }
    }

    /// Changes the charges to what they should have been, and tells the tightest limit afterwards.
    pub(crate) async fn settle(self, settlement: Settlement) -> Option<Quota> {
        match self {
            Self::Memory(receipt) => receipt.settle(settlement),
            Self::Remote(receipt) => receipt.settle(settlement).await,
        }
    }

    /// The tightest limit, just after the charge.
    pub(crate) fn quota(&self) -> Option<Quota> {
        match self {
            Self::Memory(receipt) => receipt.quota(),
            Self::Remote(receipt) => receipt.quota(),
        }
    }
}
