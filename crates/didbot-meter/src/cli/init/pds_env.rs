//! The few settings that a config needs from a PDS's `pds.env`.
//!
//! The file holds secrets, so no message quotes it. Each line is read by itself, because Docker takes
//! lines that a shell or a dotenv parser would stop at, such as a password with a quote in it.

use std::{collections::HashMap, num::NonZeroU16, str::FromStr};

use anyhow::{Context, ensure};

use crate::figures::size;

/// The PDS's Docker image sets this port.
const PORT: u16 = 3000;
const BLOB_UPLOAD_LIMIT: u64 = 5 << 20;
/// A config's figures are a multiple of the sizes, and must stay within the meter's range.
const MAX_SIZE: u64 = 100_000_000_000;
const JWT_SECRET: &str = "PDS_JWT_SECRET";
const BYPASS_KEY: &str = "PDS_RATE_LIMIT_BYPASS_KEY";

#[derive(Debug, PartialEq, Eq)]
pub(super) struct PdsEnv {
    pub(super) port: u16,
    pub(super) max_blob_bytes: u64,
    pub(super) max_import_bytes: u64,
    pub(super) has_bypass_key: bool,
    /// Each figure that the file does not give.
    pub(super) assumptions: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl FromStr for PdsEnv {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let lines = text.split(['\n', '\r']).filter_map(Assignment::new);
        let mut variables = Variables(lines.map(|line| (line.name, line)).collect());
        variables.0.retain(|name, line| name.starts_with("PDS_") && !line.value.is_empty());
        ensure!(!variables.0.is_empty(), "it has no line such as PDS_HOSTNAME=example.com");

        let mut assumptions = Vec::new();
        let port = variables.get("PDS_PORT").map(str::parse::<NonZeroU16>).transpose();
        let port = port.context("PDS_PORT must be a number from 1 to 65535")?;
        if port.is_none() {
            assumptions.push(format!(
                "PDS_PORT is {PORT}, as in the PDS's Docker image; outside Docker it is 2583 unless set"
            ));
        }
        let mut size_or = |name, default| {
            let given = variables.size(name)?;
            if given.is_none() {
                assumptions
                    .push(format!("{name} is {}, as the file does not set it", size(default)));
            }
            anyhow::Ok(given.unwrap_or(default))
        };
        let max_blob_bytes = size_or("PDS_BLOB_UPLOAD_LIMIT", BLOB_UPLOAD_LIMIT)?;
        let max_import_bytes = size_or("PDS_MAX_REPO_IMPORT_SIZE", max_blob_bytes)?;
        Ok(Self {
            port: port.map_or(PORT, NonZeroU16::get),
            max_blob_bytes,
            max_import_bytes,
            has_bypass_key: variables.get(BYPASS_KEY).is_some(),
            assumptions,
            warnings: variables.warnings(),
        })
    }
}

/// The last line for each of the PDS's variables that has a value.
struct Variables<'a>(HashMap<&'a str, Assignment<'a>>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|line| line.value)
    }

    fn size(&self, name: &str) -> anyhow::Result<Option<u64>> {
        let parse = |value: &str| {
            let size = value.parse().ok().filter(|size| (1..=MAX_SIZE).contains(size));
            size.with_context(|| {
                format!(
                    "{name} must be from 1 to {MAX_SIZE} bytes, in digits alone, such as \
                     104857600: the PDS reads \"100MB\" as 100"
                )
            })
        };
        self.get(name).map(parse).transpose()
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.get("PDS_ENTRYWAY_URL").is_some() {
            warnings.push(format!(
                "PDS_ENTRYWAY_URL is set, and an entryway does not sign its tokens with \
                 {JWT_SECRET}; in enforce mode the proxy would reject every write"
            ));
        }
        if self.get(JWT_SECRET).is_none() {
            warnings
                .push(format!("{JWT_SECRET} is not set, and the proxy cannot start without it"));
        }
        if matches!(self.get("PDS_INVITE_REQUIRED"), Some("false" | "0")) {
            warnings.push(
                "invite codes are off, so in one day strangers can take every account that the \
                 relay allows this host; set PDS_INVITE_REQUIRED=true"
                    .into(),
            );
        }
        let has_rate_limits = matches!(self.get("PDS_RATE_LIMITS_ENABLED"), Some("true" | "1"));
        if has_rate_limits && self.get(BYPASS_KEY).is_none() {
            warnings.push(format!(
                "the PDS's own limits are on, and allow 1,666 creates an hour and 1,000 blobs a day \
                 whatever the budget; add a {BYPASS_KEY} and run this again"
            ));
        }
        for name in [JWT_SECRET, BYPASS_KEY] {
            warnings.extend(self.0.get(name).and_then(Assignment::misreading).map(|fault| {
                format!(
                    "the line of {name} {fault}, so the proxy may get another value than the PDS; \
                     write it as {name}='value'"
                )
            }));
        }
        warnings
    }
}

