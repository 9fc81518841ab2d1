//! The report for programs. `settings` has the file's keys, with every default filled in.

use didbot_config::{
    ConfigError,
    internal::{Allowance, Settings},
};
use humantime::format_duration;
use serde_json::{Map, Value, json};

use crate::setup::{SecretSource, Setup};

pub(super) fn report(checked: &Result<Setup, ConfigError>) -> Value {
    match checked {
        Ok(setup @ Setup { settings, .. }) => json!({
            "ok": true,
            "errors": [],
            "warnings": settings.warnings.0,
            "settings": effective(setup),
            "plan": settings.plan(&settings.writes),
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
        (account.clone(), allowance.as_ref().map_or(json!({ "exempt": true }), buckets))
    });
    let routes = spec.routes.iter().map(|(name, route)| {
        let route = json!({
            "method": route.method,
            "path": route.path,
            "ops": route.ops,
            "max_bytes": route.max_bytes,
            "count_bytes": route.count_bytes,
        });
        (name.clone(), route)
    });
    let windows = spec.windows.iter().map(|(name, window)| {
        let window = json!({
            "limit": window.limit,
            "period": format!("{}ms", window.period_ms),
            "scope": window.counts.scope,
            "routes": window.counts.routes,
        });
        (name.clone(), window)
    });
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
        "accounts": Map::from_iter(accounts),
        "limits": {
            "max_batch_writes": spec.limits.max_batch_writes,
            "max_body_bytes": spec.limits.max_body_bytes,
            "max_blob_bytes": spec.limits.max_blob_bytes,
            "body_timeout": format_duration(settings.body_timeout).to_string(),
            "max_scopes": settings.max_scopes,
        },
        "capacity": {
            "log_budget_bytes": settings.log_budget_bytes,
            "checkpoint_log_bytes": settings.checkpoint_log_bytes,
        },
        "calls": {
            "per_second": spec.calls.per_second,
            "burst": spec.calls.burst,
            "in_flight": spec.calls.in_flight,
            "scope": spec.calls.scope,
        },
        "routes": Map::from_iter(routes),
        "windows": Map::from_iter(windows),
        "store": store,
        "proxy": {
            "listen": setup.listen,
            "upstream": setup.upstream.to_string(),
            "upstream_timeout": format_duration(setup.upstream_timeout).to_string(),
            "admin_listen": setup.admin_listen,
            "jwt_secret_env": secret_env,
            "jwt_secret_file": secret_file,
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
