use std::{io, path::PathBuf};

use didbot_budget::{Finding, Findings};

/// Why a config cannot be read, or why a meter will not start with it.
///
/// For a malformed file, the message names the line and the key. For settings that cannot work,
/// it lists each one with its fix. `Debug` prints the same text, so the error reads well when
/// `main` returns it.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct ConfigError(Box<Fault>);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{name} is over 16 MiB, the most that a config may be")]
    TooLarge { name: String },
    #[error("{name} has none of the meter's sections under {section:?}")]
    NoSection { name: String, section: String },
    #[error("{name}, line {line}: {finding}")]
    Malformed { name: String, line: usize, finding: Finding },
    #[error("the write meter cannot start with this config:{0}")]
    Refused(Findings),
}

impl Fault {
    pub(crate) fn into_error(self) -> ConfigError {
        ConfigError(Box::new(self))
    }
}

impl From<Findings> for ConfigError {
    fn from(findings: Findings) -> Self {
        Fault::Refused(findings).into_error()
    }
}

impl ConfigError {
    pub(crate) fn new(key: &str, message: impl std::fmt::Display) -> Self {
        let mut findings = Findings::default();
        findings.add(key, message);
        findings.into()
    }

    /// What the startup checks found; nothing if the config could not be read.
    pub fn findings(&self) -> &[Finding] {
        match &*self.0 {
            Fault::Refused(findings) => &findings.0,
            _ => &[],
        }
    }
}

impl std::fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}
