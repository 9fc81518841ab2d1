//! Reads a config from TOML, and says where it is malformed.

use std::{fs::File, io, io::Read, path::Path, str::FromStr};

use didbot_budget::Finding;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    error::{ConfigError, Fault},
    hint::hint,
    sections::{Config, SECTION_NAMES},
    store::redact,
};

const MAX_CONFIG_BYTES: u64 = 16 << 20;

impl Config {
    /// Reads a UTF-8 TOML file of at most 16 MiB. An unknown section or key is an error.
    ///
    /// ```no_run
    /// let config = didbot_serve::write_meter::Config::load("didbot.toml")?;
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::load_section(path.as_ref(), None)
    }

    /// Reads the part of a host's own file that is under the dotted key `section`. With `"."`, it
    /// reads our sections from the top of the file and ignores the rest.
    pub fn load_section(path: &Path, section: Option<&str>) -> Result<Self, ConfigError> {
        let text = File::open(path)
            .and_then(|file| io::read_to_string(file.take(MAX_CONFIG_BYTES + 1)))
            .map_err(|error| Fault::Unreadable { path: path.into(), error }.into_error())?;
        parse(&text, path.display().to_string(), section)
    }
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        parse(text, "the config".into(), None)
    }
}

fn parse(text: &str, name: String, section: Option<&str>) -> Result<Config, ConfigError> {
    if text.len() as u64 > MAX_CONFIG_BYTES {
        return Err(Fault::TooLarge { name }.into_error());
    }
    // toml's own rendering quotes the line, which may hold the store's password.
    let malformed = |error: &toml::de::Error, key: Option<String>| {
        let at = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
        let line = text[..at].matches('\n').count();
        let written = redact(text.lines().nth(line).unwrap_or_default());
        let hint = hint(&written, key.as_deref(), error.message());
        let key = key.unwrap_or_else(|| written.split(['=', '\r']).take(1).collect());
        let mut finding = Finding { key: redact(key.trim()), message: redact(error.message()) };
        finding.message.extend(hint.map(|hint| format!("; {hint}")));
        if let Some(unseen) = written.chars().find(|c| !c.is_ascii() && c.escape_debug().len() > 1)
        {
            finding.message += &format!(" (the line holds the invisible character {unseen:?})");
        }
        Fault::Malformed { name: name.clone(), line: line + 1, finding }.into_error()
    };
    let mut table = DeTable::parse(text).map_err(|error| malformed(&error, None))?;
    if let Some(section) = section {
        let missing = || Fault::NoSection { name: name.clone(), section: section.into() };
        table = select(table, section).ok_or_else(|| missing().into_error())?;
    }
    serde_path_to_error::deserialize(toml::Deserializer::from(table))
        .map_err(|error| malformed(error.inner(), Some(error.path().to_string())))
}

fn select<'a>(mut file: Spanned<DeTable<'a>>, section: &str) -> Option<Spanned<DeTable<'a>>> {
    if section == "." {
        let ours = SECTION_NAMES.iter().filter_map(|name| file.get_mut().remove_entry(*name));
        let ours = DeTable::from_iter(ours);
        return (!ours.is_empty()).then(|| Spanned::new(file.span(), ours));
    }
    section.split('.').try_fold(file, |table, key| {
        let value = table.into_inner().remove(key)?;
        let span = value.span();
        let DeValue::Table(table) = value.into_inner() else { return None };
        Some(Spanned::new(span, table))
    })
}
