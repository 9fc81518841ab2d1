//! Replaces one account's section in the text of a config.
//!
//! `toml_edit` says where the section is, and the text is changed line by line. Printing the parsed
//! document would change line endings and move other people's keys.

use std::{ops::Range, time::SystemTime};

use anyhow::{Context, ensure};
use toml_edit::{Document, Item, Key, Table, Value};

/// Ends the header of a section that this command wrote.
const MARK: &str = "# by didbot-meter account";
const BLOCK: &str = "ops_burst = 0";
const EXEMPT: &str = "exempt = true";

/// What a new section says.
pub(super) enum Rule<'a> {
    Block,
    Exempt,
    Plan(&'a str),
}

pub(super) struct Section<'a> {
    pub(super) rule: Rule<'a>,
    pub(super) until: Option<SystemTime>,
    /// For whoever reads the file.
    pub(super) handle: Option<&'a str>,
}

pub(super) struct Replaced {
    /// The whole new config.
    pub(super) text: String,
    /// The lines that set the account's figures before.
    pub(super) old_lines: Vec<String>,
    /// Whether those are still in the text, as comments.
    pub(super) is_old_kept: bool,
}

/// Takes the section of `did` out of `text`, and appends `new`. A section that a person wrote or
/// changed is not deleted: it becomes a comment.
pub(super) fn replace(
    text: &str,
    did: &str,
    new: Option<&Section<'_>>,
) -> anyhow::Result<Replaced> {
    let (bom, text) = text.split_at(if text.starts_with('\u{feff}') { 3 } else { 0 });
    let numbers = line_numbers(text, did)?;
    let mut lines = Vec::from_iter(text.split_inclusive('\n').map(String::from));
    let old_lines = Vec::from_iter(numbers.iter().map(|&number| lines[number].trim().to_owned()));

    // When a timed section ends, the operator may want the lasting one back.
    let is_lasting =
        !old_lines.is_empty() && !old_lines.iter().any(|line| line.starts_with("until = "));
    let is_old_kept =
        !is_as_written(&old_lines) || (is_lasting && new.is_some_and(|new| new.until.is_some()));
    for &number in numbers.iter().rev() {
        if is_old_kept {
            lines[number].insert_str(0, "# ");
        } else {
            lines.remove(number);
        }
    }
    if let Some(above) = numbers.first().and_then(|header| header.checked_sub(1))
        && !is_old_kept
        && lines[above].trim().is_empty()
    {
        lines.remove(above);
    }

    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let mut text = bom.to_owned() + &lines.concat();
    if let Some(new) = new {
        if !text.ends_with('\n') {
            text += newline;
        }
        text += &new.to_toml(did).replace('\n', newline);
    }
    Ok(Replaced { text, old_lines, is_old_kept })
}

impl Section<'_> {
    fn to_toml(&self, did: &str) -> String {
        let handle = self.handle.map(|handle| format!(" {}", handle.escape_debug()));
        let header = format!("[accounts.{}] {MARK}{}", Key::new(did), handle.unwrap_or_default());
        let rule = match self.rule {
            Rule::Block => BLOCK.into(),
            Rule::Exempt => EXEMPT.into(),
            Rule::Plan(plan) => format!("plan = {}", Value::from(plan)),
        };
        let until = self.until.map(humantime::format_rfc3339_seconds);
        let until = until.map(|until| format!("until = {until}\n")).unwrap_or_default();
        format!("\n{header}\n{rule}\n{until}")
    }
}

/// Whether these lines are a section as this command writes it.
fn is_as_written(lines: &[String]) -> bool {
    let Some((header, keys)) = lines.split_first() else { return true };
    let is_ours = |line: &String| {
        let has_our_key = line.starts_with("plan = ") || line.starts_with("until = ");
        line == BLOCK || line == EXEMPT || (has_our_key && !line.contains('#'))
    };
    header.contains(MARK) && keys.iter().all(is_ours)
}

/// The lines that belong to the account, in order. The first line of the text is 0.
fn line_numbers(text: &str, did: &str) -> anyhow::Result<Vec<usize>> {
    // toml_edit's error quotes the line, which may hold the store's password.
    let document = Document::parse(text).ok().context("it is not valid TOML")?;
    let Some(accounts) = document.get("accounts") else { return Ok(Vec::new()) };
    ensure!(
        accounts.is_table(),
        "`accounts` is an inline table, which cannot be added to; write an [accounts.\"DID\"] \
         section for each of its accounts"
    );
    let line_of = |offset: usize| text[..offset].matches('\n').count();
    let spans = accounts.get(did).map(spans).unwrap_or_default();
    let lines = spans.into_iter().flat_map(|span| line_of(span.start)..=line_of(span.end));
    let mut numbers = Vec::from_iter(lines);
    numbers.sort_unstable();
    Ok(numbers)
}

