//! The store that many processes share, on Redis or Valkey.
//!
//! `store` turns a call into steps of the Lua `script`, `wire` encodes them, and `client` sends them.
//! `fallback` keeps deciding while the store is down, and `debts` charges the store afterwards.

mod client;
mod debts;
mod fallback;
mod script;
mod store;
mod wire;

use std::sync::Arc;

use didbot_budget::Policy;

use self::{fallback::Fallback, store::Redis};
use super::{memory::Memory, remote::Remote};
use crate::write_meter::{
    clock::Clock,
    config::{ConfigError, OnFailure, StoreSection},
};

/// Starts to connect, and does not wait for it. With no `clock`, the time is the server's.
pub(super) fn connect(
    section: &StoreSection,
    policy: &Policy,
    memory: Arc<Memory>,
    clock: Option<Clock>,
) -> Result<Box<dyn Remote>, ConfigError> {
    let redis = Redis::start(section, memory.secret, clock.clone())?;
    Ok(match section.on_failure {
        OnFailure::Refuse => Box::new(redis),
        OnFailure::Local => {
            Box::new(Fallback::start(redis, policy, memory, clock.unwrap_or_else(Clock::monotonic)))
        }
    })
}
