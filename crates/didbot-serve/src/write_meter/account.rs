use std::{fmt, str::FromStr, sync::Arc};

use arrayvec::ArrayString;
use didbot_config::internal::MAX_ACCOUNT_BYTES;

/// Who pays for a write: any text of 1 to 2,048 bytes, compared exactly.
///
/// Put one into a request's extensions once its credentials are verified. Making one from a
/// `did:plc` does not allocate.
///
/// ```
/// # use didbot_serve::write_meter::Account;
/// # let mut request = http::Request::new(());
/// request.extensions_mut().insert("did:plc:abc".parse::<Account>()?);
/// # Ok::<(), didbot_serve::write_meter::AccountError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Account(Text);

/// The length picks the variant, so equal texts are equal values.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Text {
    /// Room for a `did:plc` (32 bytes) or a UUID (36).
    Inline(ArrayString<36>),
    Shared(Arc<str>),
}

impl Account {
    /// Its text.
    #[inline]
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Text::Inline(text) => text,
            Text::Shared(text) => text,
        }
    }
}

impl FromStr for Account {
    type Err = AccountError;

    #[inline]
    fn from_str(text: &str) -> Result<Self, AccountError> {
        if !(1..=MAX_ACCOUNT_BYTES).contains(&text.len()) {
            return Err(AccountError { bytes: text.len() });
        }
        Ok(Self(ArrayString::from(text).map_or_else(|_| Text::Shared(text.into()), Text::Inline)))
    }
}

impl TryFrom<&str> for Account {
    type Error = AccountError;

    fn try_from(text: &str) -> Result<Self, AccountError> {
        text.parse()
    }
}

impl TryFrom<String> for Account {
    type Error = AccountError;

    fn try_from(text: String) -> Result<Self, AccountError> {
        text.parse()
    }
}

impl AsRef<str> for Account {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Debug for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Account").field(&self.as_str()).finish()
    }
}

/// Text that is too short or too long to be an [`Account`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an account is 1 to {MAX_ACCOUNT_BYTES} bytes of text, and this is {bytes}")]
pub struct AccountError {
    bytes: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_of_1_to_2048_bytes_is_kept_exactly() {
        for length in [1, 36, 37, 2_048] {
            let text = "X".repeat(length);
            assert_eq!(text.parse::<Account>().unwrap().as_str(), text);
        }
        assert_eq!("".parse::<Account>(), Err(AccountError { bytes: 0 }));
        assert_eq!("x".repeat(2_049).parse::<Account>(), Err(AccountError { bytes: 2_049 }));
    }
}
