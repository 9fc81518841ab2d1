//! The report for programs. `settings` has the file's keys, with every default filled in.

use std::time::Duration;

use didbot_budget::{BYTES, Figures, Findings, Limit, NAMED, OPS, Plan, Policy};
use didbot_serve::write_meter::config::ConfigError;
use humantime::format_duration;
use serde_json::{Map, Value, json};

use super::{limits::too_large, relay::Relay};
use crate::{
    cli::capacity::{CapacityPlan, DiskPlan},
    setup::{SecretSource, Setup, relay_accounts},
};

pub(super) fn report(checked: &anyhow::Result<(Setup, Findings)>, disk_bytes: u64) -> Value {
    match checked {
        Ok((setup @ Setup { policy, .. }, warnings)) => json!({
            "ok": true,
            "errors": [],
            "warnings": warnings.0,
            "settings": effective(setup),
            "plan": CapacityPlan::new(setup),
            "disk": DiskPlan::new(setup, disk_bytes),
            "tooLarge": too_large(policy),
            "relay": Relay::new(setup),
        }),
        Err(error) => {
            let errors = match error.downcast_ref().map_or(&[][..], ConfigError::findings) {
                [] => json!([{ "key": null, "message": format!("{error:#}") }]),
                findings => json!(findings),
            };
            json!({ "ok": false, "errors": errors, "warnings": [] })
        }
    }
}

fn effective(setup: &Setup) -> Value {
    let (policy, file) = (&setup.policy, &setup.config);
    let (options, all) = (policy.options(), policy.plans());

    let accounts = all.accounts.iter().map(|(account, own)| {
        let mut keys = if own.plan.is_exempt {
            json!({ "exempt": true })
        } else {
            own_keys(&own.plan, policy)
        };
        if let Some(plan) = &own.plan.name {
            keys["plan"] = json!(**plan);
        }
        if let Some(until) = own.until {
            keys["until"] = json!(humantime::format_rfc3339(until).to_string());
        }
        (account.clone(), keys)
    });
    let plans = all.named.iter().map(|(name, plan)| (name.clone(), own_keys(plan, policy)));
    let routes = policy.declared_routes().iter().map(|route| {
        let name = route.name.to_string();
        let route = json!({
            "method": route.method,
            "path": route.path,
            "ops": route.ops,
            "max_bytes": route.max_bytes,
            "count_bytes": route.max_bytes.is_some(),
            "payer": route.payer,
            "batch": route.batch,
            "max_batch_writes": route.max_batch_writes,
        });
        (name, route)
    });
    let named = |is_bucket: bool| {
        let limits = policy.limits()[NAMED..].iter();
        let of_kind = limits.filter(move |limit| limit.figures.rate().is_some() == is_bucket);
        of_kind.map(|limit| (limit.name.to_string(), named_limit(limit)))
    };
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
        "writes": buckets(&all.defaults),
        "plans": Map::from_iter(plans),
        "accounts": Map::from_iter(accounts),
        "limits": {
            "max_batch_writes": options.max_batch_writes,
            "max_body_bytes": options.max_body_bytes,
            "max_blob_bytes": options.max_blob_bytes,
            "max_buffered_bytes": file.limits.max_buffered_bytes,
            "body_timeout": format_duration(file.limits.body_timeout.0).to_string(),
            "max_scopes": file.limits.max_scopes,
        },
        "capacity": {
            "log_budget_bytes": file.capacity.log_budget_bytes,
            "checkpoint_log_bytes": file.capacity.checkpoint(),
            "log_bytes_per_op": file.capacity.log_bytes_per_op,
            "logs_records": file.capacity.logs_records,
        },
        "calls": {
            "per_second": options.calls.per_second,
            "burst": options.calls.burst,
            "in_flight": options.calls.in_flight,
            "scope": options.calls.scope,
        },
        "routes": Map::from_iter(routes),
        "buckets": Map::from_iter(named(true)),
        "windows": Map::from_iter(named(false)),
        "addresses": file.addresses,
        "store": store,
        "proxy": {
            "listen": setup.listen,
            "upstream": setup.upstream.to_string(),
            "upstream_timeout": format_duration(setup.upstream_timeout).to_string(),
            "admin_listen": setup.admin_listen,
            "admin_hosts": file.proxy.admin_hosts,
            "max_connections": setup.max_connections,
            "relay_accounts": relay_accounts(file),
            "jwt_secret_env": secret_env,
            "jwt_secret_file": secret_file,
            "bypass_key_env": file.proxy.bypass_key_env,
            "state_dir": file.proxy.state_dir,
            "keep": format_duration(Duration::from_micros(setup.keep())).to_string(),
        },
    })
}

fn buckets(plan: &Plan) -> Value {
    let [ops, bytes] = [OPS, BYTES].map(|index| plan.figures[index].and_then(|own| own.rate()));
    let Some((ops, bytes)) = ops.zip(bytes) else { return json!({}) };
    json!({
        "ops_per_hour": ops.refill,
        "ops_burst": ops.burst,
        "bytes_per_hour": bytes.refill,
        "bytes_burst": bytes.burst,
    })
}

/// The keys of a plan or an account, with its figures for each named limit that is not shared.
fn own_keys(plan: &Plan, policy: &Policy) -> Value {
    let mut keys = buckets(plan);
    for limit in policy.limits()[NAMED..].iter().filter(|limit| !limit.is_shared) {
        let table = if limit.figures.rate().is_some() { "buckets" } else { "windows" };
        keys[table][&*limit.name] = json!(plan.figures[limit.index].map(figures));
    }
    keys
}

/// `routes` and `collections` are null where the limit counts all.
fn named_limit(limit: &Limit) -> Value {
    let listed = |names: &[String]| if names.is_empty() { Value::Null } else { json!(names) };
    let mut keys = figures(limit.figures);
    keys["unit"] = json!(limit.unit);
    keys["scope"] = json!(limit.scope);
    keys["routes"] = listed(&limit.routes);
    keys["collections"] = listed(&limit.collections);
    keys["weights"] = json!(limit.weights);
    keys["counts"] = json!(limit.counts);
    if limit.figures.rate().is_some() {
        keys["shared"] = json!(limit.is_shared);
    }
    keys
}

fn figures(figures: Figures) -> Value {
    match figures {
        Figures::Bucket(rate) => {
            let per = figures.refill_key();
            json!({ per: rate.refill, "burst": rate.burst })
        }
        Figures::Window { limit, period } => {
            json!({ "limit": limit, "period": format!("{}ms", period / 1_000) })
        }
    }
}
