//! The parts of a policy that hold for every route and every account.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bucket::Rate;

/// All of a [`Policy`](crate::Policy) but its routes, limits and plans. `None` means no limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// Whether the five write methods of AT Protocol are routes.
    pub builtin_routes: bool,
    /// What a write costs that matches no route.
    pub unlisted: Unlisted,
    /// The most writes in one `applyWrites`.
    pub max_batch_writes: Option<u32>,
    /// The largest body of a built-in route or an unlisted write.
    pub max_body_bytes: Option<u64>,
    /// The largest body of an `uploadBlob`, if that is not `max_body_bytes`.
    pub max_blob_bytes: Option<u64>,
    /// The scope values that one account may have in use.
    pub max_scopes: Option<u32>,
    /// The limits on attempts.
    pub calls: CallLimits,
    /// The longest that the server lets a call wait before it refuses instead.
    pub hold: Option<Duration>,
}

/// What a `POST`, `PUT`, `PATCH` or `DELETE` costs that matches no route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unlisted {
    /// One op, and its bytes.
    #[default]
    Charge,
    /// Nothing.
    Free,
}

/// The bucket that every attempt spends, and the cap on calls in flight.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallLimits {
    /// What a second refills of the bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_second: Option<u32>,
    /// The size of the bucket, if that is not `per_second`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<u32>,
    /// The most calls at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_flight: Option<u32>,
    /// The scope for whose values both are counted. A call without it counts for the account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
}

impl CallLimits {
    /// The bucket, if it is on.
    #[inline]
    pub fn rate(&self) -> Option<Rate> {
        let per_second = self.per_second?;
        Some(Rate::per_second(per_second.into(), self.burst.unwrap_or(per_second).into()))
    }

    /// Whether either limit is on.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.per_second.or(self.in_flight).is_some()
    }
}
