//! How a config stands to the limits that Bluesky's relay sets on a host.

use didbot_budget::{DAY, HOUR, Limit, Policy, Route, Unit};
use serde::Serialize;

/// The relay's limits for a host whose account limit is the usual 100.
const LIMIT: Events = Events { in_an_hour: 2_600, in_a_day: 21_000 };

/// An account's methods that make events, and how many one call makes. A whole batch is one.
const METHODS: [(&str, u64); 8] = [
    ("com.atproto.repo.createRecord", 1),
    ("com.atproto.repo.putRecord", 1),
    ("com.atproto.repo.deleteRecord", 1),
    ("com.atproto.repo.applyWrites", 1),
    ("com.atproto.server.activateAccount", 3),
    ("com.atproto.server.deactivateAccount", 1),
    ("com.atproto.identity.updateHandle", 1),
    ("com.atproto.identity.submitPlcOperation", 1),
];

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Events {
    pub(super) in_an_hour: u64,
    pub(super) in_a_day: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Relay {
    pub(super) limit: Events,
    /// The most events of one account with the default budget, if a limit counts them all.
    pub(super) one_account: Option<Events>,
    /// The most events of all accounts together, if a shared bucket counts them all.
    pub(super) all_accounts: Option<Events>,
    /// The methods that make events and have a route, but that no shared bucket counts.
    pub(super) not_shared: Vec<&'static str>,
    /// The methods that make events and have no route.
    pub(super) not_metered: Vec<&'static str>,
}

impl Relay {
    /// `None` if the host has no AT Protocol methods.
    pub(super) fn new(policy: &Policy) -> Option<Self> {
        if !policy.options().builtin_routes {
            return None;
        }
        let limits = policy.limits().iter().map(|limit| &**limit);
        let shared = || limits.clone().filter(|limit| limit.is_shared);
        let (mut routes, mut not_shared, mut not_metered) = (Vec::new(), Vec::new(), Vec::new());
        for (method, events) in METHODS {
            let Some(route) = policy.find_listed("POST", &format!("/xrpc/{method}")) else {
                not_metered.push(method);
                continue;
            };
            routes.push((route, events));
            if shared().all(|limit| least_amount(limit, route) == 0) {
                not_shared.push(method);
            }
        }
        let one_account = tightest(limits.clone(), &routes);
        let all_accounts = tightest(shared(), &routes);
        Some(Self { limit: LIMIT, one_account, all_accounts, not_shared, not_metered })
    }
}

/// What every call of `route` spends of `limit`, at least.
fn least_amount(limit: &Limit, route: &Route) -> u64 {
    let is_certain = limit.is_unconditional() && limit.unit != Unit::Bytes;
    if is_certain { *route.amounts(limit).start() } else { 0 }
}

/// The most events that `routes` can make under those of `limits` that count them all.
fn tightest<'a>(
    limits: impl Iterator<Item = &'a Limit> + Clone,
    routes: &[(&Route, u64)],
) -> Option<Events> {
    let most_in = |span| {
        let bound = |limit: &Limit| {
            // The worst case spends it all on the route that makes the most events for its price.
            let admitted = limit.figures.most_in(span);
            routes.iter().try_fold(0, |most: u64, &(route, events)| {
                let made = admitted.saturating_mul(events).checked_div(least_amount(limit, route));
                Some(most.max(made?))
            })
        };
        limits.clone().filter_map(bound).min()
    };
    Some(Events { in_an_hour: most_in(HOUR)?, in_a_day: most_in(DAY)? })
}
