//! Settings that suit some host, but not a PDS or the proxy in front of one.

use didbot_budget::{Findings, PaidBy, Policy, Route};

use crate::pds::identity::APP_SCOPE;

/// The PDS's procedures that take no access token, in lower case. A name that ends in a dot is a prefix.
const WITHOUT_ACCOUNT: [&str; 11] = [
    "com.atproto.admin.",
    "com.atproto.server.createaccount",
    "com.atproto.server.createinvitecode",
    "com.atproto.server.createinvitecodes",
    "com.atproto.server.createsession",
    "com.atproto.server.deleteaccount",
    "com.atproto.server.deletesession",
    "com.atproto.server.refreshsession",
    "com.atproto.server.requestpasswordreset",
    "com.atproto.server.reservesigningkey",
    "com.atproto.server.resetpassword",
];

/// Unless the config is known to be the proxy's, it is warned only of what looks meant for a PDS.
pub(super) fn warnings(policy: &Policy, is_for_proxy: bool) -> Findings {
    let mut warnings = Findings::default();
    if !policy.options().builtin_routes {
        if !is_for_proxy {
            return warnings;
        }
        let message = "false, so the PDS's own writes are not metered; remove this key";
        warnings.add("meter.builtin_routes", message);
    }
    for account in policy.plans().accounts.keys().filter(|account| !is_did(account)) {
        let is_handle =
            account.contains('.') && !account.trim_start_matches('@').contains([':', '@']);
        if is_for_proxy || is_handle || account.to_ascii_lowercase().contains("did:") {
            let message = "the proxy knows accounts by DID, so this matches nobody there; write \
                           [accounts.\"did:plc:...\"] with the DID that \
                           /xrpc/com.atproto.identity.resolveHandle?handle=... gives";
            warnings.add(format_args!("accounts.{account:?}"), message);
        }
    }
    for route @ Route { name, .. } in policy.declared_routes() {
        let fault = match &route.path {
            Some(path) if route.method() == "POST" => path_fault(path, route.payer, is_for_proxy),
            None if is_for_proxy => Some(
                "unset, so no request matches; set it, as in \"/xrpc/com.atproto.identity.updateHandle\"".into(),
            ),
            _ => None,
        };
        if let Some(fault) = fault {
            warnings.add(format_args!("routes.{name}.path"), fault);
        }
    }
    if is_for_proxy {
        unset_scopes(policy, &mut warnings);
    }
    warnings
}

fn is_did(account: &str) -> bool {
    let Some((method, id)) = account.strip_prefix("did:").and_then(|rest| rest.split_once(':'))
    else {
        return false;
    };
    let is_allowed = |byte: u8| match method {
        "plc" => byte.is_ascii_lowercase() || byte.is_ascii_digit(),
        _ => byte.is_ascii_alphanumeric() || b"._:%-".contains(&byte),
    };
    method.bytes().all(|byte| byte.is_ascii_lowercase())
        && !id.is_empty()
        && id.bytes().all(is_allowed)
}

fn path_fault(path: &str, payer: PaidBy, is_for_proxy: bool) -> Option<String> {
    let tokenless = |name: &str| {
        (payer == PaidBy::Account).then(|| {
            format!(
                "{name:?} is called without an account's token, so there is no account to charge \
                 and its calls are refused; set payer = \"address\""
            )
        })
    };
    if is_for_proxy && ["/@atproto/", "/oauth/"].iter().any(|prefix| path.starts_with(prefix)) {
        return tokenless(path);
    }
    let (before, nsid) = path.trim_end_matches('/').rsplit_once('/')?;
    if nsid.matches('.').count() < 2 || nsid.contains('{') {
        return None;
    } else if !before.eq_ignore_ascii_case("/xrpc") {
        let fix = format!("the PDS serves no such path; write {:?}", format!("/xrpc/{nsid}"));
        return is_for_proxy.then_some(fix);
    }
    let lower = nsid.to_ascii_lowercase();
    let is_listed =
        |name: &&str| lower == *name || (name.ends_with('.') && lower.starts_with(name));
    if WITHOUT_ACCOUNT.iter().any(is_listed) {
        return tokenless(nsid);
    }
    // A method is named for a verb and a noun, as in putPreferences. A collection is one noun.
    let is_one_word = lower == nsid && !nsid.starts_with("com.atproto.");
    is_one_word.then(|| {
        format!(
            "{nsid:?} looks like a collection, and records are written by createRecord, not at this \
             path; to limit them, give a bucket collections = [{nsid:?}]"
        )
    })
}

/// The proxy has no code of the host's, so it is known which scopes a call can have.
fn unset_scopes(policy: &Policy, warnings: &mut Findings) {
    let mut check = |key: String, scope: Option<&str>, spends: &dyn Fn(&Route) -> bool| {
        let Some(scope) = scope.filter(|scope| *scope != APP_SCOPE) else { return };
        let mut routes = policy.routes().iter().filter(|route| spends(route));
        if !routes.any(|route| route.scopes.iter().any(|parameter| parameter.name == scope)) {
            let message = format_args!(
                "the proxy gives none of its calls the scope {scope:?}; write {APP_SCOPE:?} for each \
                 OAuth app, or remove this key"
            );
            warnings.add(format_args!("{key}.scope"), message);
        }
    };
    check("calls".into(), policy.options().calls.scope.as_deref(), &|_| true);
    for limit in policy.limits() {
        check(limit.key(), limit.scope.as_deref(), &|route| route.weight(limit).is_some());
    }
}
