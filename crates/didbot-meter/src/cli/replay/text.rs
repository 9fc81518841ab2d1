//! The report for people.

use super::report::{Decisions, Name, Payers, Report, Total};
use crate::{
    figures::{duration, grouped},
    limits,
};

const ACCOUNTS_LISTED: usize = 50;
const ADDRESSES_LISTED: usize = 10;

pub(super) fn render(config_name: &str, report: &Report) -> String {
    let Some((from, to)) = report.from.as_ref().zip(report.to.as_ref()) else {
        return "The journal has no calls yet.\n".into();
    };
    let (calls, payers) = (some(report.calls, "call", "calls"), payers(&report.payers));
    let mut lines = vec![
        format!("The journal has {calls} of {payers}, from {from} to {to}."),
        format!("{config_name} would have {}.", total(&report.replayed)),
        format!("The proxy really {}, counting refusals in shadow mode.", total(&report.actual)),
    ];

    let lists = [
        (&report.refused_accounts, ACCOUNTS_LISTED),
        (&report.refused_addresses, ADDRESSES_LISTED),
    ];
    for (refused, listed) in lists {
        for payer in refused.iter().take(listed) {
            let handle = payer.handle.as_deref().unwrap_or("no handle").escape_debug();
            let name = match &payer.name {
                Name::Did(did) => format!("{} ({handle})", did.escape_debug()),
                Name::Address(address) => format!("the address {address}"),
            };
            lines.push(format!("\n{name}, {}", some(payer.calls, "call", "calls")));
            lines.push(format!("  this config  {}", decisions(&payer.replayed)));
            lines.push(format!("  really       {}", decisions(&payer.actual)));
        }
        if let more @ 1.. = refused.len().saturating_sub(listed) {
            lines.push(format!("\n--json lists {} more.", grouped(more as u64)));
        }
    }

    lines.push(
        "\nThe smallest budget that would have refused and held nobody, at this config's rates:\n"
            .into(),
    );
    let needs = report.smallest_budget.iter();
    lines.push(limits::toml(
        needs.map(|need| (&need.setting, Some(format!("now {}", grouped(need.configured))))),
    ));
    lines.push("What a replay cannot know:".into());
    lines.extend(report.caveats.iter().map(|caveat| format!("- {caveat}")));
    lines.join("\n") + "\n"
}

fn total(total: &Total) -> String {
    let refused = match total.refused {
        0 => "refused nobody".into(),
        calls => format!("refused {} of {}", some(calls, "call", "calls"), payers(&total.payers)),
    };
    match total.held {
        0 => refused,
        calls => format!("held {} and {refused}", some(calls, "call", "calls")),
    }
}

fn payers(payers: &Payers) -> String {
    let accounts = some(payers.accounts, "account", "accounts");
    let addresses = some(payers.addresses, "address", "addresses");
    match (payers.accounts, payers.addresses) {
        (_, 0) => accounts,
        (0, _) => addresses,
        _ => format!("{accounts} and {addresses}"),
    }
}

fn decisions(decisions: &Decisions) -> String {
    let limit =
        |(name, count): (&String, &u64)| format!("{} {}", name.escape_debug(), grouped(*count));
    let limits = Vec::from_iter(decisions.by_limit.iter().map(limit)).join(", ");
    let mut parts = vec![match decisions.refused {
        0 => "none refused".into(),
        calls => format!("{} refused ({limits})", grouped(calls)),
    }];
    let wait = decisions.longest_wait_ms.map(|millis| duration(millis.saturating_mul(1_000)));
    parts.extend(wait.map(|wait| format!("longest wait {wait}")));
    parts.extend((decisions.held > 0).then(|| format!("{} held", grouped(decisions.held))));
    parts.join(", ")
}

fn some(count: u64, one: &str, many: &str) -> String {
    format!("{} {}", grouped(count), if count == 1 { one } else { many })
}