/// A line that sets a variable, in the forms that Docker Compose reads.
struct Assignment<'a> {
    name: &'a str,
    value: &'a str,
    /// Whether the line begins with the name and `=`.
    is_plain: bool,
    /// All that follows the `=`, with its quotes and its comment.
    written: &'a str,
}

impl<'a> Assignment<'a> {
    fn new(line: &'a str) -> Option<Self> {
        let (before, written) = line.split_once(['=', ':'])?;
        let name = before.trim_start_matches('\u{feff}').trim();
        let name = name.strip_prefix("export").unwrap_or(name).trim_start();
        let is_plain = before.trim() == name && line[before.len()..].starts_with('=');

        let unquote = |quote| Some(written.trim_start().strip_prefix(quote)?.split_once(quote)?.0);
        let comment = [" #", "\t#"].iter().filter_map(|start| written.find(start)).min();
        let bare = written[..comment.unwrap_or(written.len())].trim();
        let value = unquote('"').or_else(|| unquote('\'')).unwrap_or(bare);
        Some(Self { name, value, is_plain, written: written.trim() })
    }

    /// Why systemd and Compose would not read the same value.
    fn misreading(&self) -> Option<&'static str> {
        let is_literal = self.written.starts_with('\'');
        let quotes = if is_literal || self.written.starts_with('"') { 2 } else { 0 };
        if !self.is_plain {
            Some("does not begin with the name and =, and systemd skips it")
        } else if self.written.len() != self.value.len() + quotes {
            Some("has text after its value, which systemd takes for a part of it")
        } else if self.value.contains('$') && !is_literal {
            Some("has a $, which Compose takes for a variable")
        } else if self.value.contains('\\') && !is_literal {
            Some("has a backslash, which systemd and Compose read differently")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_save_a_setting_reads_the_same() {
        let expected: PdsEnv = "PDS_BLOB_UPLOAD_LIMIT=1000".parse().unwrap();
        assert_eq!((expected.max_blob_bytes, expected.max_import_bytes), (1_000, 1_000));
        for text in [
            "\u{feff}PDS_BLOB_UPLOAD_LIMIT=1000\r\n",
            "A=b\rPDS_BLOB_UPLOAD_LIMIT=1000\r",
            "  export\tPDS_BLOB_UPLOAD_LIMIT = 1000  \n",
            "PDS_BLOB_UPLOAD_LIMIT: 1000",
            "PDS_BLOB_UPLOAD_LIMIT=\"1000\" # small",
            "PDS_BLOB_UPLOAD_LIMIT='1000'",
            "PDS_BLOB_UPLOAD_LIMIT=1000\t# small",
            "PDS_BLOB_UPLOAD_LIMIT=5\nPDS_BLOB_UPLOAD_LIMIT=1000\n#PDS_BLOB_UPLOAD_LIMIT=7",
            "PDS_ADMIN_PASSWORD=it's $x\nPDS_BLOB_UPLOAD_LIMIT=1000\nPDS_RATE_LIMIT_BYPASS_KEY=",
        ] {
            assert_eq!(text.parse::<PdsEnv>().unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn an_error_names_the_variable_and_not_its_value() {
        for line in [
            "PDS_BLOB_UPLOAD_LIMIT=77MB",
            "PDS_BLOB_UPLOAD_LIMIT=77,000",
            "PDS_MAX_REPO_IMPORT_SIZE=-77",
            "PDS_MAX_REPO_IMPORT_SIZE=7700000000000000000",
            "PDS_PORT=3000PDS_JWT_SECRET=77",
        ] {
            let error = format!("{:#}", line.parse::<PdsEnv>().unwrap_err());
            assert!(error.starts_with(line.split('=').next().unwrap()), "{error}");
            assert!(!error.contains("77"), "{error}");
        }
        assert!("[writes]\nops_burst = 1".parse::<PdsEnv>().is_err());
    }

    #[test]
    fn only_a_secret_that_systemd_or_compose_would_misread_is_warned_of() {
        let warnings =
            |line: &str| line.replace('@', JWT_SECRET).parse::<PdsEnv>().unwrap().warnings;
        for line in ["@=77", " @ = 77 \r\n", "@=\"7 #7\"", "@='7$7\\7'", "@=7#7", "@=77=="] {
            assert_eq!(warnings(line), [""; 0], "{line}");
        }
        for (line, fault) in [
            ("export @=77", "systemd skips it"),
            ("@: 77", "systemd skips it"),
            ("\u{feff}@=77", "systemd skips it"),
            ("@=77 # new", "text after"),
            ("@='77' # new", "text after"),
            ("@=77$a", "has a $"),
            ("@=\"77$a\"", "has a $"),
            ("@=77\\n", "backslash"),
        ] {
            let [warning] = &warnings(line)[..] else { panic!("{line}") };
            assert!(warning.contains(fault) && !warning.contains("77"), "{line}: {warning}");
        }
    }
}
