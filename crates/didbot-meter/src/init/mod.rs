//! `didbot-meter init`: prints a config.

/// What plain `init` prints, and what `serve` runs on without a file.
pub(crate) const STOCK_PDS: &str = include_str!("../../pds.toml");