/// Where each header starts and where each value is, in and under `item`.
fn spans(item: &Item) -> Vec<Range<usize>> {
    let Some(table) = item.as_table() else { return Vec::from_iter(item.span()) };
    let has_header = |table: &&Table| !table.is_implicit() && !table.is_dotted();
    let header = Some(table).filter(has_header).and_then(Table::span);
    let header = header.map(|span| span.start..span.start);
    header.into_iter().chain(table.iter().flat_map(|(_, item)| spans(item))).collect()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    const DID: &str = "did:plc:a";
    const BLOCKED: &str = "\n[accounts.\"did:plc:a\"] # by didbot-meter account\nops_burst = 0\n";

    fn block(text: &str) -> String {
        let section = Section { rule: Rule::Block, until: None, handle: None };
        replace(text, DID, Some(&section)).unwrap().text
    }

    fn clear(text: &str) -> String {
        replace(text, DID, None).unwrap().text
    }

    #[test]
    fn a_block_that_is_cleared_leaves_the_file_as_it_was() {
        let text = "# top\nwrites.ops_burst  =  9 # why\nmeter.mode = 'shadow'\nwrites.ops_per_hour = 1\n\n# end\n";
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let newline = if text.contains('\r') { "\r\n" } else { "\n" };
            assert_eq!(block(&text), text.clone() + &BLOCKED.replace('\n', newline));
            assert_eq!(block(&block(&text)), block(&text));
            assert_eq!(clear(&block(&text)), text);
        }
    }

    #[test]
    fn a_last_line_with_no_ending_gets_one() {
        assert_eq!(block("# end"), format!("# end\n{BLOCKED}"));
    }

    #[test]
    fn a_section_says_its_plan_its_end_and_whose_it_is() {
        let until = Some(UNIX_EPOCH + Duration::from_secs(1_800_000_000));
        let section = Section { rule: Rule::Plan("bots"), until, handle: Some("a.test\n[x]") };
        let text = replace("[writes]\n", DID, Some(&section)).unwrap().text;
        assert_eq!(
            text,
            "[writes]\n\n[accounts.\"did:plc:a\"] # by didbot-meter account a.test\\n[x]\n\
             plan = \"bots\"\nuntil = 2027-01-15T08:00:00Z\n"
        );
        assert_eq!(clear(&text), "[writes]\n");
        let over_a_lasting_one = replace(BLOCKED, DID, Some(&section)).unwrap().text;
        assert!(over_a_lasting_one.contains("\n# ops_burst = 0\n"), "{over_a_lasting_one}");
    }

    /// The lines that start with `>` are the account's.
    #[test]
    fn what_a_person_wrote_becomes_a_comment_in_each_form_that_toml_has() {
        for marked in [
            "# Al's bot\n>[accounts.'did:plc:a'] # ours\n# why\n>ops_burst = 5 # five\n\n[writes]\n",
            ">[accounts.'did:plc:a'.windows.daily]\n>limit = 1\n[writes]\n>[accounts.'did:plc:a']\n",
            ">accounts.'did:plc:a'.exempt = true\naccounts.'did:plc:b'.exempt = true\n",
            "[accounts]\n>'did:plc:a' = {\n>  plan = 'x',\n>}\n'did:plc:ab' = { plan = 'x' }\n",
            "[accounts]\n>'did:plc:a'.plan = 'x'\nb.plan = 'x'\n>\"did:plc:a\".windows.w.limit = 1\n",
            ">[accounts.'did:plc:a'] # by didbot-meter account\n>ops_burst = 0 # spam, twice\n",
        ] {
            let (text, kept) = (marked.replace('>', ""), marked.replace('>', "# "));
            assert_eq!(clear(&text), kept);
            assert_eq!(block(&text), kept + BLOCKED);
            let document = Document::parse(block(&text)).unwrap();
            assert_eq!(document["accounts"][DID].as_table().unwrap().len(), 1);
        }
    }

    #[test]
    fn an_inline_table_of_accounts_is_an_error_that_names_the_fix() {
        let error = replace("accounts = { b.exempt = true }", DID, None).err().unwrap();
        assert!(error.to_string().contains("write an [accounts.\"DID\"] section"));
    }
}
