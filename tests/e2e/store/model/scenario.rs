//! Random things to do under a random config.

use didbot_serve::write_meter::{Call, Outcome};
use proptest::{
    option, prelude::*, prop_oneof, sample::select, strategy::ValueTree, test_runner::TestRunner,
};

use super::rules::{FOLLOW, Rules, rules};

/// The last is exempt.
pub const ACCOUNTS: [&str; 3] = ["alice", "bob", "exempt"];
pub const EXEMPT: usize = 2;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub rules: Rules,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// A call. If it is refused, `retry` sends it again so many milliseconds before its wait is up.
    Charge {
        attempt: Attempt,
        retry: Option<u64>,
    },
    Advance {
        micros: u64,
    },
    /// These pick among the permits that are held.
    Refund(usize),
    /// With the ops and the bytes, if they are named.
    Settle(usize, [Option<u64>; 2], Option<Outcome>),
    /// With no outcome, the permit is dropped.
    Finish(usize, Option<Outcome>),
    /// These pick an account. This also picks among the figures of each limit.
    SwitchPlan(usize, usize),
    Reset(usize),
    /// Other accounts call, so that idle entries are dropped.
    Bystanders,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub account: usize,
    pub route: &'static str,
    pub cost: [u64; 2],
    pub follows: u64,
    pub channel: Option<u8>,
    pub line: Option<u8>,
}

impl Attempt {
    pub fn call(&self) -> Call {
        let call = Call::new(self.route).with_ops(self.cost[0] as u32).with_bytes(self.cost[1]);
        let call = call.with_collection(FOLLOW, self.follows as u32);
        let scopes = [("channel", self.channel), ("line", self.line)].into_iter();
        let scopes = scopes.filter_map(|(name, value)| Some((name, [value?])));
        scopes.fold(call, |call, (name, value)| call.with_scope(name, value))
    }
}

/// The same scenarios on every run, with figures of up to `max_ops` and `max_bytes`.
pub fn scenarios(count: usize, max_ops: u64, max_bytes: u64) -> Vec<Scenario> {
    let mut runner = TestRunner::deterministic();
    // Half of them never settle, reset or change a plan, so that the plain bound applies.
    let strategy = (rules(max_ops, max_bytes), any::<bool>()).prop_flat_map(|(rules, is_plain)| {
        let steps = prop::collection::vec(step(&rules), 1..80).prop_map(move |mut steps| {
            let is_rare = |step: &Step| {
                matches!(step, Step::Settle(..) | Step::SwitchPlan(..) | Step::Reset(_))
            };
            steps.retain(|step| !(is_plain && is_rare(step)));
            steps
        });
        (Just(rules), steps).prop_map(|(rules, steps)| Scenario { rules, steps })
    });
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

fn step(rules: &Rules) -> impl Strategy<Value = Step> + use<> {
    let cost = [0, 1].map(|at| {
        let burst = rules.limits[at].figures[0].size();
        prop_oneof![4 => 0..=1_u64, 2 => 0..=burst.min(6), 1 => 0..=burst, 1 => Just(burst)]
    });
    let account = || prop_oneof![8 => Just(0), 2 => Just(1), 1 => Just(EXEMPT)];
    let scopes = (option::weighted(0.8, 0..3_u8), option::of(0..3_u8));
    let attempt = (account(), select(vec!["send", "edit", "putRecord"]), cost, 0..4_u64, scopes)
        .prop_map(|(account, route, cost, follows, (channel, line))| Attempt {
            account,
            route,
            cost,
            follows: follows.min(cost[0]),
            channel,
            line,
        });
    let micros =
        prop_oneof![0..2_000_u64, 0..1_500_000_u64, 0..20_000_000_u64, 0..8_000_000_000_u64];
    let spent = || option::of(prop_oneof![6 => 0..3_u64, 6 => 0..30_u64, 1 => Just(1 << 44)]);
    let outcome = || option::of(select(vec![Outcome::Success, Outcome::Failure]));
    prop_oneof![
        24 => (attempt, option::of(0..=1_u64)).prop_map(|(attempt, retry)| Step::Charge { attempt, retry }),
        6 => micros.prop_map(|micros| Step::Advance { micros }),
        7 => (0..8_usize).prop_map(Step::Refund),
        5 => (0..8_usize, [spent(), spent()], outcome()).prop_map(|(pick, spent, outcome)| Step::Settle(pick, spent, outcome)),
        4 => (0..8_usize, outcome()).prop_map(|(pick, outcome)| Step::Finish(pick, outcome)),
        3 => (account(), 0..3_usize).prop_map(|(account, plan)| Step::SwitchPlan(account, plan)),
        1 => account().prop_map(Step::Reset),
        1 => Just(Step::Bystanders),
    ]
}
