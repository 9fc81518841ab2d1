//! Limits and refusals, in words that need no manual.

use didbot_budget::{DAY, Figures, HOUR, Limit};
use maud::{Markup, html};

use crate::{figures::duration, limits::amount};

pub(super) const OPS: &str =
    "An op is one record that is created, changed or deleted, or one upload. A batch has several.";

/// How a limit comes back, such as `3,600 an hour`.
pub(super) fn refill(limit: &Limit, figures: Figures) -> String {
    match figures {
        _ if figures.capacity() == 0 => "never".into(),
        Figures::Bucket(rate) => {
            let period = match rate.period {
                DAY => "a day",
                HOUR => "an hour",
                _ => "a second",
            };
            format!("{} {period}", amount(limit.unit, rate.refill))
        }
        Figures::Window { period, .. } => format!("after {}", duration(period)),
    }
}

/// A limit's name, with what sets it apart.
pub(super) fn limit_name(limit: &Limit) -> Markup {
    html! {
        (limit.name)
        @if limit.is_shared { small { "shared by all accounts" } }
        @if let Some(scope) = &limit.scope { small { "for each " (scope) } }
    }
}

/// A refusal's reason is a limit's name, or else the name of an error.
pub(super) fn reason(reason: &str) -> &str {
    match reason {
        "Forbidden" => "blocked",
        "PayloadTooLarge" => "too large",
        "InvalidRequest" => "invalid",
        "RequestTimeout" => "too slow",
        "UnsupportedMediaType" => "bad encoding",
        "ServiceUnavailable" => "proxy unavailable",
        limit => limit,
    }
}
