//! The config file of didbot's write meter.
//!
//! Reading a [`Config`] checks its syntax and its keys. Building a meter from it then checks that
//! the settings work together.

mod allowance;
mod counter;
mod error;
mod file;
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

pub use didbot_budget::{Finding, Findings};
pub use error::ConfigError;
pub use file::Config;
pub use writes::WritesSection;

pub use allowance::Allowance;
pub use counter::Counter;
pub use plan::CapacityPlan;
pub use sections::{Headers, Mode, ProxySection, Sections};
pub use settings::{MAX_ACCOUNT_BYTES, Owner, Settings};
pub use store::{OnFailure, StoreAddress, StoreSection, StoreUrl};
