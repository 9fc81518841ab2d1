//! Config files as people write them, and what startup says of them.

mod file;
mod named;
