//! Sizes: an integer of bytes, or text such as `"64 MiB"`.

use std::fmt;

use bytesize::ByteSize;
use serde::{
    Serialize, Serializer,
    de::{self, Deserialize, Deserializer, Unexpected, Visitor},
};

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    Ok(Option::<Size>::deserialize(from)?.map(|size| size.value))
}

/// A number that may be written as a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub value: u64,
    /// Whether it was written as text, which makes sense only for bytes.
    pub is_text: bool,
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
        Ok(Size { value, is_text: false })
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
