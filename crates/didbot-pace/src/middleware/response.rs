//! Reads what a response tells of the server's limits.

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime},
};

use http::HeaderMap;

use crate::{driver::micros, schedule::RateLimit};

/// The longest wait that a response can impose. A stock PDS's longest window is a day.
pub(super) const MAX_TOLD_WAIT: Duration = Duration::from_mins(24 * 60 + 1);
/// A reset that is at most this far past its policy's period is so only by rounding.
const MAX_ROUNDING: Duration = Duration::from_secs(3);
const MAX_BACKOFF: Duration = Duration::from_mins(1);
/// A response that may be cached is taken to come from a cache if its `Date` is older than this.
const MAX_FRESH_AGE: Duration = Duration::from_secs(5);
/// A reset from here on is Unix time in seconds (September 2001). One below is seconds from now.
const UNIX_SECONDS: Duration = Duration::from_secs(1_000_000_000);
/// A reset from here on is Unix time in milliseconds.
const UNIX_MILLIS: Duration = Duration::from_secs(1_000_000_000_000);

/// A member of a list such as `"day";r=0;t=60, "hour";r=9`.
struct Item<'a> {
    value: &'a str,
    parameters: Vec<(&'a str, &'a str)>,
}

impl<'a> Item<'a> {
    fn list(headers: &'a HeaderMap, name: &str) -> Vec<Self> {
        let unquote = |part: &'a str| part.trim().trim_matches('"');
        let lines = headers.get_all(name).iter().filter_map(|line| line.to_str().ok());
        let item = |text| {
            let mut parts = split_outside_quotes(text, ';');
            let value = unquote(parts.next()?);
            let pairs = parts.filter_map(|pair| pair.split_once('='));
            let parameters = pairs.map(|(key, given)| (key.trim(), unquote(given))).collect();
            Some(Self { value, parameters })
        };
        lines.flat_map(|line| split_outside_quotes(line, ',')).filter_map(item).collect()
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.parameters.iter().find(|(name, _)| *name == key).map(|&(_, given)| given)
    }
}

fn split_outside_quotes(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    text.split(move |character| {
        is_quoted ^= character == '"';
        character == separator && !is_quoted
    })
}

/// The name that this project's meter gives the limit of a response.
pub(super) fn limit_name(headers: &HeaderMap) -> Option<&str> {
    text(headers, "ratelimit-name")
}

/// The limits that a response tells, in any spelling, with the one that has the least left first.
pub(super) fn rate_limits(headers: &HeaderMap, now: SystemTime) -> Vec<RateLimit> {
    // A stock PDS rounds its reset down to a second, so the window may end up to one later.
    let mut limits = all_limits(headers, now, Duration::from_secs(1));
    limits.retain(|limit| limit.reset_in <= micros(MAX_TOLD_WAIT));
    limits
}

/// Whether a response comes from a cache. A client's own cache may add no `Age`, but keeps only reads.
pub(super) fn is_cached(headers: &HeaderMap, now: SystemTime, is_read: bool) -> bool {
    let max_age = text(headers, "cache-control").and_then(|control| control.split_once("max-age="));
    let is_cacheable =
        max_age.is_some_and(|(_, age)| age.trim_start_matches('0').starts_with(char::is_numeric));
    let is_old =
        || now.duration_since(server_time(headers, now)).is_ok_and(|age| age > MAX_FRESH_AGE);
    age(headers).map_or_else(|| is_read && is_cacheable && is_old(), |age| !age.is_zero())
}

fn age(headers: &HeaderMap) -> Option<Duration> {
    text(headers, "age").and_then(seconds)
}

/// How long to wait after a 429, given how often the request was refused before.
///
/// The wait that is told is believed twice. If none is told, or it has not helped, the request
/// backs off exponentially from one second, with jitter to keep processes apart.
pub(super) fn wait_after(headers: &HeaderMap, now: SystemTime, refusals: u32) -> Duration {
    let backoff = |doublings| {
        let base = Duration::from_secs(2u64.saturating_pow(doublings)).min(MAX_BACKOFF);
        base.mul_f64(1.0 + fastrand::f64() / 2.0)
    };
    match retry_after(headers, now)
        .unwrap_or_default()
        .saturating_sub(age(headers).unwrap_or_default())
    {
        Duration::ZERO => backoff(refusals),
        told if refusals < 2 => told,
        told => told.max(backoff(refusals - 2)),
    }
}

