//! The config file of didbot's write meter.
//!
//! Reading a [`Config`] checks its syntax and its keys. Building a meter from it then checks that
//! the settings work together.
//!
//! Depend on `didbot-serve`, which re-exports what you need from here.

mod allowance;
mod config;
mod counter;
mod error;
mod hint;
mod maxima;
mod plan;
mod read;
#[expect(missing_docs, reason = "the fields are the keys of the config reference")]
mod sections;
mod settings;
mod size;
mod spec;
#[expect(missing_docs, reason = "the fields are the keys of the config reference")]
mod store;
mod time;
mod warnings;
mod writes;

pub use config::Config;
pub use error::ConfigError;
pub use writes::WritesSection;

/// What the didbot crates share with each other. Outside the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use didbot_budget::internal::{Finding, Findings};

    pub use crate::allowance::Allowance;
    pub use crate::counter::Counter;
    pub use crate::plan::CapacityPlan;
    pub use crate::sections::{Headers, Mode, ProxySection, Sections};
    pub use crate::settings::{MAX_ACCOUNT_BYTES, Owner, Settings};
    pub use crate::store::{OnFailure, StoreAddress, StoreSection, StoreUrl};
}
