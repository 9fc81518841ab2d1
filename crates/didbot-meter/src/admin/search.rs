//! Finds the account or the address that an operator means.

use didbot_serve::write_meter::Account;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{health::PDS_TIMEOUT, state::Admin};
use crate::pds::{Client, Lookup, Name};

/// How many of the PDS's own domains are tried behind a bare name.
const MAX_DOMAINS: usize = 4;

pub(super) enum Search {
    Found(Account),
    /// It names no one account for certain. `similar` has the likeliest first.
    Missed {
        miss: Miss,
        similar: Vec<Account>,
    },
}

/// Why a search did not end on one account.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Miss {
    /// It is only a part of a name.
    Partial,
    NotOnPds,
    Inactive,
    PdsIsSilent,
}

pub(super) async fn search(admin: &Admin, pasted: &str) -> Search {
    admin.journal.restored().await;
    let (current, name) = (admin.current(), Name::from_pasted(pasted));
    let mut payers = admin.history.payers(admin.journal.timeline.now());
    let policy = current.meter().policy();
    payers.extend(policy.plans().accounts.keys().filter_map(|did| did.parse().ok()));
    let is_named = |payer: &&Account| [pasted.trim(), name.as_str()].contains(&payer.as_str());
    if let Some(payer) = payers.iter().find(is_named) {
        return Search::Found(payer.clone());
    }

    let ask = ask_pds(admin, &current.upstream, &name);
    let miss = match timeout(PDS_TIMEOUT, ask).await.unwrap_or(Err(Miss::PdsIsSilent)) {
        Ok(account) => return Search::Found(account),
        Err(miss) => miss,
    };

    let text = name.as_str().to_lowercase();
    payers.retain(|payer| payer.as_str().to_lowercase().contains(&text));
    payers.extend(admin.handles.containing(&text));
    let mut similar = Vec::from_iter(payers.into_iter().filter(|_| !text.is_empty()));
    let label = |payer: &Account| admin.handles.of(payer).unwrap_or_else(|| payer.as_str().into());
    similar.sort_by_cached_key(|payer| {
        let label = label(payer);
        (!label.starts_with(&text), label.len(), label)
    });

    // If the PDS cannot say who has a handle, it is taken to be the one who had it last.
    let mut exact = similar.iter().filter(|payer| label(payer) == text || payer.as_str() == text);
    match (miss, exact.next(), exact.next()) {
        (Miss::PdsIsSilent | Miss::Inactive, Some(only), None) => Search::Found(only.clone()),
        _ => Search::Missed { miss, similar },
    }
}

async fn ask_pds(admin: &Admin, pds: &Client, name: &Name) -> Result<Account, Miss> {
    let Name::Fragment(text) = name else { return look_up(admin, pds, name.as_str()).await };
    // `alice` may be `alice.pds.example`, who has not written yet. Looking her up makes her known.
    let server = pds.describe_server().await.map_err(|_| Miss::PdsIsSilent)?;
    let domains = server.available_user_domains.iter().take(MAX_DOMAINS);
    let names = domains.map(|domain| Name::from_pasted(&format!("{text}{domain}")));
    let handles = Vec::from_iter(names.filter(|name| matches!(name, Name::Handle(_))));
    join_all(handles.iter().map(|handle| look_up(admin, pds, handle.as_str()))).await;
    Err(Miss::Partial)
}

async fn look_up(admin: &Admin, pds: &Client, name: &str) -> Result<Account, Miss> {
    match pds.look_up(name).await.map_err(|_| Miss::PdsIsSilent)? {
        Lookup::Found { did, handle } => {
            let account = did.parse().map_err(|_| Miss::NotOnPds)?;
            admin.handles.learn(&account, handle);
            Ok(account)
        }
        Lookup::Inactive => Err(Miss::Inactive),
        Lookup::NotFound => Err(Miss::NotOnPds),
    }
}