/// The most exact wait that a refusal tells. `now` is used only if it has no `Date`.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let number = |name| seconds(text(headers, name)?);
    let retry_date =
        || date(headers, "retry-after")?.duration_since(server_time(headers, now)).ok();
    let reset =
        || until_reset(field(headers, "reset").first()?.value, headers, now, Duration::ZERO);
    let tightest = || Some(all_limits(headers, now, Duration::ZERO).first()?.reset_in);
    number("retry-after-ms")
        .map(|millis| millis / 1_000)
        .or_else(|| number("retry-after"))
        .or_else(retry_date)
        .or_else(reset)
        .or_else(|| tightest().map(Duration::from_micros))
}

fn all_limits(headers: &HeaderMap, now: SystemTime, slack: Duration) -> Vec<RateLimit> {
    let (policies, members) = (field(headers, "policy"), Item::list(headers, "ratelimit"));
    let count = |text: Option<&str>| Some(seconds(text?)?.as_secs());
    let read = |[name, limit, remaining, reset]: [Option<&str>; 4], policy: Option<&Item<'_>>| {
        let period = policy.and_then(|policy| seconds(policy.get("w")?));
        let reset_in =
            reset.and_then(|reset| until_reset(reset, headers, now, slack)).or(period)?;
        let period = period
            .filter(|&period| !period.is_zero() && reset_in.saturating_sub(period) <= MAX_ROUNDING);
        Some(RateLimit {
            name: name.map(str::to_owned),
            limit: count(limit),
            remaining: count(remaining)?,
            period: policy.and_then(|policy| count(policy.get("w"))),
            reset_in: micros(period.map_or(reset_in, |period| period.min(reset_in))),
        })
    };

    // Up to draft 6 of the IETF, each figure has a header. In draft 7 it is `key=value` in `RateLimit`.
    let figure = |key: &str| {
        let keyed = members.iter().find_map(|item| item.value.strip_prefix(key)?.strip_prefix('='));
        field(headers, key).first().map(|item| item.value).or(keyed)
    };
    let limit = figure("limit").or(policies.first().map(|policy| policy.value));
    let figures = [limit_name(headers), limit, figure("remaining"), figure("reset")];
    let mut limits = Vec::from_iter(read(figures, policies.first()));

    // From draft 8 on, `RateLimit` lists limits by name. Draft 12 renames `r` and `t`.
    for member in &members {
        let policy = policies.iter().find(|policy| policy.value == member.value);
        let [limit, unit] = ["q", "qu"].map(|key| policy?.get(key));
        let (remaining, reset) =
            (member.get("r").or(member.get("a")), member.get("t").or(member.get("w")));
        if unit.is_none_or(|unit| unit.starts_with("request")) {
            limits.extend(read([Some(member.value), limit, remaining, reset], policy));
        }
    }
    limits.sort_by_key(|limit| (limit.remaining, Reverse(limit.reset_in)));
    limits
}

/// The time until a reset. One that is told as a Unix time is lengthened by `slack`.
fn until_reset(
    reset: &str,
    headers: &HeaderMap,
    now: SystemTime,
    slack: Duration,
) -> Option<Duration> {
    let reset = seconds(reset)?;
    if reset < UNIX_SECONDS {
        return Some(reset);
    }
    let reset = if reset < UNIX_MILLIS { reset } else { reset / 1_000 };
    let now = server_time(headers, now).duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some(reset.saturating_add(slack).saturating_sub(now))
}

/// Our own clock may be minutes off the server's, so its `Date` is preferred.
fn server_time(headers: &HeaderMap, now: SystemTime) -> SystemTime {
    date(headers, "date").unwrap_or(now)
}

