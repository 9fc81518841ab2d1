use serde::{Deserialize, Serialize};

use crate::write_meter::config::{sections::Sections, writes::WritesSection};

/// A whole config file. Every section is optional.
///
/// [Load](Self::load) it from a file, parse it from TOML text, or make it a field of your own
/// config. `docs/config.md` in the repository lists every key.
///
/// ```
/// # use didbot_serve::write_meter::Config;
/// let config: Config = "[writes]\nops_per_hour = 7_200".parse()?;
/// let config = config.with_max_body_bytes(1_000_000);
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Config(Sections);

impl Config {
    /// Sets `limits.max_batch_writes`: the most writes that your server accepts in one `applyWrites`.
    #[must_use]
    pub fn with_max_batch_writes(mut self, writes: u32) -> Self {
        self.0.limits.max_batch_writes = Some(writes);
        self
    }

    /// Sets `limits.max_body_bytes`: the largest body of a write that your server accepts.
    #[must_use]
    pub fn with_max_body_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.max_body_bytes = Some(bytes);
        self
    }

    /// Sets `limits.max_blob_bytes`: the largest body of an `uploadBlob` that your server accepts.
    #[must_use]
    pub fn with_max_blob_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.max_blob_bytes = Some(bytes);
        self
    }

    #[doc(hidden)]
    pub fn sections(&self) -> &Sections {
        &self.0
    }

    #[doc(hidden)]
    pub fn sections_mut(&mut self) -> &mut Sections {
        &mut self.0
    }
}

impl From<WritesSection> for Config {
    fn from(writes: WritesSection) -> Self {
        Self(Sections { writes, ..Sections::default() })
    }
}
