//! Reads what a response tells of the server's limits.

use std::time::{Duration, SystemTime};

use http::HeaderMap;

use crate::{driver::micros, schedule::RateLimit};

/// A reset from here on is Unix time in seconds (September 2001). One below is seconds from now.
const UNIX_SECONDS: Duration = Duration::from_secs(1_000_000_000);
/// A reset from here on is Unix time in milliseconds.
const UNIX_MILLIS: Duration = Duration::from_secs(1_000_000_000_000);

/// The limit that a refusal names.
pub(super) fn limit_name(headers: &HeaderMap) -> Option<&str> {
    text(headers, "ratelimit-name")
}

/// The most exact wait that a refusal tells. `now` is used only if it has no `Date`.
pub(super) fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let number = |name| seconds(text(headers, name)?);
    let retry_date =
        || date(headers, "retry-after")?.duration_since(server_time(headers, now)).ok();
    number("retry-after-ms")
        .map(|millis| millis / 1_000)
        .or_else(|| number("retry-after"))
        .or_else(retry_date)
        .or_else(|| reset_in(headers, now, Duration::ZERO))
}

/// The limit that the `RateLimit-*` or `X-RateLimit-*` headers tell.
pub(super) fn rate_limit(headers: &HeaderMap, now: SystemTime) -> Option<RateLimit> {
    let policy = field(headers, "policy").and_then(|it| it.split(',').next());
    let period = || seconds(policy?.split(';').find_map(|it| it.trim().strip_prefix("w="))?);
    let leading_number = |text: &str| text.split([',', ';']).next()?.trim().parse().ok();
    // A stock PDS rounds its reset down to a second, so the window may end up to one later.
    let reset_in = reset_in(headers, now, Duration::from_secs(1)).or_else(period)?;
    Some(RateLimit {
        limit: leading_number(field(headers, "limit").or(policy)?)?,
        remaining: leading_number(field(headers, "remaining")?)?,
        reset_in: micros(reset_in),
    })
}

/// The time until the reset. One that is told as a Unix time is lengthened by `slack`.
fn reset_in(headers: &HeaderMap, now: SystemTime, slack: Duration) -> Option<Duration> {
    let reset = seconds(field(headers, "reset")?)?;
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

fn field<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    ["", "x-"].iter().find_map(|prefix| text(headers, &format!("{prefix}ratelimit-{name}")))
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
        let old = [("x-ratelimit-limit", "50, 50;w=9"), ("x-ratelimit-remaining", "7")];
        for (headers, seconds) in [
            (&[limit, left, ("ratelimit-reset", "1800000003"), DATE][..], Some(4)),
            (&[limit, left, ("ratelimit-reset", "3")], Some(3)),
            (&[left, ("ratelimit-policy", "50; w=60, 900;w=3600")], Some(60)),
            (&[old[0], old[1], ("x-ratelimit-reset", "3")], Some(3)),
            (&[limit, left], None),
            (&[limit, ("ratelimit-remaining", "some"), ("ratelimit-reset", "3")], None),
        ] {
            let told = |it: u64| RateLimit { limit: 50, remaining: 7, reset_in: it * 1_000_000 };
            assert_eq!(read(rate_limit, headers), seconds.map(told), "{headers:?}");
        }
    }
}
