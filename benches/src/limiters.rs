//! The meter and its peer, set up so that they admit every call and keep every entry.

use std::{
    num::NonZeroU32,
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use didbot_serve::write_meter::{Account, Call, Config, ManualClock, WriteMeter};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};

use crate::harness::nanos;

const OPS_PER_HOUR: NonZeroU32 = NonZeroU32::new(1).unwrap();
const OPS_BURST: NonZeroU32 = NonZeroU32::new(5_000_000).unwrap();
const BYTES_PER_HOUR: NonZeroU32 = NonZeroU32::new(36_000).unwrap();
const RECORD_BYTES: NonZeroU32 = NonZeroU32::new(300).unwrap();

pub trait Limiter: Sync {
    fn new() -> Self;

    /// Decides on one write, starting from its account's text. Panics if it is refused.
    #[expect(clippy::ptr_arg, reason = "governor looks up by its own key type")]
    fn admit(&self, account: &String);
}

pub fn config(more: &str) -> Config {
    let writes = format!(
        "writes = {{ ops_per_hour = {OPS_PER_HOUR}, ops_burst = {OPS_BURST}, \
         bytes_per_hour = {BYTES_PER_HOUR}, bytes_burst = {} }}\n",
        u32::MAX
    );
    (writes + more).parse().expect("a well-formed config")
}

pub fn meter(more: &str) -> WriteMeter {
    WriteMeter::new(&config(more)).expect("a config that passes")
}

/// Polls the future where it lies, as `.await` does. Panics if the call is refused.
#[inline]
pub fn charge(meter: &WriteMeter, account: &str, call: &Call) {
    let account: Account = account.parse().expect("an account");
    let mut context = Context::from_waker(Waker::noop());
    assert!(matches!(pin!(meter.charge(&account, call)).poll(&mut context), Poll::Ready(Ok(_))));
}

impl Limiter for WriteMeter {
    fn new() -> Self {
        meter("")
    }

    fn admit(&self, account: &String) {
        charge(self, account, &Call::new("createRecord").with_bytes(RECORD_BYTES.get().into()));
    }
}

/// One keyed limiter for ops and one for bytes: what it takes to do the meter's job.
pub struct TwoGovernors(pub [DefaultKeyedRateLimiter<String>; 2]);

impl Limiter for TwoGovernors {
    fn new() -> Self {
        let ops = Quota::per_hour(OPS_PER_HOUR).allow_burst(OPS_BURST);
        let bytes = Quota::per_hour(BYTES_PER_HOUR).allow_burst(NonZeroU32::MAX);
        Self([ops, bytes].map(RateLimiter::keyed))
    }

    fn admit(&self, account: &String) {
        let [ops, bytes] = &self.0;
        assert!(ops.check_key(account).is_ok());
        assert!(matches!(bytes.check_key_n(account, RECORD_BYTES), Ok(Ok(()))));
    }
}

/// A `did:plc` of the real length.
pub fn did(number: usize) -> String {
    format!("did:plc:{:024x}", number as u128 * 0x9e37_79b9_7f4a_7c15)
}

/// `length` accounts out of the first `accounts`, in an order unlike that in which they came.
pub fn traffic(accounts: usize, length: usize) -> Vec<String> {
    (0..length).map(|n| did(n * 618_041 % accounts)).collect()
}

/// A limiter that knows so many accounts.
pub fn filled<L: Limiter>(accounts: usize) -> L {
    let limiter = L::new();
    (0..accounts).for_each(|n| limiter.admit(&did(n)));
    limiter
}

/// The longest of the calls for `accounts`, in nanoseconds.
pub fn longest(accounts: &[String], call: impl Fn(&String)) -> f64 {
    accounts.iter().map(|account| nanos(|| call(account))).fold(0.0, f64::max)
}

/// Fills a meter, and lets all but 1% go idle. Gives the meter as it is then, and its longest call.
pub fn grow_and_shrink(accounts: &[String]) -> (WriteMeter, f64) {
    let clock = ManualClock::new();
    let meter = WriteMeter::builder(&config("")).clock(clock.clone()).build().expect("a meter");
    let growing = longest(accounts, |account| meter.admit(account));
    clock.advance(Duration::from_secs(86_400));
    let active = accounts.len() / 100;
    let shrinking = longest(&accounts[..active], |account| meter.admit(account));
    assert_eq!(meter.accounts_tracked(), active);
    (meter, growing.max(shrinking))
}

pub const SHARED: &str =
    "buckets.host = { shared = true, per_hour = 200_000, burst = 1_000_000_000 }\n";

pub fn windows(period: &str) -> String {
    let window = |scope| {
        format!(
            "windows.{scope} = {{ limit = 99_999, period = '{period}', scope = '{scope}', routes = ['send'] }}\n"
        )
    };
    format!("routes.send.ops = 0\n{}{}", window("server"), window("channel"))
}

pub fn send(channel: usize) -> Call {
    Call::new("send").with_scope("server", "1").with_scope("channel", channel.to_le_bytes())
}
