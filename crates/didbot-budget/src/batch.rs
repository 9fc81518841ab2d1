//! Reads a body's records in one pass, without building a JSON tree.
//!
//! A server must never find more in a body than the meter did. Parsers disagree on which of two
//! equal keys counts, and some ignore letter case, so a body that depends on either is refused.

use std::{borrow::Cow, fmt, marker::PhantomData};

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::call::Collections;

/// The writes in a body cannot be counted. It is not JSON, for example, or it repeats a key.
#[derive(Debug, thiserror::Error)]
// serde quotes a value of the wrong type, which may be as large as the body.
#[error("the {what} cannot be counted: {:.200}", error.to_string())]
pub struct BatchError {
    what: &'static str,
    error: serde_json::Error,
}

/// Where a route's body has its records.
#[derive(Clone, Debug, Default)]
pub(crate) struct BodyFormat {
    /// The steps to the array of records, or `None` if the body is one record.
    pub(crate) batch: Option<Vec<String>>,
    /// Whether each record's `collection` is read.
    pub(crate) has_collections: bool,
}

/// What a body holds.
#[derive(Default)]
pub(crate) struct Records {
    pub(crate) count: u32,
    /// The records in each collection.
    pub(crate) collections: Collections,
}

impl BodyFormat {
    /// Reads `body`. Records past the first `most` are only counted, which bounds the memory.
    pub(crate) fn read(&self, body: &[u8], most: u32) -> Result<Records, BatchError> {
        let mut records = Records::default();
        let mut read = || {
            // serde_json does not check the strings that it skips for UTF-8.
            let text = str::from_utf8(body).map_err(de::Error::custom)?;
            let text = text.strip_prefix('\u{feff}').unwrap_or(text);
            let mut json = serde_json::Deserializer::from_str(text);
            match &self.batch {
                Some(steps) => {
                    let to_read = if self.has_collections { most } else { 0 };
                    Batch { steps, to_read, records: &mut records }.deserialize(&mut json)?;
                }
                None => Record(&mut records).deserialize(&mut json)?,
            }
            json.end()
        };
        let what = if self.batch.is_some() { "batch" } else { "record" };
        read().map_err(|error| BatchError { what, error })?;
        Ok(records)
    }
}

/// The steps of a JSON pointer (RFC 6901), or `None` if it is not one.
pub(crate) fn pointer_steps(pointer: &str) -> Option<Vec<String>> {
    let mut steps = pointer.split('/');
    let is_sound = steps.next() == Some("")
        && pointer.split('~').skip(1).all(|escaped| escaped.starts_with(['0', '1']));
    is_sound.then(|| steps.map(|step| step.replace("~1", "/").replace("~0", "~")).collect())
}

/// Whether `name` has only the characters that no server reads as others, and an NSID's length.
pub(crate) fn is_collection(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=317).contains(&name.len()) && name.bytes().all(is_plain)
}

/// Follows `steps` to an array, and counts its elements.
struct Batch<'a> {
    steps: &'a [String],
    /// How many of the elements are read for their collection.
    to_read: u32,
    records: &'a mut Records,
}

impl<'de> DeserializeSeed<'de> for Batch<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Batch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.steps {
            [] => f.write_str("a sequence"),
            steps => write!(f, "an object with a `{}` array", steps.join("/")),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        let Some((key, steps)) = self.steps.split_first() else {
            return Err(de::Error::invalid_type(de::Unexpected::Map, &self));
        };
        let all = self.steps;
        match read_key(map, key, Self { steps, ..self })? {
            Member::Found(()) => Ok(()),
            _ => Err(de::Error::custom(format_args!("it has no `{}` array", all.join("/")))),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        let Some((step, steps)) = self.steps.split_first() else {
            let records = self.records;
            while records.count < self.to_read {
                if seq.next_element_seed(Record(records))?.is_none() {
                    return Ok(());
                }
            }
            records.count = records.count.saturating_add(skip(&mut seq, u32::MAX)?);
            return Ok(());
        };
        let Ok(index) = step.parse() else {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &self));
        };
        skip(&mut seq, index)?;
        if seq.next_element_seed(Self { steps, ..self })?.is_none() {
            return Err(de::Error::custom(format_args!("it has no element {index}")));
        }
        skip(&mut seq, u32::MAX).map(drop)
    }
}

/// Skips up to `most` elements, and returns how many there were.
fn skip<'de, A: SeqAccess<'de>>(seq: &mut A, most: u32) -> Result<u32, A::Error> {
    let mut skipped = 0;
    while skipped < most && seq.next_element::<IgnoredAny>()?.is_some() {
        skipped += 1;
    }
    Ok(skipped)
}

/// Counts one record, and notes its collection if it names one.
///
/// The record's own `$type` does not matter: the PDS refuses one that differs from `collection`.
struct Record<'a>(&'a mut Records);

impl<'de> DeserializeSeed<'de> for Record<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Record<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a `collection`")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        self.0.count += 1;
        match read_key(map, "collection", PhantomData)? {
            Member::Found(Text(name)) if is_collection(&name) => {
                *self.0.collections.entry(name.into()).or_default() += 1;
                Ok(())
            }
            Member::Found(_) => Err(de::Error::custom(
                "its `collection` is not 1 to 317 of A-Z, a-z, 0-9, `.`, `_` and `-`",
            )),
            Member::InOtherCase => {
                Err(de::Error::custom("it has `collection` in another letter case"))
            }
            Member::Missing => Ok(()),
        }
    }
}

