//! The one config for a PDS, and how to tell that a copy of it is whole.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, ensure};
use toml_edit::{DocumentMut, Item};

/// What plain `init` prints. It fits a PDS that has the installer's settings.
pub(crate) const TEMPLATE: &str = include_str!("../pds.toml");

/// Past the most that a config may be, so that parsing rejects a file that was not read to its end.
const MAX_READ_BYTES: u64 = 17 << 20;
const START: &str = "# didbot-meter's config for a PDS.";
const END: &str = "# The end of what `init` printed.";

/// What `serve` runs on without a file: the template, enforced, with no journal and no admin listener.
pub(crate) fn without_file() -> String {
    let mut config: DocumentMut = TEMPLATE.parse().expect("the template is TOML");
    config["meter"]["mode"] = "enforce".into();
    config["proxy"]["admin_listen"] = Item::None;
    config["proxy"]["state_dir"] = Item::None;
    config.to_string()
}

/// The text of a config file, unless it is what a failed `init | tee` or a full disk leaves. Such a
/// file can be a valid config, which has lost its limits.
pub(crate) fn read_whole(file: &Path) -> anyhow::Result<String> {
    let text = File::open(file).and_then(|file| io::read_to_string(file.take(MAX_READ_BYTES)));
    let text = text.with_context(|| format!("cannot read {}", file.display()))?;
    require_whole(&text).with_context(|| file.display().to_string())?;
    Ok(text)
}

fn require_whole(text: &str) -> anyhow::Result<()> {
    let lines = || text.trim_start_matches('\u{feff}').lines().map(str::trim);
    ensure!(
        lines().any(|line| !line.is_empty() && !line.starts_with('#')),
        "the file is empty, or has only comments; `didbot-meter init` prints a config"
    );
    let has = |mark| lines().any(|line| line.starts_with(mark));
    ensure!(
        has(END) || !has(START),
        "the file is cut short: it begins as `init` printed it, but lacks the last line; if nothing \
         else is missing, add the line {END:?}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_cut_anywhere_before_its_last_line_is_not_whole() {
        for cut in 0..=TEMPLATE.find(END).unwrap() {
            assert!(require_whole(&TEMPLATE[..cut]).is_err(), "{cut}");
        }
        assert!(require_whole("\u{feff} \r\n# [writes]\r\n").is_err());
    }

    #[test]
    fn a_config_that_was_edited_or_written_by_hand_is_whole() {
        let settings = TEMPLATE.lines().filter(|line| !line.starts_with('#'));
        for text in [
            format!("\u{feff}{}", TEMPLATE.replace('\n', "\r\n")),
            format!("{TEMPLATE}[accounts.a]\nexempt = true"),
            Vec::from_iter(settings).join("\n"),
            "[writes]".into(),
        ] {
            assert!(require_whole(&text).is_ok(), "{text}");
        }
    }
}
