//! `didbot-meter check`: would a meter start, and what would it allow?

mod json;
mod limits;
mod relay;
mod text;

use std::{path::Path, process::ExitCode};

use didbot_budget::Findings;
use didbot_serve::write_meter::config::{Config, ConfigError};

use crate::{
    cli::{output::print, pds_warnings},
    setup::{Flags, Setup},
};

pub(crate) fn run(
    file: Option<&Path>,
    section: Option<&str>,
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    let checked = check(file, section);
    let code = if checked.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    if as_json {
        print(&format!("{:#}\n", json::report(&checked)))?;
    } else {
        let name = file.map_or("The library's defaults".into(), Path::to_string_lossy);
        let (setup, warnings) = checked?;
        print(&text::report(&name, &setup, &warnings))?;
    }
    Ok(code)
}

fn check(file: Option<&Path>, section: Option<&str>) -> Result<(Setup, Findings), ConfigError> {
    let config =
        file.map(|file| Config::load_section(file, section)).transpose()?.unwrap_or_default();
    let setup = Setup::new(config, Flags::default())?;
    let mut warnings = setup.config.warnings(&setup.policy);
    warnings.0.extend(pds_warnings::warnings(&setup.policy, setup.is_for_proxy()).0);
    if setup.is_for_proxy() {
        warnings.0.extend(setup.blob_limit_warnings().0);
    }
    limits::warn(&setup.policy, &mut warnings);
    warnings.0.extend(setup.keep_warnings().0);
    Ok((setup, warnings))
}
