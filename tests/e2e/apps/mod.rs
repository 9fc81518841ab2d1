//! The layer in apps that are no PDS.

mod cors;
mod extractor;
mod grpc;
mod saas;
mod uploads;
