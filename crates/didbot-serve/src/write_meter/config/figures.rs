//! The figures that a plan or an account sets, and the bounds that all figures must keep.
//!
//! The shared store counts in doubles, which are exact below 2^53. These bounds keep every sum below
//! that. For named limits they hold in memory too, so that a host can add a store without changing
//! its budget.

use std::sync::Arc;

use bytesize::ByteSize;
use didbot_budget::{
    BYTES, Change, DAY, Figures, Findings, HOUR, Limit, Micros, NAMED, OPS, Owner, Policy, Rate,
    Route, Unit,
};

use super::{limits::PlanSection, value::Size};

const YEAR: Micros = 36_525 * DAY / 100;
const CENTURY: Micros = 100 * YEAR;

/// The largest figures of one limit.
struct Bounds {
    refill: u64,
    capacity: u64,
    time_to_recover: (Micros, &'static str),
}

impl Bounds {
    fn of(limit: &Limit) -> Self {
        let century = (CENTURY, "100 years");
        // A named bucket's hourly rate is counted by the day, which multiplies it by 24.
        match limit.is_shared {
            _ if limit.index < NAMED => {
                Self { refill: 1 << 52, capacity: u64::MAX, time_to_recover: century }
            }
            false => Self { refill: 1 << 47, capacity: 1 << 52, time_to_recover: century },
            true => Self { refill: 1 << 47, capacity: 1 << 40, time_to_recover: (YEAR, "a year") },
        }
    }

    /// The figure that is out of bounds, and how to mend it.
    fn fault(&self, figures: Figures) -> Option<(&'static str, String)> {
        let at_most = |figure, value: u64, max| {
            let message =
                format!("{value} cannot be counted exactly; the most that passes is {max}");
            (value > max).then_some((figure, message))
        };
        let too_large = at_most(figures.capacity_key(), figures.capacity(), self.capacity);
        let (longest, in_words) = self.time_to_recover;
        let Figures::Bucket(rate @ Rate { refill, .. }) = figures else {
            let message = format!("the most that passes is {in_words}");
            return too_large
                .or((figures.time_to_recover() > longest).then_some(("period", message)));
        };
        let least = rate.scaled(rate.burst).div_ceil(longest.into());
        let message = format!(
            "{refill} takes over {in_words} to fill the burst; the least value that passes is {least}"
        );
        let too_slow = (u128::from(refill) < least).then_some((figures.refill_key(), message));
        at_most(figures.refill_key(), refill, self.refill).or(too_large).or(too_slow)
    }
}

/// The nearest figures within the bounds that allow no more than `figures`, for those that come
/// from the host's code, where nobody is there to read an error. A refill of 0 closes the limit.
pub(crate) fn clamp(limit: &Limit, figures: Figures) -> Figures {
    let bounds = Bounds::of(limit);
    let capacity = figures.capacity().min(bounds.capacity);
    match figures {
        Figures::Window { period, .. } => Figures::Window { limit: capacity, period },
        Figures::Bucket(rate) => {
            let rate = Rate { refill: rate.refill.min(bounds.refill), ..rate };
            let fills = rate.refilled(bounds.time_to_recover.0) / u128::from(rate.period);
            let burst = capacity.min(fills.try_into().unwrap_or(u64::MAX));
            Figures::Bucket(Rate { refill: rate.refill.max(1), burst, ..rate })
        }
    }
}

/// What the section whose key is `owner` changes of `limits`. What is wrong with it is left out,
/// and added to `findings`.
pub(crate) fn changes(
    owner: &str,
    section: &PlanSection,
    limits: &[Arc<Limit>],
    findings: &mut Findings,
) -> Vec<Change> {
    let hourly = |limit, refill: Option<u64>, capacity| Change {
        limit,
        capacity,
        refill: refill.zip(Some(HOUR)),
    };
    let mut changes = vec![
        hourly(OPS, section.ops_per_hour.map(u64::from), section.ops_burst.map(u64::from)),
        hourly(BYTES, section.bytes_per_hour, section.bytes_burst),
    ];
    let figure = |limit: &Limit, figure, size: Option<Size>, findings: &mut Findings| {
        Some(amount(|| limit.figure_key(Some(owner), figure), size?, limit.unit, findings))
    };
    for (name, bucket) in &section.buckets {
        let Some(limit) = find(owner, "buckets", name, limits, findings) else { continue };
        if bucket.per_hour.is_some() && bucket.per_day.is_some() {
            let key = format_args!("{owner}.{}", limit.key());
            findings.add(key, "set at most one of `per_hour` and `per_day`");
        }
        let hourly = figure(limit, "per_hour", bucket.per_hour, findings).zip(Some(HOUR));
        let daily = figure(limit, "per_day", bucket.per_day, findings).zip(Some(DAY));
        let capacity = figure(limit, "burst", bucket.burst, findings);
        changes.push(Change { limit: limit.index, capacity, refill: hourly.or(daily) });
    }
    for (name, window) in &section.windows {
        let Some(limit) = find(owner, "windows", name, limits, findings) else { continue };
        let capacity = figure(limit, "limit", window.limit, findings);
        changes.push(Change { limit: limit.index, capacity, refill: None });
    }
    changes.retain(|change| change.capacity.is_some() || change.refill.is_some());
    changes
}

/// The limit that `owner` changes as `table.name`.
fn find<'a>(
    owner: &str,
    table: &str,
    name: &str,
    limits: &'a [Arc<Limit>],
    findings: &mut Findings,
) -> Option<&'a Limit> {
    let section = format_args!("{table}.{}", name.escape_debug());
    let fault = match limits[NAMED..].iter().find(|limit| *limit.name == *name) {
        None => format!("there is no such limit to change; declare [{section}], or remove this"),
        Some(limit) if limit.figures.rate().is_some() != (table == "buckets") => {
            format!("write it as {}", limit.key())
        }
        Some(limit) if limit.is_shared => format!(
            "a shared bucket is the same for all; remove this, and set its figures in [{section}]"
        ),
        Some(limit) => return Some(limit),
    };
    findings.add(format_args!("{owner}.{section}"), fault);
    None
}

