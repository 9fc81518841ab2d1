//! An account's figures: the defaults, changed by its plan and then by its own keys.

use std::sync::Arc;

use bytesize::MIB;
use didbot_budget::{DAY, Figures, Findings, HOUR, Limit, Micros, Rate, Rules};

use crate::write_meter::config::{sections::PlanSection, size::Size, spec, writes::WritesSection};

/// All of an account's figures.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Allowance {
    /// The bucket of write ops.
    pub ops: Rate,
    /// The bucket of request bytes.
    pub bytes: Rate,
    /// The plan that it is on, if that plan exists.
    pub plan: Option<Arc<str>>,
    /// The figures of each of `Rules::limits`.
    pub named: Arc<[Figures]>,
}

impl Allowance {
    /// The figures of an account with no plan and no keys of its own.
    pub(crate) fn new(writes: &WritesSection, rules: &Rules) -> Self {
        let built_in = Self {
            ops: Rate::per_hour(3_600, 1_000),
            bytes: Rate::per_hour(64 * MIB, 8 * MIB),
            plan: None,
            named: rules.limits().iter().map(|limit| limit.figures).collect(),
        };
        built_in.with(&Overrides { writes: writes.clone(), named: Vec::new() })
    }

    /// The four figures of `[writes]`, in the order of its keys.
    pub(crate) fn writes(&self) -> [u64; 4] {
        [self.ops.refill, self.ops.burst, self.bytes.refill, self.bytes.burst]
    }

    /// This allowance, changed by the keys that are set.
    pub(crate) fn with(&self, Overrides { writes, named }: &Overrides) -> Self {
        let mut own = self.clone();
        own.ops.refill = writes.ops_per_hour.map_or(self.ops.refill, u64::from);
        own.ops.burst = writes.ops_burst.map_or(self.ops.burst, u64::from);
        own.bytes.refill = writes.bytes_per_hour.unwrap_or(self.bytes.refill);
        own.bytes.burst = writes.bytes_burst.unwrap_or(self.bytes.burst);
        for change in named {
            let figures = &mut Arc::make_mut(&mut own.named)[change.limit];
            let capacity = change.capacity.unwrap_or(figures.capacity());
            *figures = match *figures {
                Figures::Bucket(rate) => {
                    let (refill, period) = change.rate.unwrap_or((rate.refill, rate.period));
                    Figures::Bucket(Rate { refill, period, burst: capacity })
                }
                Figures::Window { period, .. } => Figures::Window { limit: capacity, period },
            };
        }
        own
    }
}

/// The figures that a plan or an account sets.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Overrides {
    writes: WritesSection,
    named: Vec<Change>,
}

/// The figures that are set for one named limit.
#[derive(Clone, Debug, PartialEq)]
struct Change {
    /// Its place in `Rules::limits`.
    limit: usize,
    capacity: Option<u64>,
    /// A bucket's refill, and the period that it is for.
    rate: Option<(u64, Micros)>,
}

impl Overrides {
    /// Reads the section whose key is `owner`, and adds to `findings` what is wrong with it.
    pub(crate) fn new(
        owner: &str,
        section: &PlanSection,
        rules: &Rules,
        findings: &mut Findings,
    ) -> Self {
        let mut named = Vec::new();
        for (name, bucket) in &section.buckets {
            let Some((key, index, limit)) = find(owner, "buckets", name, rules, findings) else {
                continue;
            };
            if bucket.per_hour.is_some() && bucket.per_day.is_some() {
                findings.add(&key, "set at most one of `per_hour` and `per_day`");
            }
            let hourly = figure(&key, "per_hour", bucket.per_hour, limit, findings);
            let daily = figure(&key, "per_day", bucket.per_day, limit, findings);
            let rate = hourly.zip(Some(HOUR)).or(daily.zip(Some(DAY)));
            let capacity = figure(&key, "burst", bucket.burst, limit, findings);
            named.push(Change { limit: index, capacity, rate });
        }
        for (name, window) in &section.windows {
            let Some((key, index, limit)) = find(owner, "windows", name, rules, findings) else {
                continue;
            };
            let capacity = figure(&key, "limit", window.limit, limit, findings);
            // What was spent expires by the period that it was spent under. After a change of plan
            // a longer one would lock the account out, and a shorter one would forgive it.
            let (_, period) = limit.figures.sustained();
            if window.period.is_some_and(|it| it.0.as_nanos() != u128::from(period) * 1_000) {
                let message = "a window has one period for all accounts; remove this key, or \
                               declare a second window with this period and change its `limit`";
                findings.add(format_args!("{key}.period"), message);
            }
            named.push(Change { limit: index, capacity, rate: None });
        }
        Self { writes: section.writes(), named }
    }
}

/// The limit that `owner` changes as `table.name`, with the key of that change and its place.
fn find<'a>(
    owner: &str,
    table: &str,
    name: &str,
    rules: &'a Rules,
    findings: &mut Findings,
) -> Option<(String, usize, &'a Limit)> {
    let section = format!("{table}.{}", name.escape_debug());
    let key = format!("{owner}.{section}");
    let fault = match rules.limits().iter().enumerate().find(|(_, limit)| *limit.name == *name) {
        None => format!("there is no such limit to change; declare [{section}], or remove this"),
        Some((_, limit)) if limit.key() != section => format!("write it as {}", limit.key()),
        Some((_, limit)) if limit.is_shared => {
            format!(
                "a shared bucket is the same for all; remove this, and set its figures in [{section}]"
            )
        }
        Some((index, limit)) => return Some((key, index, limit)),
    };
    findings.add(key, fault);
    None
}

fn figure(
    key: &str,
    part: &str,
    size: Option<Size>,
    limit: &Limit,
    findings: &mut Findings,
) -> Option<u64> {
    let key = format!("{key}.{part}");
    let value = spec::amount(&key, size?, limit.unit, findings);
    findings.not_zero(key, Some(value));
    Some(value)
}
