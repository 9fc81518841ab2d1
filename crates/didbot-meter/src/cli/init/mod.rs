//! `didbot-meter init`: fits the one config for a PDS, `pds.toml`, to an install.

mod pds_env;

use std::{fs, path::PathBuf};

use anyhow::Context;
use bytesize::{ByteSize, GIB, MB, MIB};
use toml_edit::{DocumentMut, Item, Value};

use self::pds_env::PdsEnv;
use super::output::print;
use crate::template::TEMPLATE;

/// The bytes of blobs that an account which moves in may bring beside its repo.
const MOVED_BLOBS: u64 = 1_500 * MB;
/// The blobs of the largest size that an account's burst holds.
const LARGEST_BLOBS: u64 = 4;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Fit the config to the port and the size limits in this file, such as /pds/pds.env
    /// [default: the installer's settings]
    #[arg(long, value_name = "FILE")]
    pds_env: Option<PathBuf>,
    /// The accounts that the relay takes from this host, from which its other limits follow
    /// [default: 100]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=200_000))]
    relay_accounts: Option<u32>,
}

pub(crate) fn run(&Args { ref pds_env, relay_accounts }: &Args) -> anyhow::Result<()> {
    let mut config: DocumentMut = TEMPLATE.parse()?;
    if let Some(accounts) = relay_accounts {
        fit_to_relay(&mut config, accounts.into());
    }
    let Some(file) = pds_env else { return Ok(print(&config.to_string())?) };

    let read = || fs::read_to_string(file)?.parse::<PdsEnv>();
    let pds = read().with_context(|| format!("cannot read {}", file.display()))?;
    pds.assumptions.iter().for_each(|assumption| eprintln!("assumed: {assumption}"));
    if relay_accounts.is_none() {
        let accounts = config["proxy"]["relay_accounts"].to_string();
        eprintln!(
            "assumed: the relay takes {} accounts from this host; --relay-accounts changes that",
            accounts.trim()
        );
    }
    pds.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));

    fit_to_pds(&mut config, &pds);
    let mut text = config.to_string();
    if pds.has_bypass_key {
        text = text.replace("# bypass_key_env", "bypass_key_env");
    }
    Ok(print(&text)?)
}

/// Each account adds 1 to the relay's limit for an hour, and 10 to that for a day. The bucket takes
/// 0.875 and 9.5 of them, which leaves the rest for the admin's events.
fn fit_to_relay(config: &mut DocumentMut, accounts: u64) {
    set(&mut config["proxy"]["relay_accounts"], number(accounts));
    set(&mut config["buckets"]["relay"]["per_hour"], number(713 + accounts * 3 / 8));
    set(&mut config["buckets"]["relay"]["burst"], number(1_450 + accounts / 2));
}

fn fit_to_pds(config: &mut DocumentMut, pds: &PdsEnv) {
    set(&mut config["proxy"]["upstream"], format!("http://127.0.0.1:{}", pds.port).into());
    if matches!(pds.port, 3001 | 3002) {
        set(&mut config["proxy"]["listen"], "127.0.0.1:3003".into());
        set(&mut config["proxy"]["admin_listen"], "127.0.0.1:3004".into());
    }

    set(&mut config["limits"]["max_blob_bytes"], size(pds.max_blob_bytes));
    set(&mut config["routes"]["importRepo"]["max_bytes"], size(pds.max_import_bytes));
    let largest_body = pds.max_blob_bytes.max(pds.max_import_bytes);
    if largest_body > GIB {
        set(&mut config["writes"]["bytes_burst"], size(largest_body));
    }

    let needed = (LARGEST_BLOBS * pds.max_blob_bytes).max(pds.max_import_bytes + MOVED_BLOBS);
    let factor = needed.div_ceil(bytes_of(&config["buckets"]["blobs"]["burst"]));
    if factor > 1 {
        for bucket in ["blobs", "all_blobs"] {
            for key in ["per_day", "burst"] {
                let figure = &mut config["buckets"][bucket][key];
                set(figure, size(factor * bytes_of(figure)));
            }
        }
    }
}

/// Keeps the comment after the value.
fn set(item: &mut Item, mut value: Value) {
    let old = item.as_value_mut().expect("the template has this key");
    *value.decor_mut() = old.decor().clone();
    *old = value;
}

fn bytes_of(item: &Item) -> u64 {
    let size = item.as_str().and_then(|text| text.parse::<ByteSize>().ok());
    size.expect("the template has a size here").0
}

fn size(bytes: u64) -> Value {
    let unit = [(MIB, "MiB"), (MB, "MB")].into_iter().find(|(unit, _)| bytes.is_multiple_of(*unit));
    unit.map_or_else(|| number(bytes), |(unit, name)| format!("{} {name}", bytes / unit).into())
}

fn number(number: u64) -> Value {
    crate::figures::grouped(number).replace(',', "_").parse().expect("digits are a TOML number")
}
