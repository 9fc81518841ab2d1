//! `didbot-meter init`: prints a config.

mod pds_env;

use std::{fs, path::Path};

use anyhow::Context;
use bytesize::MIB;

use self::pds_env::PdsEnv;

/// What plain `init` prints, and what `serve` runs on without a file.
pub(crate) const STOCK_PDS: &str = include_str!("../../../pds.toml");

const RECORDS_BURST: u64 = 8 * MIB;
const MIN_BYTES_BURST: u64 = 64 * MIB;
const MIN_BUFFERED_BYTES: u64 = 128 * MIB;

/// The config that we recommend for the PDS whose `pds.env` is `file`.
pub(crate) fn recommended(file: &Path) -> anyhow::Result<String> {
    let read = || fs::read_to_string(file)?.parse::<PdsEnv>();
    let pds = read().with_context(|| format!("cannot read {}", file.display()))?;
    if pds.has_rate_limits && !pds.has_bypass_key {
        eprintln!(
            "warning: the PDS's own limits are on, and stop an account at 1,666 creates an hour \
             whatever its budget; add a PDS_RATE_LIMIT_BYPASS_KEY to {} and run this again",
            file.display()
        );
    }

    let bytes = (2 * pds.max_blob_bytes).max(pds.max_import_bytes) + RECORDS_BURST;
    let [port, admin_port] =
        if matches!(pds.port, 3001 | 3002) { [3003, 3004] } else { [3001, 3002] };
    Ok(format!(
        include_str!("recommended.toml.in"),
        bytes = size(bytes.max(MIN_BYTES_BURST)),
        records_burst = size(RECORDS_BURST),
        max_blob_bytes = size(pds.max_blob_bytes),
        max_import_bytes = size(pds.max_import_bytes),
        max_buffered_bytes =
            size(pds.max_blob_bytes.max(pds.max_import_bytes).max(MIN_BUFFERED_BYTES)),
        pds_port = pds.port,
        port = port,
        admin_port = admin_port,
        unless_bypass_key = if pds.has_bypass_key { "" } else { "# " },
    ))
}

/// A size as an exact TOML value.
fn size(bytes: u64) -> String {
    if bytes.is_multiple_of(MIB) { format!("\"{} MiB\"", bytes / MIB) } else { bytes.to_string() }
}
