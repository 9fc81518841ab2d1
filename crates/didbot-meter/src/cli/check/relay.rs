//! How a config stands to the limits that Bluesky's relay sets on a host.

use didbot_budget::{DAY, Findings, HOUR, Micros, PaidBy};
use serde::Serialize;

use crate::{
    cli::capacity::{Writers, most_events},
    figures::grouped,
    setup::{Setup, relay_accounts},
};

const SECOND: Micros = 1_000_000;

/// The methods that make events, other than the admin's, and how many one call makes.
const METHODS: [(&str, u64); 10] = [
    ("com.atproto.repo.createRecord", 1),
    ("com.atproto.repo.putRecord", 1),
    ("com.atproto.repo.deleteRecord", 1),
    ("com.atproto.repo.applyWrites", 1),
    ("com.atproto.server.createAccount", 4),
    ("com.atproto.server.deleteAccount", 1),
    ("com.atproto.server.activateAccount", 3),
    ("com.atproto.server.deactivateAccount", 1),
    ("com.atproto.identity.updateHandle", 1),
    ("com.atproto.identity.submitPlcOperation", 1),
];

/// The same for the reference PDS's account pages.
const PAGES: [(&str, u64); 5] = [
    ("sign-up", 4),
    ("delete-account-confirm", 1),
    ("reactivate-account", 3),
    ("deactivate-account", 1),
    ("update-handle", 1),
];

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Events {
    in_a_second: u64,
    in_an_hour: u64,
    in_a_day: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Relay {
    /// The relay's limit on the host's accounts, from which `limit` follows.
    pub(super) accounts: u64,
    pub(super) limit: Events,
    /// The most events of one account with the default budget, if a limit counts them all.
    pub(super) one_account: Option<Events>,
    /// The most events of all accounts together, if a shared bucket counts them all.
    pub(super) all_accounts: Option<Events>,
    /// What makes events and has a route, but is counted by no shared bucket.
    not_shared: Vec<&'static str>,
    /// What makes events and has no route.
    pub(super) not_metered: Vec<&'static str>,
}

impl Relay {
    /// `None` if the host has no AT Protocol methods.
    pub(super) fn new(setup @ Setup { config, policy, .. }: &Setup) -> Option<Self> {
        if !policy.options().builtin_routes {
            return None;
        }
        let methods = METHODS.iter().map(|source| ("/xrpc", source));
        let pages = PAGES.iter().map(|source| ("/@atproto/oauth-provider/~api", source));
        let (mut routes, mut not_shared, mut not_metered) = (Vec::new(), Vec::new(), Vec::new());
        for (prefix, &(name, events)) in methods.chain(pages.filter(|_| setup.is_for_proxy())) {
            let route = policy.find_listed("POST", &format!("{prefix}/{name}"));
            let Some(route) = route.filter(|route| route.payer != PaidBy::Nobody) else {
                not_metered.push(name);
                continue;
            };
            routes.push((route, events));
            if most_events(policy, Writers::All, &[(route, events)], DAY).is_none() {
                not_shared.push(name);
            }
        }

        // A host that has the meter built in may not serve what it has no route for. The PDS does.
        let is_whole = not_metered.is_empty() || !setup.is_for_proxy();
        let most = |writers| {
            let most_in = |span| most_events(policy, writers, &routes, span).filter(|_| is_whole);
            Some(Events {
                in_a_second: most_in(SECOND)?,
                in_an_hour: most_in(HOUR)?,
                in_a_day: most_in(DAY)?,
            })
        };
        let accounts = relay_accounts(config);
        Some(Self {
            accounts,
            limit: Events {
                in_a_second: 50,
                in_an_hour: 2_500 + accounts,
                in_a_day: 20_000 + 10 * accounts,
            },
            one_account: most(Writers::One),
            all_accounts: most(Writers::All),
            not_shared,
            not_metered,
        })
    }

    /// How a bound stands to the relay's limits, in words.
    pub(super) fn standing(&self, most: Events) -> String {
        match self.spans_past_limit(most).as_slice() {
            [] => format!("at most {most}: within its limits"),
            spans => format!("at most {most}: past its limit for {}", spans.join(", ")),
        }
    }

    /// Why [`all_accounts`](Self::all_accounts) is `None`.
    pub(super) fn why_unbounded(&self) -> String {
        match [&self.not_shared[..], &self.not_metered].concat().as_slice() {
            [] => "no one shared bucket counts all that makes an event".into(),
            names => format!("no shared bucket counts {}", short_names(names)),
        }
    }

    /// A host that has the meter built in is warned only once it has a bound, and not for a second,
    /// since it may have no relay.
    pub(super) fn warn(&self, is_for_proxy: bool, warnings: &mut Findings) {
        let problem = match self.all_accounts {
            None if is_for_proxy => format!("have no bound, as {}", self.why_unbounded()),
            None => return,
            Some(most) => match self.spans_past_limit(most).as_slice() {
                [] => return,
                ["a second"] if !is_for_proxy => return,
                _ => format!("are {}", self.standing(most)),
            },
        };
        let message = format_args!(
            "a relay takes {} from a host of {} accounts, and then holds back every post. This \
             host's events {problem}. `didbot-meter init` prints a config that keeps within them",
            self.limit,
            grouped(self.accounts),
        );
        warnings.add("buckets", message);
    }

    fn spans_past_limit(&self, most: Events) -> Vec<&'static str> {
        let pairs = most.by_span().into_iter().zip(self.limit.by_span());
        pairs.filter(|((most, _), (limit, _))| most > limit).map(|((_, span), _)| span).collect()
    }
}

impl Events {
    fn by_span(self) -> [(u64, &'static str); 3] {
        [(self.in_a_second, "a second"), (self.in_an_hour, "an hour"), (self.in_a_day, "a day")]
    }
}

impl std::fmt::Display for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [second, hour, day] =
            self.by_span().map(|(events, span)| format!("{} {span}", grouped(events)));
        write!(f, "{second}, {hour} and {day}")
    }
}

pub(super) fn short_names(names: &[&str]) -> String {
    Vec::from_iter(names.iter().filter_map(|name| name.rsplit('.').next())).join(", ")
}
