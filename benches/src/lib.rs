//! What the benchmarks of time and those of the heap have in common.

#![allow(missing_docs, missing_debug_implementations, reason = "only the two programs use it")]

pub mod harness;
pub mod limiters;
