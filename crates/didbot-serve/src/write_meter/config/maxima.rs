//! The largest figures that a named limit may have.
//!
//! The shared store counts in doubles, which are exact below 2^53. These bounds keep every sum below
//! that. They hold in memory too, so that a host can add a store without changing its budget.

use didbot_budget::{DAY, Figures, Findings, Limit, Micros, Rate, Unit};

use crate::write_meter::config::{
    allowance::Allowance,
    settings::{Owner, Settings},
};

const YEAR: Micros = 36_525 * DAY / 100;
pub(crate) const CENTURY: Micros = 100 * YEAR;
/// An hourly rate is counted by the day, which multiplies it by 24.
const MAX_REFILL: u64 = 1 << 47;
const MAX_CAPACITY: u64 = 1 << 52;
const MAX_SHARED_BURST: u64 = 1 << 40;

pub(crate) fn check(settings: &Settings, has_store: bool, findings: &mut Findings) {
    for_each_allowance(settings, findings, |owner, own, inherited, findings| {
        for (index, limit) in settings.rules.limits().iter().enumerate() {
            if inherited.is_some_and(|it| it.named[index] == own.named[index]) {
                continue;
            }
            let fault = match own.named[index] {
                Figures::Bucket(rate) => bucket_fault(rate, limit),
                Figures::Window { limit: amount, period } => {
                    // Released configs may give a window of calls in memory any period.
                    let is_bounded = has_store || limit.unit != Unit::Calls;
                    let message = "the most that passes is 100 years";
                    // Only the defaults have a period to set.
                    let too_long = is_bounded && owner.is_none() && period > CENTURY;
                    at_most("limit", amount, MAX_CAPACITY)
                        .or(too_long.then(|| ("period", message.into())))
                }
            };
            if let Some((part, message)) = fault {
                let owner = owner.map(|it| format!("{it}.")).unwrap_or_default();
                findings.add(format_args!("{owner}{}.{part}", limit.key()), message);
            }
        }
    });
}

/// Runs `check` on every allowance that an account can have, with its owner's key and the allowance
/// that it inherits from. An account's own keys are tried on each plan that the host may name.
pub(crate) fn for_each_allowance(
    settings: &Settings,
    findings: &mut Findings,
    check: impl Fn(Option<&str>, &Allowance, Option<&Allowance>, &mut Findings),
) {
    for Owner { key, allowance, inherited } in settings.owners() {
        check(key.as_deref(), allowance, inherited, findings);
    }
    if !findings.0.is_empty() {
        return;
    }
    for (account, own_keys) in &settings.own_keys {
        let (key, found_before) = (format!("accounts.{account:?}"), findings.0.len());
        for (name, plan) in &settings.plans {
            check(Some(&key), &plan.with(own_keys), Some(plan), findings);
            if let Some(found @ [_, ..]) = findings.0.get_mut(found_before..) {
                found.iter_mut().for_each(|it| it.message += &format!(" (on the plan {name})"));
                break;
            }
        }
    }
}

type Fault = Option<(&'static str, String)>;

fn bucket_fault(rate: Rate, limit: &Limit) -> Fault {
    let per = if rate.period == DAY { "per_day" } else { "per_hour" };
    let (max_burst, max_fill, in_words) = match limit.is_shared {
        true => (MAX_SHARED_BURST, YEAR, "a year"),
        false => (MAX_CAPACITY, CENTURY, "100 years"),
    };
    let least = rate.scaled(rate.burst).div_ceil(max_fill.into());
    // A refill of 0 has its own finding.
    let too_slow = (1..least).contains(&rate.refill.into()).then(|| {
        let refill = rate.refill;
        format!("{refill} takes over {in_words} to fill the burst; the least value that passes is {least}")
    });
    at_most(per, rate.refill, MAX_REFILL)
        .or(at_most("burst", rate.burst, max_burst))
        .or(too_slow.map(|message| (per, message)))
}

fn at_most(part: &'static str, value: u64, max: u64) -> Fault {
    let message = || format!("{value} cannot be counted exactly; the most that passes is {max}");
    (value > max).then(|| (part, message()))
}
