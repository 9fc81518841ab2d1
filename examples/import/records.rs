//! Reads the file, a line at a time.

use std::{
    io::{BufRead, BufReader, Read},
    iter,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use siphasher::sip::SipHasher13;

use crate::input::Input;

/// Far over any server's limit. It keeps a file with no line breaks out of memory.
const MAX_LINE_BYTES: u64 = 16 << 20;

pub(crate) struct Record {
    pub(crate) line: u64,
    /// How many records come before it.
    pub(crate) index: u64,
    /// A hash of this record and all before it.
    pub(crate) digest: u64,
    pub(crate) collection: String,
    pub(crate) value: Value,
}

/// The records of a file. Blank lines are skipped.
pub(crate) fn read(input: &Input) -> Result<impl Iterator<Item = Result<Record>> + use<>> {
    let name = input.name.display().to_string();
    let mut file = BufReader::new(input.open()?);
    let (mut line, mut records, mut digest) = (0, 0.., 0);
    Ok(iter::from_fn(move || {
        let mut next = || loop {
            line += 1;
            let mut text = String::new();
            let length = file.by_ref().take(MAX_LINE_BYTES).read_line(&mut text)?;
            ensure!((length as u64) < MAX_LINE_BYTES, "it is over 16 MiB");
            let text = text.trim_start_matches('\u{feff}').trim();
            if length == 0 {
                return Ok(None);
            } else if !text.is_empty() {
                let (collection, value) = parse(text)?;
                digest = SipHasher13::new_with_keys(digest, 0).hash(text.as_bytes());
                return Ok(records.next().map(|index| Record {
                    line,
                    index,
                    digest,
                    collection,
                    value,
                }));
            }
        };
        next().with_context(|| format!("{name}, line {line}")).transpose()
    }))
}

fn parse(text: &str) -> Result<(String, Value)> {
    let value: Value = serde_json::from_str(text).context("it is not one whole JSON value")?;
    let Some(collection) = value["$type"].as_str() else {
        bail!("a record is an object whose `$type` is its collection, such as app.bsky.feed.post");
    };
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_nsid = collection.split('.').count() >= 3 && collection.split('.').all(is_word);
    ensure!(is_nsid, "`$type` is {collection:?}, not a collection such as app.bsky.feed.post");
    if let Some(number) = fraction(&value) {
        bail!("it holds {number}, and a record's numbers must be whole; write it as text");
    }
    Ok((collection.to_owned(), value))
}

fn fraction(value: &Value) -> Option<f64> {
    match value {
        Value::Array(values) => values.iter().find_map(fraction),
        Value::Object(fields) => fields.values().find_map(fraction),
        _ => value.as_f64().filter(|number| number.fract() != 0.0),
    }
}
