//! Values that a config writes as text: sizes such as `"64 MiB"`, and times such as `"5m"`.

use std::{fmt, time::Duration};

use bytesize::ByteSize;
use serde::{
    Deserialize, Serialize, Serializer,
    de::{self, Deserializer, Unexpected, Visitor},
};

// Within these no time comes near 2^63 seconds, past which an `Instant` or humantime may panic.
const MAX_BYTES: usize = 64;
const MAX_DIGITS: usize = 10;

pub(super) fn bytes<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    Ok(Size::deserialize(from)?.value)
}

pub(super) fn optional_bytes<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    Ok(Option::<Size>::deserialize(from)?.map(|size| size.value))
}

/// A figure of a limit: a number, or for bytes also a size. In code, write `500.into()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub(super) value: u64,
    /// Whether it was written as text, which makes sense only for bytes.
    pub(super) is_text: bool,
}

impl From<u64> for Size {
    fn from(value: u64) -> Self {
        Self { value, is_text: false }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.is_text {
            true => serializer.collect_str(&self.value),
            false => serializer.serialize_u64(self.value),
        }
    }
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = Size;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number, or for bytes a size below 16 EiB such as \"64 MiB\"")
    }

    fn visit_u64<E>(self, value: u64) -> Result<Size, E> {
        Ok(value.into())
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
        let value =
            bytes.try_into().map_err(|_| E::invalid_value(Unexpected::Signed(bytes), &self))?;
        self.visit_u64(value)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
        match text.trim().parse() {
            // bytesize saturates where a unit makes the size overflow.
            Ok(ByteSize(bytes)) if bytes < u64::MAX || text.parse() == Ok(bytes) => {
                Ok(Size { value: bytes, is_text: true })
            }
            _ => Err(E::invalid_value(Unexpected::Str(text), &self)),
        }
    }
}

/// A span of time. In code, write `Duration::from_secs(5).into()`.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration, bool);

impl Time {
    /// Whether it was written with the unit `M`.
    pub(super) fn has_capital_m(self) -> bool {
        self.1
    }
}

impl From<Duration> for Time {
    fn from(time: Duration) -> Self {
        Self(time, false)
    }
}

impl PartialEq for Time {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut numbers = text.split(char::is_alphabetic);
        let is_vast = |number: &str| number.matches(char::is_numeric).count() > MAX_DIGITS;
        if text.len() > MAX_BYTES || numbers.any(is_vast) {
            return Err(format!(
                "a time is at most {MAX_BYTES} bytes, with numbers of at most {MAX_DIGITS} digits"
            ));
        }
        let time = humantime::parse_duration(&text);
        time.map(|time| Self(time, text.contains('M')))
            .map_err(|error| format!("{text:?} is no time such as \"5m\": {error}"))
    }
}

impl From<Time> for String {
    fn from(Time(time, _): Time) -> Self {
        humantime::format_duration(time).to_string()
    }
}
