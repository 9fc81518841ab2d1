//! What the manual prints, and the examples that it points to.

mod chat;
mod logins;
mod manual;
mod readme;
mod released;
mod saas;
mod server;
mod simulate;
