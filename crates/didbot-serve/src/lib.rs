//! A tower layer that limits how fast each account writes, in records and in bytes.
//!
//! Everything is in the module [`write_meter`], which starts with an example.

pub mod write_meter;
