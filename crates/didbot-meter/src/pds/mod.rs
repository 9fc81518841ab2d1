//! What the proxy knows of the PDS, and asks of it.

pub(crate) mod handles;
pub(crate) mod identity;
pub(crate) mod upstream;
