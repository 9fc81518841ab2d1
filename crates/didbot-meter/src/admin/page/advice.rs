//! What an operator can do about one account: the command that fits, or why none does.

use std::{path::Path, time::SystemTime};

use didbot_budget::{DAY, Plan, Plans, name};
use didbot_serve::write_meter::Account;
use maud::{Markup, html};

use super::frame::Page;
use crate::{
    admin::standing::{Level, Obstacle, Standing},
    journal::Record,
};

pub(super) fn advice(
    page: &Page,
    payer: &Account,
    standing: &Standing,
    refusals: &[Record],
) -> Markup {
    let (shared, own): (Vec<_>, Vec<_>) =
        limits_at_fault(standing, refusals).into_iter().partition(|level| level.limit.is_shared);
    let was_over_calls = refusals
        .iter()
        .filter_map(Record::refused)
        .any(|refused| [name::CALLS, name::IN_FLIGHT].contains(&refused.reason()));
    html! {
        section #advice {
            h2 { "What you can do" }
            @for level in shared {
                p.none {
                    "No command gives it more of " code { (level.limit.name) } ", which binds exempt accounts too. "
                    "That bucket keeps the whole host within an outside limit, such as a relay's or a disk's. "
                    "To make room, slow or block " a href="./#writers" { "who writes most" } "."
                }
            }
            @if payer.address().is_some() {
                p.none { "No command acts on one address. " code { "[plans.anonymous]" } " has the figures of all addresses." }
            } @else {
                (commands(page, payer, standing, &own, was_over_calls))
            }
        }
    }
}

/// The limits that had it wait, and those that are still too small for a call that they refused.
fn limits_at_fault<'a>(standing: &'a Standing, refusals: &[Record]) -> Vec<&'a Level> {
    let at_fault = |record: &Record| {
        let refused = record.refused()?;
        match standing.obstacle(&record.call, refused.limit.as_deref()) {
            Some(Obstacle::Route(_)) => None,
            Some(Obstacle::Closed(level) | Obstacle::Capacity(level)) => Some(level),
            Some(Obstacle::Spent(_)) | None => {
                standing.level(refused.wait.and(refused.limit.as_deref())?)
            }
        }
    };
    let mut levels = Vec::from_iter(refusals.iter().filter_map(at_fault));
    levels.sort_by_key(|level| level.limit.index);
    levels.dedup_by_key(|level| level.limit.index);
    levels
}

fn commands(
    page: &Page,
    account: &Account,
    standing: &Standing,
    at_fault: &[&Level],
    was_over_calls: bool,
) -> Markup {
    let file = page.admin.config_file.as_deref().and_then(Path::to_str).unwrap_or("FILE");
    let command = |purpose: &str, options: &str| {
        let (did, file) = (quoted(account.as_str()), quoted(file));
        html! { p { (purpose) } pre { "sudo didbot-meter account " (did) " " (options) " --config " (file) } }
    };
    let plans = standing.policy.plans();
    let is_roomier = |plan: &Plan| {
        !at_fault.is_empty()
            && at_fault.iter().all(|&Level { limit, figures: now, .. }| {
                plan.figures[limit.index].is_some_and(|new| {
                    new.capacity() >= now.capacity() && new.most_in(DAY) > now.most_in(DAY)
                })
            })
    };
    let roomier =
        plans.named.iter().filter(|(name, plan)| *name != Plans::ANONYMOUS && is_roomier(plan));
    html! {
        @if (was_over_calls || !at_fault.is_empty()) && !standing.is_blocked() && !standing.plan.is_exempt {
            (command("Lift its own limits for a day, after which it has the default budget:", "--exempt --for 1d"))
            @for (name, _) in roomier {
                (command(&format!("Put it on the plan {name}, which allows more:"), &format!("--plan {}", quoted(name))))
            }
        }
        @if plans.account(account.as_str(), SystemTime::now).is_some() {
            (command("Give it the default budget again:", "--clear"))
        }
        @if !standing.is_blocked() {
            (command("Refuse all its writes:", "--block"))
        }
        @if !page.health.is_enforced { p.note { "In shadow mode, nothing is refused, not even after a block." } }
    }
}

/// One word for a shell. The page's commands are pasted into root's.
fn quoted(word: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._:%/-".contains(&byte);
    if word.bytes().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[test]
fn a_shell_takes_a_quoted_word_as_it_is() {
    for word in ["did:plc:abc", "/my files/a.toml", "it's $HOME; `echo x` *"] {
        let script = format!("printf %s {}", quoted(word));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(output.stdout, word.as_bytes());
    }
}
