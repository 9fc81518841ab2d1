//! Times: text such as `"5m"`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

// Within these no time comes near 2^63 seconds, past which an `Instant` or humantime may panic.
const MAX_BYTES: usize = 64;
const MAX_DIGITS: usize = 10;

/// A span of time, and whether it was written with the unit `M`.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration, bool);

impl Time {
    pub(crate) const fn new(time: Duration) -> Self {
        Self(time, false)
    }

    pub(crate) fn has_capital_m(self) -> bool {
        self.1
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
        let mut numbers = text.split(|it: char| it.is_alphabetic());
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
