//! The commands that print something and exit.

pub(crate) mod check;
pub(crate) mod init;
pub(crate) mod output;
pub(crate) mod pds_warnings;
pub(crate) mod replay;