fn field<'a>(headers: &'a HeaderMap, name: &str) -> Vec<Item<'a>> {
    let spellings = ["", "x-"].map(|prefix| format!("{prefix}ratelimit-{name}"));
    let told = spellings.iter().find(|spelling| headers.contains_key(*spelling));
    told.map(|spelling| Item::list(headers, spelling)).unwrap_or_default()
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn date(headers: &HeaderMap, name: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The same moment as 1,800,000,000 in Unix seconds.
    const DATE: (&str, &str) = ("date", "Fri, 15 Jan 2027 08:00:00 GMT");

    /// Reads `headers` by a clock that is 100 seconds behind [`DATE`].
    fn read<T>(reader: fn(&HeaderMap, SystemTime) -> T, headers: &[(&str, &str)]) -> T {
        let parse = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_799_999_900);
        reader(&headers.iter().map(parse).collect(), now)
    }

    #[test]
    fn the_most_exact_wait_is_taken() {
        for (headers, millis) in [
            (&[("retry-after-ms", "1500"), ("retry-after", "2")][..], Some(1_500)),
            (&[("retry-after-ms", "soon"), ("retry-after", "2")], Some(2_000)),
            (&[("retry-after", "1.5"), ("ratelimit-reset", "103")], Some(1_500)),
            (&[("retry-after", "Fri, 15 Jan 2027 08:00:20 GMT")], Some(120_000)),
            (&[("retry-after", "Fri, 15 Jan 2027 08:00:20 GMT"), DATE], Some(20_000)),
            (&[("ratelimit-reset", "7"), DATE], Some(7_000)),
            (&[("x-ratelimit-reset", "0.25")], Some(250)),
            (&[("ratelimit-reset", "1800000003")], Some(103_000)),
            (&[("ratelimit-reset", "1800000003"), DATE], Some(3_000)),
            (&[("ratelimit-reset", "1800000003500"), DATE], Some(3_500)),
            (&[("ratelimit-reset", "1799999999"), DATE], Some(0)),
            (&[("ratelimit-reset", "1e30"), ("retry-after", "-1")], None),
            (&[("retry-after-ms", "inf"), ("retry-after", "NaN")], None),
        ] {
            assert_eq!(
                read(retry_after, headers),
                millis.map(Duration::from_millis),
                "{headers:?}"
            );
        }
    }

    #[test]
    fn a_limit_is_read_in_each_of_its_spellings() {
        let (limit, left) = (("ratelimit-limit", "50"), ("ratelimit-remaining", "7"));
        let policy = ("ratelimit-policy", r#"size;q=50;qu="content-bytes", "a;b";q=50;w=60"#);
        let old = [("x-ratelimit-limit", "50, 50;w=9"), ("x-ratelimit-remaining", "7")];
        for (headers, seconds) in [
            (&[limit, left, ("ratelimit-reset", "1800000003"), DATE][..], Some(4)),
            (&[limit, left, ("ratelimit-reset", "3")], Some(3)),
            (&[left, ("ratelimit-policy", "50; w=60, 900;w=3600")], Some(60)),
            (&[old[0], old[1], ("x-ratelimit-reset", "3")], Some(3)),
            (&[("ratelimit", "limit=50, remaining=7, reset=3")], Some(3)),
            (&[("ratelimit", r#""a;b"; r=7; t=3"#), policy], Some(3)),
            (&[("ratelimit", "day;r=8;t=9"), ("ratelimit", r#""a;b";a=7"#), policy], Some(60)),
            (&[("ratelimit", "size;r=7;t=3"), policy], None),
            (&[limit, left], None),
            (&[limit, left, ("ratelimit-reset", "90000")], None),
            (&[limit, ("ratelimit-remaining", "some"), ("ratelimit-reset", "3")], None),
        ] {
            let told = read(rate_limits, headers).into_iter().next();
            assert_eq!(
                told.map(|told| (told.limit, told.remaining, told.reset_in)),
                seconds.map(|seconds: u64| (Some(50), 7, seconds * 1_000_000)),
                "{headers:?}"
            );
        }
    }
}
