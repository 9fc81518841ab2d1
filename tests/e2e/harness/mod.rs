//! What the topics share.

pub mod app;
mod build;
pub mod chromium;
pub mod front;
pub mod journal;
pub mod pds;
mod process;
pub mod program;
pub mod redis;

pub use build::built;
pub use chromium::chromium;
