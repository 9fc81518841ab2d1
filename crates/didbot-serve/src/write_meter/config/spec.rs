//! From the sections of a file to the rules as they are told to clients.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use bytesize::MIB;
use didbot_budget::{
    BucketSpec, CallsSpec, Counts, Findings, LimitsSpec, RouteSpec, Spec, Unit, WindowSpec,
};

use crate::write_meter::config::{
    sections::{BucketSection, CallsSection, RouteSection, Sections, WindowSection},
    size::Size,
};

/// The file's rules, with their defaults filled in.
pub(crate) fn spec(file: &Sections, max_scopes: u32, findings: &mut Findings) -> Spec {
    let max_body_bytes = file.limits.max_body_bytes.unwrap_or(2 * MIB);
    let limits = LimitsSpec {
        max_batch_writes: file.limits.max_batch_writes.or(Some(200)),
        max_body_bytes: Some(max_body_bytes),
        max_blob_bytes: file.limits.max_blob_bytes.or(Some(max_body_bytes)),
    };
    let CallsSection { per_second, burst, in_flight, scope } = file.calls.clone();
    if scope.is_some() && per_second.is_none() && in_flight.is_none() {
        findings.add("calls.scope", "it scopes nothing; set calls.per_second or calls.in_flight");
    }
    let mut spec = Spec {
        builtin_routes: file.meter.builtin_routes,
        limits,
        calls: CallsSpec { per_second, burst: burst.or(per_second), in_flight, scope },
        routes: each("routes", &file.routes, |_, it| route(it, limits)),
        buckets: each("buckets", &file.buckets, |key, it| bucket(key, it.clone(), findings)),
        windows: each("windows", &file.windows, |key, it| window(key, it.clone(), findings)),
        max_scopes: None,
    };
    let is_scoped = spec.calls.scope.is_some() || spec.counts().any(|it| it.scope.is_some());
    spec.max_scopes = (is_scoped || max_scopes == 0).then_some(max_scopes);
    spec
}

/// Converts each section of a table. `convert` is given the section's key, for its findings.
fn each<S, T>(
    table: &str,
    sections: &BTreeMap<String, S>,
    mut convert: impl FnMut(&str, &S) -> T,
) -> BTreeMap<String, T> {
    let key = |name: &str| format!("{table}.{}", name.escape_debug());
    sections.iter().map(|(name, it)| (name.clone(), convert(&key(name), it))).collect()
}

fn route(route: &RouteSection, limits: LimitsSpec) -> RouteSpec {
    let count_bytes = route.count_bytes.unwrap_or(true);
    let method = route.method.as_deref().or(route.path.as_ref().map(|_| "POST"));
    let usual_writes = limits.max_batch_writes.filter(|_| route.batch.is_some());
    RouteSpec {
        method: method.map(str::to_ascii_uppercase),
        path: route.path.clone(),
        ops: route.ops.unwrap_or(1),
        max_bytes: route.max_bytes.or(limits.max_body_bytes.filter(|_| count_bytes)),
        count_bytes,
        batch: route.batch.clone(),
        max_batch_writes: route.max_batch_writes.or(usual_writes),
    }
}

fn bucket(key: &str, section: BucketSection, findings: &mut Findings) -> BucketSpec {
    let BucketSection {
        per_hour,
        per_day,
        burst,
        shared,
        unit,
        routes,
        collections,
        scope,
        weights,
    } = section;
    let unit = unit.unwrap_or(Unit::Ops);
    let routes = list(key, "routes", routes, findings);
    let collections = list(key, "collections", collections, findings);
    if burst.is_none() {
        findings.add(
            format_args!("{key}.burst"),
            "it is required; set it to the most that may be spent at once",
        );
    }
    let mut figure = |part, size: Option<Size>| {
        Some(amount(format_args!("{key}.{part}"), size?, unit, findings))
    };
    BucketSpec {
        counts: Counts { unit: Some(unit), scope, routes, collections, weights },
        shared,
        per_hour: figure("per_hour", per_hour),
        per_day: figure("per_day", per_day),
        // A missing burst is reported above, and this stand-in brings no further finding.
        burst: figure("burst", burst).unwrap_or(1),
    }
}

fn window(key: &str, section: WindowSection, findings: &mut Findings) -> WindowSpec {
    let WindowSection { limit, period, unit, routes, collections, scope, weights } = section;
    let unit = unit.unwrap_or(if collections.is_some() { Unit::Ops } else { Unit::Calls });
    let routes = match unit {
        // The rules' own checks require the routes of a window of calls.
        Unit::Calls => routes.unwrap_or_default(),
        _ => list(key, "routes", routes, findings),
    };
    let collections = list(key, "collections", collections, findings);
    let period = period.map_or(Duration::from_secs(1), |it| it.0);
    WindowSpec {
        limit: amount(format_args!("{key}.limit"), limit, unit, findings),
        period_ms: period_ms(key, period, findings),
        counts: Counts {
            unit: (unit != Unit::Calls).then_some(unit),
            scope,
            routes,
            collections,
            weights,
        },
    }
}

/// In the rules an empty list means all, which is not what a file that has one says.
fn list(key: &str, part: &str, list: Option<Vec<String>>, findings: &mut Findings) -> Vec<String> {
    if list.as_ref().is_some_and(Vec::is_empty) {
        let message =
            "an empty list counts nothing; name at least one, or remove the key to count all";
        findings.add(format_args!("{key}.{part}"), message);
    }
    list.unwrap_or_default()
}

/// A figure of a limit that counts `unit`.
pub(crate) fn amount(key: impl Display, size: Size, unit: Unit, findings: &mut Findings) -> u64 {
    if size.is_text && unit != Unit::Bytes {
        let fix = r#"write a number without quotes, or give the limit unit = "bytes""#;
        findings
            .add(key, format_args!("text is read as a size, but this limit counts {unit}; {fix}"));
    }
    size.value
}

/// The period of the window `key`, in milliseconds.
pub(crate) fn period_ms(key: &str, period: Duration, findings: &mut Findings) -> u64 {
    let period_ms = period.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
    if Duration::from_millis(period_ms) != period {
        let message = format_args!("{period:?} is not whole milliseconds; {period_ms}ms passes");
        findings.add(format_args!("{key}.period"), message);
    }
    period_ms
}
