//! The commands that do one thing and exit.

pub(crate) mod account;
mod capacity;
pub(crate) mod check;
pub(crate) mod init;
pub(crate) mod output;
pub(crate) mod replay;
pub(crate) mod running;