/// What an object has under a key.
enum Member<T> {
    Found(T),
    InOtherCase,
    Missing,
}

/// Reads the value of the key `wanted` with `seed`, and skips the rest of the object.
fn read_key<'de, A: MapAccess<'de>, S: DeserializeSeed<'de>>(
    mut map: A,
    wanted: &str,
    seed: S,
) -> Result<Member<S::Value>, A::Error> {
    // Going both ways folds the long s, the dotless i and the Kelvin sign into ASCII.
    fn folded(key: &str) -> impl Iterator<Item = char> {
        key.chars().flat_map(char::to_uppercase).filter_map(|upper| upper.to_lowercase().next())
    }
    let (mut member, mut seed) = (Member::Missing, Some(seed));
    while let Some(Text(key)) = map.next_key()? {
        if key != wanted && !folded(&key).eq(folded(wanted)) {
            map.next_value::<IgnoredAny>()?;
            continue;
        }
        let Some(seed) = seed.take() else {
            return Err(de::Error::custom(format_args!("it has `{wanted}` twice")));
        };
        member = if key == wanted {
            Member::Found(map.next_value_seed(seed)?)
        } else {
            map.next_value::<IgnoredAny>()?;
            Member::InOtherCase
        };
    }
    Ok(member)
}

/// A string that is borrowed from the body, unless it has an escape.
#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[cfg(test)]
mod tests {
    use super::*;

    fn count_writes(body: &[u8]) -> Result<u32, BatchError> {
        let format = BodyFormat { batch: pointer_steps("/writes"), has_collections: false };
        Ok(format.read(body, 0)?.count.max(1))
    }

    #[test]
    fn each_write_is_an_op_and_an_empty_batch_is_one() {
        for (body, ops) in [
            (r#"{"writes":[]}"#, 1),
            (r#"{"repo":"x","writes":[{},{"writes":[1,2,3]}],"z":{"writes":1}}"#, 2),
            (r#" {"writ\u0065s" : [1, "],[", null]} "#, 3),
            ("\u{feff}{\"writes\":[1,2]}", 2),
        ] {
            assert_eq!(count_writes(body.as_bytes()).unwrap(), ops, "{body}");
        }
    }

    #[test]
    fn what_cannot_be_counted_for_certain_is_refused_with_its_cause() {
        for (body, cause) in [
            (&b""[..], "EOF"),
            (b"[[1]]", "expected an object"),
            (b"{}", "no `writes` array"),
            (br#"{"Writes":[1]}"#, "no `writes` array"),
            (br#"{"writes":{"0":1}}"#, "expected a sequence"),
            (br#"{"writes":[1],"writes":[1,2]}"#, "twice"),
            (br#"{"WRITES":[1,2],"writes":[1]}"#, "twice"),
            ("{\"writes\":[1],\"write\u{17f}\":[1,2]}".as_bytes(), "twice"),
            (br#"{"writes":[1]}{"writes":[1,2]}"#, "trailing characters"),
            (br#"{"writes":[1,"#, "EOF"),
            (b"{\"writes\":[\"\xff\"]}", "utf-8"),
        ] {
            let error = count_writes(body).unwrap_err().to_string();
            assert!(error.contains(cause), "{}: {error}", body.escape_ascii());
        }
    }

    #[test]
    fn a_pointer_steps_into_an_array_only_by_an_index_that_is_there() {
        let format = BodyFormat { batch: pointer_steps("/1"), has_collections: false };
        let count = |body: &str| format.read(body.as_bytes(), 0).map(|records| records.count);
        assert_eq!(count("[[1],[1,2],[1,2,3]]").unwrap(), 2);
        for body in ["[]", "[[1]]"] {
            assert!(count(body).unwrap_err().to_string().contains("no element 1"), "{body}");
        }
    }

    #[test]
    fn a_pointer_starts_with_a_slash_and_has_only_two_escapes() {
        assert_eq!(pointer_steps("/a~1b/~01"), Some(vec!["a/b".into(), "~1".into()]));
        assert_eq!(["items", "/a~2", "/a~"].map(pointer_steps), [None, None, None]);
    }

    #[test]
    fn records_past_the_most_are_counted_but_not_read() {
        let format = BodyFormat { batch: pointer_steps(""), has_collections: true };
        let body = br#"[{"collection":"a"},{},{"collection":"a"},7]"#;
        let Records { count, collections } = format.read(body, 2).unwrap();
        assert_eq!((count, collections), (4, [("a".into(), 1)].into()));
        let error = format.read(body, 4).err().unwrap().to_string();
        assert!(error.contains("expected an object with a `collection`"), "{error}");
    }

    #[test]
    fn an_error_does_not_repeat_the_body() {
        let body = format!(r#"{{"writes":"{}"}}"#, "x".repeat(10_000));
        assert!(count_writes(body.as_bytes()).unwrap_err().to_string().len() < 300);
    }

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        let body = format!(r#"{{"writes":[{}{}]}}"#, "[".repeat(500_000), "]".repeat(500_000));
        assert_eq!(count_writes(body.as_bytes()).unwrap(), 1);
    }
}
