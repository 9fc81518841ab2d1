//! The few settings that a config needs from a PDS's `pds.env`.
//!
//! The file holds secrets, so no error quotes it. Each line is read by itself, because Docker takes
//! lines that a shell or a dotenv parser would stop at, such as a password with a quote in it.

use std::{collections::HashMap, num::NonZeroU16, str::FromStr};

use anyhow::{Context, ensure};

/// The PDS's Docker image sets this port.
const PORT: u16 = 3000;
const BLOB_UPLOAD_LIMIT: u64 = 5 << 20;
/// A config's figures are a multiple of the sizes, and must stay within the meter's range.
const MAX_SIZE: u64 = 1 << 40;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct PdsEnv {
    pub(super) port: u16,
    pub(super) max_blob_bytes: u64,
    pub(super) max_import_bytes: u64,
    pub(super) has_rate_limits: bool,
    pub(super) has_bypass_key: bool,
}

impl FromStr for PdsEnv {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']);
        let mut variables: HashMap<_, _> = lines.filter_map(assignment).collect();
        variables.retain(|name, value| name.starts_with("PDS_") && !value.is_empty());
        ensure!(!variables.is_empty(), "it has no line such as PDS_HOSTNAME=example.com");

        let size = |name: &str| {
            let parse = |value: &&str| {
                let size = value.parse().ok().filter(|size| (1..=MAX_SIZE).contains(size));
                size.with_context(|| {
                    format!(
                        "{name} must be from 1 to {MAX_SIZE} bytes, in digits alone, such as \
                         104857600: the PDS reads \"100MB\" as 100"
                    )
                })
            };
            variables.get(name).map(parse).transpose()
        };
        let port = variables.get("PDS_PORT").map(|port| port.parse::<NonZeroU16>()).transpose();
        let port = port.context("PDS_PORT must be a number from 1 to 65535")?;
        let max_blob_bytes = size("PDS_BLOB_UPLOAD_LIMIT")?.unwrap_or(BLOB_UPLOAD_LIMIT);
        let has_rate_limits = variables.get("PDS_RATE_LIMITS_ENABLED");
        Ok(Self {
            port: port.map_or(PORT, NonZeroU16::get),
            max_blob_bytes,
            max_import_bytes: size("PDS_MAX_REPO_IMPORT_SIZE")?.unwrap_or(max_blob_bytes),
            has_rate_limits: matches!(has_rate_limits, Some(&("true" | "1"))),
            has_bypass_key: variables.contains_key("PDS_RATE_LIMIT_BYPASS_KEY"),
        })
    }
}

/// A line's name and value, in the forms that Docker Compose reads.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once(['=', ':'])?;
    let name = name.trim();
    let name = name.strip_prefix("export").unwrap_or(name).trim_start();
    let unquote = |quote| Some(value.trim_start().strip_prefix(quote)?.split_once(quote)?.0);
    let comment = [" #", "\t#"].iter().filter_map(|start| value.find(start)).min();
    let bare = value[..comment.unwrap_or(value.len())].trim();
    Some((name, unquote('"').or_else(|| unquote('\'')).unwrap_or(bare)))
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
            assert!(!error.replace(&MAX_SIZE.to_string(), "").contains("77"), "{error}");
        }
        assert!("[writes]\nops_burst = 1".parse::<PdsEnv>().is_err());
    }
}
