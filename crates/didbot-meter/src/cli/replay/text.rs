//! The report for people.

use super::report::{Refusals, Report, Total};
use crate::{
    figures::{duration, grouped},
    limits,
};

const ACCOUNTS_LISTED: usize = 50;

pub(super) fn render(config_name: &str, report: &Report) -> String {
    let Some((from, to)) = report.from.as_ref().zip(report.to.as_ref()) else {
        return "The journal has no calls yet.\n".into();
    };
    let total = |it: &Total| match it.refused {
        0 => "refused nobody".into(),
        calls => {
            format!("refused {} of {}", some(calls, "call"), some(it.accounts as u64, "account"))
        }
    };
    let (calls, accounts) = (some(report.calls, "call"), some(report.accounts as u64, "account"));
    let mut lines = vec![
        format!("The journal has {calls} of {accounts}, from {from} to {to}."),
        format!("{config_name} would have {}.", total(&report.replayed)),
        format!("The proxy really {}, counting refusals in shadow mode.", total(&report.actual)),
    ];

    for account in report.refused_accounts.iter().take(ACCOUNTS_LISTED) {
        let handle = account.handle.as_deref().unwrap_or("no handle").escape_debug();
        let (did, calls) = (account.did.escape_debug(), some(account.calls, "call"));
        lines.push(format!("\n{did} ({handle}), {calls}"));
        lines.push(format!("  this config  {}", refusals(&account.replayed)));
        lines.push(format!("  really       {}", refusals(&account.actual)));
    }
    if let more @ 1.. = report.refused_accounts.len().saturating_sub(ACCOUNTS_LISTED) {
        lines.push(format!("\n--json lists {} more.", some(more as u64, "account")));
    }

    lines.push(
        "\nThe smallest budget that would have refused nobody, at this config's rates:\n".into(),
    );
    let needs = report.smallest_budget.iter();
    lines.push(limits::toml(
        needs.map(|it| (&it.setting, Some(format!("now {}", grouped(it.configured))))),
    ));
    lines.push("What a replay cannot know:".into());
    lines.extend(report.caveats.iter().map(|caveat| format!("- {caveat}")));
    lines.join("\n") + "\n"
}

fn refusals(it: &Refusals) -> String {
    if it.refused == 0 {
        return "none refused".into();
    }
    let limit =
        |(name, count): (&String, &u64)| format!("{} {}", name.escape_debug(), grouped(*count));
    let limits = Vec::from_iter(it.by_limit.iter().map(limit)).join(", ");
    let wait = it
        .longest_wait_ms
        .map(|ms| format!(", longest wait {}", duration(ms.saturating_mul(1_000))));
    format!("{} refused ({limits}){}", grouped(it.refused), wait.unwrap_or_default())
}

fn some(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}
