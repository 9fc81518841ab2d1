use std::{
    fmt,
    hash::{Hash, Hasher},
    net::IpAddr,
    str::FromStr,
    sync::Arc,
};

use super::config::{MAX_ACCOUNT_BYTES, PlanSection};
use arrayvec::ArrayString;
use compact_str::CompactString;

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
///
/// It can also carry the plan and the scopes that your database has for it. Equality and hashing
/// stay those of the text.
///
/// ```
/// # use didbot_serve::write_meter::Account;
/// let account = "org:42".parse::<Account>()?.with_plan("pro").with_scope("key", "k_81");
/// assert_eq!(account, "org:42".parse()?);
/// # Ok::<(), didbot_serve::write_meter::AccountError>(())
/// ```
#[derive(Clone)]
pub struct Account {
    text: Text,
    details: Option<Arc<Details>>,
}

#[derive(Clone, Default)]
struct Details {
    plan: Option<CompactString>,
    limits: Option<Box<PlanSection>>,
    scopes: Vec<(CompactString, Box<[u8]>)>,
    address: Option<IpAddr>,
}

/// The length picks the variant, so equal texts are equal values.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Text {
    /// Room for a `did:plc` (32 bytes) or a UUID (36).
    Inline(ArrayString<36>),
    Shared(Arc<str>),
}

impl Text {
    #[inline]
    fn new(text: &str) -> Self {
        ArrayString::from(text).map_or_else(|_| Self::Shared(text.into()), Self::Inline)
    }
}

impl Account {
    /// The payer for a caller that has no account. It has the figures of `[plans.anonymous]`.
    ///
    /// Its text is the address, but it never equals an account that was made from text.
    ///
    /// ```
    /// # use didbot_serve::write_meter::Account;
    /// let caller = Account::from_address("203.0.113.7".parse()?);
    /// assert_ne!(caller, "203.0.113.7".parse()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_address(address: IpAddr) -> Self {
        let address = address.to_canonical();
        let details = Details { address: Some(address), ..Details::default() };
        Self { text: Text::new(&address.to_string()), details: Some(details.into()) }
    }

    /// The address that it was [made from](Self::from_address).
    #[inline]
    pub fn address(&self) -> Option<IpAddr> {
        self.details.as_ref()?.address
    }

    /// Whether it is only its text.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.details.is_none()
    }

    /// Its text.
    #[inline]
    pub fn as_str(&self) -> &str {
        match &self.text {
            Text::Inline(text) => text,
            Text::Shared(text) => text,
        }
    }

    /// Puts it on one of the config's `[plans]`, unless the config gives it a plan itself.
    ///
    /// A name that is not there means the defaults, and the meter warns once. When an account's
    /// plan changes, what it has spent stays spent.
    #[must_use]
    pub fn with_plan(mut self, plan: impl AsRef<str>) -> Self {
        Arc::make_mut(self.details.get_or_insert_default()).plan = Some(plan.as_ref().into());
        self
    }

    /// Gives it figures of its own, such as those that your database has for it.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Account, WritesSection};
    /// let limits = WritesSection { ops_per_hour: Some(750), ..Default::default() };
    /// let account = "org:42".parse::<Account>()?.with_limits(limits);
    /// # Ok::<(), didbot_serve::write_meter::AccountError>(())
    /// ```
    ///
    /// A [`PlanSection`] can also hold figures for named limits. They beat the account's plan, and
    /// the config's `[accounts]` beats them. A burst, a limit or a refill of 0 closes that limit.
    /// A figure that is too large to count exactly is lowered.
    #[must_use]
    pub fn with_limits(mut self, limits: impl Into<PlanSection>) -> Self {
        Arc::make_mut(self.details.get_or_insert_default()).limits = Some(Box::new(limits.into()));
        self
    }

    pub(super) fn limits(&self) -> Option<&PlanSection> {
        self.details.as_ref()?.limits.as_deref()
    }

    /// Sets its value for the scope `name`, such as the API key that a request came with.
    ///
    /// The scope applies to all its calls, and beats a call's scope of the same name.
    #[must_use]
    pub fn with_scope(mut self, name: impl AsRef<str>, value: impl AsRef<[u8]>) -> Self {
        let scopes = &mut Arc::make_mut(self.details.get_or_insert_default()).scopes;
        scopes.retain(|(other, _)| other != name.as_ref());
        scopes.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// The plan that [`with_plan`](Self::with_plan) gave it.
    #[inline]
    pub fn plan(&self) -> Option<&str> {
        self.details.as_ref()?.plan.as_deref()
    }

    /// Its value for the scope `name`.
    pub fn scope(&self, name: &str) -> Option<&[u8]> {
        let scopes = &self.details.as_ref()?.scopes;
        scopes.iter().find(|(other, _)| other == name).map(|(_, value)| &**value)
    }
}

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.address() == other.address()
    }
}

impl Eq for Account {}

impl Hash for Account {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl FromStr for Account {
    type Err = AccountError;

    #[inline]
    fn from_str(text: &str) -> Result<Self, AccountError> {
        if !(1..=MAX_ACCOUNT_BYTES).contains(&text.len()) {
            return Err(AccountError { bytes: text.len() });
        }
        Ok(Self { text: Text::new(text), details: None })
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
