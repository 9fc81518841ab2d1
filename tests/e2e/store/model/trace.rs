//! A meter and the model, which are given the same steps.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    time::Duration,
};

use didbot_serve::write_meter::{
    Account, Call, ManualClock, Permit, RefusalKind, Spent, WriteMeter, config::PlanSection,
};

use super::{
    rules::Rules,
    scenario::{ACCOUNTS, Attempt, Step},
    slow::{Model, Refused},
};
use crate::harness::app::{account, meter, ms};

/// Keeps the clock far from its end.
const LONGEST_RETRY: Duration = Duration::from_secs(86_400 * 365);

pub struct Trace {
    pub meter: WriteMeter,
    pub clock: ManualClock,
    pub model: Model,
    figures_from_code: PlanSection,
    /// Each permit with its call's number in the model.
    held: Vec<(Permit, usize)>,
    pub refused_by: BTreeSet<String>,
}

impl Trace {
    pub fn new(rules: &Rules, more_config: &str) -> Self {
        let (meter, clock) = meter(&(rules.toml() + more_config));
        let (model, figures_from_code) = (Model::new(rules), rules.figures_from_code());
        Self {
            meter,
            clock,
            model,
            figures_from_code,
            held: Vec::new(),
            refused_by: BTreeSet::new(),
        }
    }

    pub async fn assert_budgets(&mut self, context: &impl Debug) {
        for account in 0..ACCOUNTS.len() {
            let budget = self.meter.budget(&self.account(account)).await;
            let built_in = [("ops", budget.ops()), ("bytes", budget.bytes())].into_iter();
            let built_in = built_in.filter_map(|(name, bucket)| Some((name, bucket?.remaining()?)));
            let named =
                budget.named_limits().filter_map(|limit| Some((limit.name(), limit.remaining()?)));
            let (told, now) = (BTreeMap::from_iter(built_in.chain(named)), self.now());
            assert_eq!(told, self.model.remaining(account, now), "{context:?}");
        }
    }

    pub fn now(&self) -> u64 {
        self.clock.elapsed().as_micros() as u64
    }

    fn account(&self, index: usize) -> Account {
        let account = account(ACCOUNTS[index]);
        match self.model.plans[index] {
            0 => account,
            1 => account.with_plan("other"),
            _ => account.with_plan("other").with_limits(self.figures_from_code.clone()),
        }
    }

    /// The error is the wait, or `None` if a limit whose wait is only a hint had a part in it.
    async fn charge(&mut self, attempt: &Attempt) -> Result<(), Option<Duration>> {
        let now = self.now();
        let real = self.meter.charge(&self.account(attempt.account), &attempt.call()).await;
        match (real, self.model.charge(attempt, now)) {
            (Ok(permit), Ok(number)) => self.held.push((permit, number)),
            (Err(refusal), Err(Refused::Never { limit, is_closed })) => {
                assert_eq!(refusal.kind() == RefusalKind::Forbidden, is_closed, "{refusal}");
                self.refused_by.extend(is_closed.then(|| "closed".into()));
                assert_eq!((refusal.limit(), refusal.wait()), (Some(limit), None));
                return Err(None);
            }
            (Err(refusal), Err(Refused::Later(waits))) => {
                let longest = waits.iter().map(|(_, wait)| *wait).max().unwrap();
                assert_eq!(
                    refusal.wait(),
                    Some(ms(longest.div_ceil(1_000))),
                    "{refusal} {waits:?}"
                );
                assert!(
                    waits.contains(&(refusal.limit().unwrap(), longest)),
                    "{refusal} {waits:?}"
                );
                self.refused_by.insert(refusal.limit().unwrap().into());
                let is_hint =
                    waits.iter().any(|(limit, _)| ["in_flight", "scopes"].contains(limit));
                return Err(refusal.wait().filter(|_| !is_hint));
            }
            (real, model) => panic!("the meter says {real:?}, and the model {model:?}"),
        }
        Ok(())
    }

    pub async fn step(&mut self, step: &Step) {
        match *step {
            Step::Charge { ref attempt, retry } => {
                if let (Err(Some(wait)), Some(early)) = (self.charge(attempt).await, retry)
                    && wait < LONGEST_RETRY
                {
                    self.clock.advance(wait - ms(early));
                    match self.charge(attempt).await {
                        Ok(()) => assert_eq!(early, 0, "admitted before its wait was up"),
                        Err(again) => {
                            assert!(early > 0 || again.is_none(), "refused after its wait")
                        }
                    }
                }
            }
            Step::Advance { micros } => self.clock.advance(Duration::from_micros(micros)),
            Step::Refund(pick) | Step::Settle(pick, ..) | Step::Finish(pick, _) => {
                let Some(pick) = pick.checked_rem(self.held.len()) else { return };
                let ((permit, number), now) =
                    (self.held.remove(self.held.len() - 1 - pick), self.now());
                match *step {
                    Step::Refund(_) => {
                        permit.refund().await;
                        self.model.settle(number, None, None, now);
                    }
                    Step::Settle(_, spent @ [ops, bytes], outcome) => {
                        let ops = Spent::ops(ops.map_or(-1, i128::from));
                        let both = bytes.map_or(ops, |bytes| ops.with_bytes(bytes));
                        permit
                            .settle(outcome.map_or(both, |outcome| both.with_outcome(outcome)))
                            .await;
                        self.model.settle(number, Some(spent), outcome, now);
                    }
                    Step::Finish(_, Some(outcome)) => {
                        permit.finish(outcome).await;
                        self.model.settle(number, Some([None; 2]), Some(outcome), now);
                    }
                    _ => self.model.finish(number),
                }
            }
            Step::SwitchPlan(account, plan) => self.model.plans[account] = plan,
            Step::Reset(account) => {
                assert!(self.meter.reset(&self.account(account)).await);
                self.model.reset(account);
            }
            Step::Bystanders => {
                for n in 0..130 {
                    let call = Call::new("other").with_ops(0);
                    drop(self.meter.charge(&account(&n.to_string()), &call).await);
                }
            }
        }
    }
}
