//! `didbot-meter check`: would a meter start, and what would it allow?

mod json;
mod limits;
mod pds_warnings;
mod relay;
mod text;

use std::{path::PathBuf, process::ExitCode};

use bytesize::ByteSize;
use didbot_budget::Findings;
use didbot_serve::write_meter::Config;

use self::relay::Relay;
use crate::{
    cli::output::print,
    setup::{Flags, Setup},
    template::read_whole,
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The config file [default: the library's defaults]
    file: Option<PathBuf>,
    /// Check the part of an app's own file that is under this key, such as `didbot`; with `.`,
    /// the meter's sections at the top of the file
    #[arg(long, value_name = "KEY", requires = "file")]
    section: Option<String>,
    /// For a PDS, say how soon blobs and log can fill a disk of this size
    #[arg(long, value_name = "SIZE", default_value = "20GB")]
    disk: ByteSize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let checked = check(args);
    let code = if checked.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    if args.json {
        print(&format!("{:#}\n", json::report(&checked, args.disk.0)))?;
    } else {
        let file = args.file.as_ref();
        let name = file.map_or("The library's defaults".into(), |file| file.to_string_lossy());
        let (setup, warnings) = checked?;
        print(&text::report(&name, &setup, &warnings, args.disk.0))?;
    }
    Ok(code)
}

fn check(args: &Args) -> anyhow::Result<(Setup, Findings)> {
    let config = match (&args.file, args.section.as_deref()) {
        (None, _) => Config::default(),
        (Some(file), None) => read_whole(file)?.parse()?,
        (Some(file), section) => Config::load_section(file, section)?,
    };
    let setup = Setup::new(config, Flags::default())?;
    let mut warnings = setup.config.warnings(&setup.policy);
    warnings.0.extend(self::warnings(&setup, setup.is_for_proxy()).0);
    Ok((setup, warnings))
}

/// The warnings that the program adds to the library's. `serve` logs them too.
pub(crate) fn warnings(setup: &Setup, is_for_proxy: bool) -> Findings {
    let mut warnings = pds_warnings::warnings(&setup.policy, is_for_proxy);
    if is_for_proxy {
        warnings.0.extend(setup.blob_limit_warnings().0);
    }
    limits::warn(setup, &mut warnings);
    warnings.0.extend(setup.keep_warnings().0);
    if let Some(relay) = Relay::new(setup) {
        relay.warn(is_for_proxy, &mut warnings);
    }
    warnings
}
