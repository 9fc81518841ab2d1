//! The `[writes]` section and its checks.

use std::ops::RangeInclusive;

use bytesize::{ByteSize, GIB, MIB};
use didbot_budget::{Findings, Rules};
use serde::{Deserialize, Serialize};

use crate::write_meter::config::size;

/// The four keys of `[writes]`: each account's two buckets. `None` means the default.
///
/// In any hour, an account can spend at most a bucket's burst plus its hourly rate.
///
/// ```
/// # use didbot_serve::write_meter::WritesSection;
/// let writes = WritesSection { ops_per_hour: Some(7_200), ..Default::default() };
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WritesSection {
    /// The ops that refill in an hour: 3,600 by default.
    pub ops_per_hour: Option<u32>,
    /// The ops that can be spent at once: 1,000 by default. The largest batch must fit in it.
    pub ops_burst: Option<u32>,
    /// The request bytes that refill in an hour: 64 MiB by default.
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_per_hour: Option<u64>,
    /// The bytes that can be spent at once: 8 MiB by default. The largest body must fit in it.
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_burst: Option<u64>,
}

/// What the four keys must and should be, given the largest requests that the rules allow.
pub(crate) struct WritesCheck([KeyCheck; 4]);

struct KeyCheck {
    key: &'static str,
    /// The least value that passes, and what sets it.
    least: (u64, String),
    reasonable: RangeInclusive<u64>,
}

impl WritesCheck {
    pub(crate) fn new(rules: &Rules) -> Self {
        let spec = rules.spec();
        let (mut ops, mut bytes) = (Vec::new(), Vec::new());
        if spec.builtin_routes {
            ops.push((
                spec.limits.max_batch_writes.map(u64::from),
                "limits.max_batch_writes".into(),
            ));
            bytes.push((spec.limits.max_body_bytes, "limits.max_body_bytes".into()));
            bytes.push((spec.limits.max_blob_bytes, "limits.max_blob_bytes".into()));
        }
        for (name, route) in &spec.routes {
            let batch = if route.batch.is_some() { " times its max_batch_writes" } else { "" };
            let most = u64::from(route.ops) * u64::from(route.max_batch_writes.unwrap_or(1));
            ops.push((Some(most), format!("routes.{name}.ops{batch}")));
            bytes.push((route.max_bytes, format!("routes.{name}.max_bytes")));
        }
        // Of equals the first is named, as the later ones may only have inherited from it.
        let largest = |limits: Vec<(Option<u64>, String)>| {
            let (value, key) = limits.into_iter().rev().max_by_key(|it| it.0).unwrap_or_default();
            match value {
                None | Some(0) => (1, "would admit nothing".into()),
                Some(value) => {
                    (value, format!("is below {key}, so no wait would admit such a request"))
                }
            }
        };
        let some = || (1, "would never refill the bucket".into());
        Self([
            KeyCheck { key: "ops_per_hour", least: some(), reasonable: 600..=360_000 },
            KeyCheck { key: "ops_burst", least: largest(ops), reasonable: 200..=100_000 },
            KeyCheck { key: "bytes_per_hour", least: some(), reasonable: 8 * MIB..=4 * GIB },
            KeyCheck { key: "bytes_burst", least: largest(bytes), reasonable: 2 * MIB..=GIB },
        ])
    }

    /// The same for a plan, whose bursts may be below the largest request, which it then refuses.
    pub(crate) fn for_plans(rules: &Rules) -> Self {
        let Self([ops_per_hour, ops_burst, bytes_per_hour, bytes_burst]) = Self::new(rules);
        let lowered = |check: KeyCheck| KeyCheck {
            least: (1, "would admit nothing".into()),
            reasonable: 1..=*check.reasonable.end(),
            ..check
        };
        let slower =
            |check: KeyCheck| KeyCheck { reasonable: 1..=*check.reasonable.end(), ..check };
        Self([
            slower(ops_per_hour),
            lowered(ops_burst),
            slower(bytes_per_hour),
            lowered(bytes_burst),
        ])
    }

    /// Checks the values of the section `name`, in the order of [`WritesSection`]'s keys, less those
    /// that it shares with `inherited`, which have been reported already.
    pub(crate) fn run(
        &self,
        name: &str,
        values: [u64; 4],
        inherited: Option<[u64; 4]>,
        (findings, warnings): (&mut Findings, &mut Findings),
    ) {
        for (index, KeyCheck { key, least: (least, why), reasonable }) in self.0.iter().enumerate()
        {
            let value = values[index];
            if inherited.is_some_and(|inherited| inherited[index] == value) {
                continue;
            }
            let show = |value: u64| match key.starts_with("bytes") {
                true => format!("{value} ({})", ByteSize(value)),
                false => value.to_string(),
            };
            if value < *least {
                let (value, least) = (show(value), show(*least));
                let message = format_args!("{value} {why}; the least value that passes is {least}");
                findings.add(format_args!("{name}.{key}"), message);
            } else if !reasonable.contains(&value) {
                let [value, low, high] = [value, *reasonable.start(), *reasonable.end()].map(show);
                let message =
                    format_args!("{value} is outside the reasonable range, {low} to {high}");
                warnings.add(format_args!("{name}.{key}"), message);
            }
        }
    }
}
