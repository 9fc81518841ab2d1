use std::collections::HashMap;

use didbot_config::internal::{Allowance, Settings};

use super::{
    Account,
    table::{Key, Prehashed, Secret},
};

/// Which buckets each account has.
pub(super) struct Allowances {
    pub(super) secret: Secret,
    pub(super) default: Allowance,
    overrides: HashMap<Key, Option<Allowance>, Prehashed>,
}

/// An account that is not exempt.
#[derive(Clone, Copy)]
pub(super) struct Payer<'a> {
    pub(super) key: Key,
    pub(super) allowance: &'a Allowance,
    /// `key` means nothing to another process.
    #[cfg(feature = "redis")]
    pub(super) account: &'a Account,
}

impl Allowances {
    pub(super) fn new(settings: &Settings) -> Self {
        let secret = Secret::random();
        let overrides =
            settings.accounts.iter().map(|(name, own)| (secret.account(name), own.clone()));
        Self { secret, default: settings.writes.clone(), overrides: overrides.collect() }
    }

    /// `None` if the account is exempt.
    #[inline(always)]
    pub(super) fn payer<'a>(&'a self, account: &'a Account) -> Option<Payer<'a>> {
        let key = self.secret.account(account.as_str());
        let allowance = self.overrides.get(&key).map_or(Some(&self.default), Option::as_ref)?;
        Some(Payer {
            key,
            allowance,
            #[cfg(feature = "redis")]
            account,
        })
    }

    /// The allowance of a [`Payer`]'s key.
    #[inline]
    pub(super) fn of(&self, key: &Key) -> &Allowance {
        self.overrides.get(key).and_then(Option::as_ref).unwrap_or(&self.default)
    }
}
