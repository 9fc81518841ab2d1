//! `didbot-meter check`: would a meter start, and what would it allow?

mod json;
mod text;

use std::{path::Path, process::ExitCode};

use didbot_config::{Config, ConfigError, internal::ProxySection};

use crate::{
    output::print,
    setup::{Flags, Setup},
};

pub(crate) fn run(file: Option<&Path>, as_json: bool) -> anyhow::Result<ExitCode> {
    let checked = check(file);
    let code = if checked.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    if as_json {
        print(&format!("{:#}\n", json::report(&checked)))?;
    } else {
        let name = file.map_or("The library's defaults".into(), Path::to_string_lossy);
        print(&text::report(&name, &checked?))?;
    }
    Ok(code)
}

fn check(file: Option<&Path>) -> Result<Setup, ConfigError> {
    let config = file.map(Config::load).transpose()?.unwrap_or_default();
    let mut setup = Setup::new(config, Flags::default())?;
    if is_for_proxy(&setup) {
        let warnings = setup.blob_limit_warnings();
        setup.settings.warnings.0.extend(warnings.0);
    }
    Ok(setup)
}

/// A file without `[proxy]` may be for a host that has the meter built in.
fn is_for_proxy(setup: &Setup) -> bool {
    setup.config.sections().proxy != ProxySection::default()
}