/// A figure of a limit that counts `unit`.
pub(super) fn amount(
    key: impl FnOnce() -> String,
    size: Size,
    unit: Unit,
    findings: &mut Findings,
) -> u64 {
    if size.is_text && unit != Unit::Bytes {
        let fix = r#"write a number without quotes, or give the limit unit = "bytes""#;
        let message = format_args!("text is read as a size, but this limit counts {unit}; {fix}");
        findings.add(key(), message);
    }
    size.value
}

/// Checks the figures of the defaults, of each plan and of each account.
pub(super) fn check(policy: &Policy, has_store: bool, findings: &mut Findings) {
    let (plans, limits) = (policy.plans(), policy.limits());
    check_defaults(policy, findings);
    plans.owners().for_each(|owner| check_owner(&owner, limits, has_store, findings));
    if !findings.0.is_empty() {
        return;
    }
    // The host's code may put an account with figures of its own on any plan.
    for (account, own) in &plans.accounts {
        for (name, inherited) in &plans.named {
            let (key, found_before) = (Some(format!("accounts.{account:?}")), findings.0.len());
            let plan = &plans.resolve(Some(own), Some(name), &[]);
            check_owner(
                &Owner { key, plan, inherited: Some(inherited) },
                limits,
                has_store,
                findings,
            );
            if let Some(found @ [_, ..]) = findings.0.get_mut(found_before..) {
                let place = format!(" (on the plan {name})");
                found.iter_mut().for_each(|finding| finding.message += &place);
                break;
            }
        }
    }
}

fn check_owner(owner: &Owner<'_>, limits: &[Arc<Limit>], has_store: bool, findings: &mut Findings) {
    for (limit, figures) in owner.own_figures(limits) {
        let fault = match figures {
            // The policy's own checks report this of the defaults.
            Figures::Bucket(Rate { refill: 0, .. }) => {
                let fix = "a burst of 0 closes it; the least value that passes is 1";
                let message = format!("0 would never refill the bucket, and {fix}");
                (limit.figures.sustained().0 > 0).then_some((figures.refill_key(), message))
            }
            _ if limit.index < NAMED && !has_store => None,
            _ => Bounds::of(limit).fault(figures),
        };
        if let Some((figure, message)) = fault {
            findings.add(limit.figure_key(owner.key.as_deref(), figure), message);
        }
    }
}

/// No limit is closed by default, and the two bursts hold the largest call of any route.
fn check_defaults(policy: &Policy, findings: &mut Findings) {
    for limit in policy.limits().iter().filter(|limit| !limit.is_shared) {
        let (key, capacity) =
            (limit.figure_key(None, limit.figures.capacity_key()), limit.figures.capacity());
        // Of equals the first is named, as the later ones may only have inherited from it.
        let routes = policy.named_routes().iter().rev().filter(|_| limit.index < NAMED);
        let largest = routes.max_by_key(|route| *route.amounts(limit).end());
        match largest.map(|route| (route, *route.amounts(limit).end())) {
            Some((route, least)) if capacity < least => {
                let (source, advice) = source_of_largest(policy, route, limit.unit);
                let [capacity, least] = [capacity, least].map(|amount| show(limit.unit, amount));
                let message = format_args!(
                    "{capacity} is below {source}, so no wait would admit such a request; \
                     the least value that passes is {least}{advice}"
                );
                findings.add(key, message);
            }
            _ => findings.not_zero(key, Some(capacity)),
        }
    }
}

/// The key that sets the largest call of `route`, and another way out than a larger burst.
fn source_of_largest(policy: &Policy, route: &Route, unit: Unit) -> (String, &'static str) {
    const SMALL: &str = ". An app that serves no AT Protocol methods can have a smaller burst: \
                         give its Config meter.builtin_routes = false";
    let is_built_in = route.index < policy.named_routes().len() - policy.declared_routes().len();
    let name = &*route.name;
    match (is_built_in, unit) {
        (true, Unit::Bytes) if name == "uploadBlob" => ("limits.max_blob_bytes".into(), SMALL),
        (true, Unit::Bytes) => ("limits.max_body_bytes".into(), SMALL),
        (true, _) => ("limits.max_batch_writes".into(), SMALL),
        (false, Unit::Bytes) => (format!("routes.{name}.max_bytes"), ""),
        (false, _) if route.batch.is_some() => {
            (format!("routes.{name}.ops times its max_batch_writes"), "")
        }
        (false, _) => (format!("routes.{name}.ops"), ""),
    }
}

pub(super) fn show(unit: Unit, amount: u64) -> String {
    match unit {
        Unit::Bytes => format!("{amount} ({})", ByteSize(amount)),
        Unit::Ops | Unit::Calls => amount.to_string(),
    }
}
