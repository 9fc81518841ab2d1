//! A meter's config: each section of the file, as a type.
//!
//! Reading a [`Config`] checks its syntax and its keys. Building a meter from it then checks that
//! the settings work together.

// Each module uses only those below it.
mod policy;
mod read;
mod warnings;

mod figures;

mod sections;

mod limits;
mod store;

mod error;
mod hint;
mod value;

pub use didbot_budget::{Counts, PaidBy, Unit, Unlisted};

#[cfg(feature = "redis")]
pub(crate) use self::store::StoreAddress;
pub use self::{
    error::ConfigError,
    limits::{
        AccountSection, BucketFigures, BucketSection, PlanSection, WindowFigures, WindowSection,
        WritesSection,
    },
    sections::{
        AddressesSection, CallsSection, CapacitySection, Config, Headers, LimitsSection,
        MeterSection, Mode, ProxySection, RouteSection,
    },
    store::{OnFailure, StoreSection, StoreUrl},
    value::{Size, Time},
};
pub(super) use self::{
    figures::{changes, clamp},
    policy::MAX_ACCOUNT_BYTES,
};
