//! The report for programs. `settings` has the file's keys, with every default filled in.

use std::time::Duration;

use didbot_budget::{Counts, DAY, Figures, Rules, Unit};
use didbot_serve::write_meter::config::{Allowance, ConfigError, Settings};
use humantime::format_duration;
use serde_json::{Map, Value, json};

use super::{limits::too_large, relay::Relay};
use crate::setup::{SecretSource, Setup};

pub(super) fn report(checked: &Result<Setup, ConfigError>) -> Value {
    match checked {
        Ok(setup @ Setup { settings, .. }) => json!({
            "ok": true,
            "errors": [],
            "warnings": settings.warnings.0,
            "settings": effective(setup),
            "plan": settings.plan(&settings.writes),
            "tooLarge": too_large(settings),
            "relay": Relay::new(settings),
        }),
        Err(error) => {
            let errors = match error.findings() {
                [] => json!([{ "key": null, "message": error.to_string() }]),
                findings => json!(findings),
            };
            json!({ "ok": false, "errors": errors, "warnings": [] })
        }
    }
}

fn effective(setup: &Setup) -> Value {
    let Settings { writes, accounts, rules, .. } = &setup.settings;
    let (settings, file, spec) = (&setup.settings, setup.config.sections(), rules.spec());

    let accounts = accounts.iter().map(|(account, allowance)| {
        let Some(allowance) = allowance else {
            return (account.clone(), json!({ "exempt": true }));
        };
        let mut keys = own_keys(allowance, rules);
        if let Some(plan) = &allowance.plan {
            keys["plan"] = json!(**plan);
        }
        (account.clone(), keys)
    });
    let plans = settings.plans.iter().map(|(name, plan)| (name.clone(), own_keys(plan, rules)));
    let routes = spec.routes.iter().map(|(name, route)| {
        let route = json!({
            "method": route.method,
            "path": route.path,
            "ops": route.ops,
            "max_bytes": route.max_bytes,
            "count_bytes": route.count_bytes,
            "batch": route.batch,
            "max_batch_writes": route.max_batch_writes,
        });
        (name.clone(), route)
    });
    let named_buckets = spec.buckets.iter().map(|(name, bucket)| {
        let mut keys = limit(Figures::Bucket(bucket.rate()), bucket.unit(), &bucket.counts);
        keys["shared"] = json!(bucket.shared);
        (name.clone(), keys)
    });
    let windows = (spec.windows.iter())
        .map(|(name, it)| (name.clone(), limit(it.figures(), it.unit(), &it.counts)));
    let store = file.store.as_ref().map(|store| {
        let mut store_json = json!(store);
        store_json["url"] = json!(store.url.as_ref().map(ToString::to_string));
        store_json
    });
    let (secret_env, secret_file) = match &setup.secret {
        SecretSource::Env(name) => (Some(name), None),
        SecretSource::File(path) => (None, Some(path.to_string_lossy())),
    };

    json!({
        "meter": file.meter,
        "writes": buckets(writes),
        "plans": Map::from_iter(plans),
        "accounts": Map::from_iter(accounts),
        "limits": {
            "max_batch_writes": spec.limits.max_batch_writes,
            "max_body_bytes": spec.limits.max_body_bytes,
            "max_blob_bytes": spec.limits.max_blob_bytes,
            "max_buffered_bytes": settings.max_buffered_bytes,
            "body_timeout": format_duration(settings.body_timeout).to_string(),
            "max_scopes": settings.max_scopes,
        },
        "capacity": {
            "log_budget_bytes": settings.log_budget_bytes,
            "checkpoint_log_bytes": settings.checkpoint_log_bytes,
            "log_bytes_per_op": settings.log_bytes_per_op,
            "logs_records": settings.logs_records,
        },
        "calls": {
            "per_second": spec.calls.per_second,
            "burst": spec.calls.burst,
            "in_flight": spec.calls.in_flight,
            "scope": spec.calls.scope,
        },
        "routes": Map::from_iter(routes),
        "buckets": Map::from_iter(named_buckets),
        "windows": Map::from_iter(windows),
        "store": store,
        "proxy": {
            "listen": setup.listen,
            "upstream": setup.upstream.to_string(),
            "upstream_timeout": format_duration(setup.upstream_timeout).to_string(),
            "admin_listen": setup.admin_listen,
            "jwt_secret_env": secret_env,
            "jwt_secret_file": secret_file,
            "bypass_key_env": file.proxy.bypass_key_env,
            "state_dir": file.proxy.state_dir,
            "keep": format_duration(Duration::from_micros(setup.keep())).to_string(),
        },
    })
}

fn buckets(Allowance { ops, bytes, .. }: &Allowance) -> Value {
    json!({
        "ops_per_hour": ops.refill,
        "ops_burst": ops.burst,
        "bytes_per_hour": bytes.refill,
        "bytes_burst": bytes.burst,
    })
}

/// The keys of a plan or an account, with its figures for each named limit that is not shared.
fn own_keys(allowance: &Allowance, rules: &Rules) -> Value {
    let mut keys = buckets(allowance);
    for (limit, own) in rules.limits().iter().zip(&*allowance.named).filter(|it| !it.0.is_shared) {
        let table = if matches!(own, Figures::Bucket(_)) { "buckets" } else { "windows" };
        keys[table][&*limit.name] = figures(*own);
    }
    keys
}

/// `routes` and `collections` are null where the limit counts all.
fn limit(own: Figures, unit: Unit, counts: &Counts) -> Value {
    let listed = |names: &[String]| if names.is_empty() { Value::Null } else { json!(names) };
    let mut keys = figures(own);
    keys["unit"] = json!(unit);
    keys["scope"] = json!(counts.scope);
    keys["routes"] = listed(&counts.routes);
    keys["collections"] = listed(&counts.collections);
    keys["weights"] = json!(counts.weights);
    keys
}

fn figures(figures: Figures) -> Value {
    match figures {
        Figures::Bucket(rate) => {
            let per = if rate.period == DAY { "per_day" } else { "per_hour" };
            json!({ per: rate.refill, "burst": rate.burst })
        }
        Figures::Window { limit, period } => {
            json!({ "limit": limit, "period": format!("{}ms", period / 1_000) })
        }
    }
}
