//! Limits' amounts for people, and the lines of config that set them.

use didbot_budget::{Figures, Limit, Policy, Unit, name};
use serde::Serialize;

use crate::figures::{grouped, size};

/// The bucket of `[calls]`, if it has one.
pub(crate) fn calls(policy: &Policy) -> Option<Limit> {
    let calls = &policy.options().calls;
    let bucket = Limit::new(name::CALLS, Unit::Calls, Figures::Bucket(calls.rate()?));
    Some(Limit { scope: calls.scope.clone(), ..bucket })
}

/// An amount of a limit's unit, for people.
pub(crate) fn amount(unit: Unit, amount: u64) -> String {
    if unit == Unit::Bytes { size(amount) } else { grouped(amount) }
}

/// One key of a config file.
#[derive(Debug, PartialEq, Serialize)]
pub(crate) struct Setting {
    pub(crate) section: String,
    pub(crate) key: String,
    pub(crate) value: u64,
}

impl Setting {
    /// Sets a bucket's burst or a window's limit, for `account` or else for all.
    pub(crate) fn capacity(limit: &Limit, account: Option<&str>, value: u64) -> Self {
        let key = if let Figures::Bucket(_) = limit.figures { "burst" } else { "limit" };
        let own =
            account.filter(|_| !limit.is_shared).map(|did| format!("accounts.{}", quoted(did)));
        let table = if let Figures::Bucket(_) = limit.figures { "buckets" } else { "windows" };
        let named = format!("{table}.{}", quoted(&limit.name));
        let (section, key) = match (&*limit.name, own) {
            (name @ (name::OPS | name::BYTES), own) => {
                (own.unwrap_or("writes".into()), format!("{name}_{key}"))
            }
            (name::CALLS, _) => ("calls".into(), key.into()),
            (_, Some(own)) => (own, format!("{named}.{key}")),
            (_, None) => (named, key.into()),
        };
        Self { section, key, value }
    }
}

/// A TOML key. JSON's escapes are all TOML's too.
fn quoted(key: &str) -> String {
    let is_bare = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_bare {
        key.into()
    } else {
        serde_json::Value::from(key).to_string().replace('\x7f', "\\u007f")
    }
}

/// Lines of config, each with a comment if it has one. Those of one section must be adjacent.
pub(crate) fn toml<'a>(
    settings: impl IntoIterator<Item = (&'a Setting, Option<String>)>,
) -> String {
    let (mut text, mut open) = (String::new(), None);
    for (Setting { section, key, value }, comment) in settings {
        if open.replace(section) != Some(section) {
            text += &format!("\n[{section}]\n");
        }
        let comment = comment.map(|comment| format!(" # {comment}")).unwrap_or_default();
        text += &format!("{key} = {}{comment}\n", grouped(*value).replace(',', "_"));
    }
    text.trim_start().into()
}

#[test]
fn the_lines_for_an_account_set_each_of_its_limits() {
    const ACCOUNT: &str = "did:x:\"]\n\u{7f}é";
    let base = "buckets.follows = { per_day = 400, burst = 50 }
                windows.daily = { unit = 'ops', limit = 900, period = '1d' }\n";
    let policy =
        |text: &str| text.parse::<didbot_serve::write_meter::Config>().unwrap().policy().unwrap();
    let doubled =
        |limit: &Limit| Setting::capacity(limit, Some(ACCOUNT), 2 * limit.figures.capacity());
    let settings = Vec::from_iter(policy(base).limits().iter().map(|limit| doubled(limit)));
    let raised = policy(&(base.to_owned() + &toml(settings.iter().map(|line| (line, None)))));
    let figures = raised.plans().accounts[ACCOUNT].plan.figures.iter().flatten();
    assert_eq!(Vec::from_iter(figures.map(Figures::capacity)), [2_000, 16 << 20, 100, 1_800]);
}
