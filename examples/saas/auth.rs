//! API keys, checked by the extractor that the handlers take.

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
};
use didbot_serve::write_meter::{Account, WritesSection, take_authenticated};
use rand::distr::{Alphanumeric, SampleString};
use rusqlite::OptionalExtension;
use sha2::{Digest, Sha256};

use crate::{db::Db, problem::Problem};

/// A request's API key, and the organisation that owns it.
pub(crate) struct Caller {
    pub(crate) org: i64,
    plan: String,
    /// The burst in its contract, if that is not its plan's.
    ops_burst: Option<u32>,
    key: i64,
}

impl Caller {
    /// The organisation pays, on its plan. The key is a scope, so that it can have a limit too.
    pub(crate) fn account(&self) -> Option<Account> {
        let account: Account = format!("org:{}", self.org).parse().ok()?;
        let agreed = WritesSection { ops_burst: self.ops_burst, ..Default::default() };
        let account = account.with_limits(agreed);
        Some(account.with_plan(&self.plan).with_scope("key", self.key.to_string()))
    }
}

impl FromRequestParts<Db> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, db: &Db) -> Result<Self, Problem> {
        // On a metered route, the meter has already run this extractor.
        if let Some(caller) = take_authenticated(parts) {
            return Ok(caller);
        }
        let denied = || Problem::new(StatusCode::UNAUTHORIZED, "send a valid key in X-Api-Key");
        let hash = Sha256::digest(parts.headers.get("x-api-key").ok_or_else(denied)?);
        let caller = db.run(move |db| {
            db.query_row(
                "SELECT org, plan, ops_burst, api_keys.id
                 FROM api_keys JOIN orgs ON orgs.id = org WHERE hash = ?",
                [&hash[..]],
                |row| {
                    Ok(Self {
                        org: row.get(0)?,
                        plan: row.get(1)?,
                        ops_burst: row.get(2)?,
                        key: row.get(3)?,
                    })
                },
            )
            .optional()
        });
        caller.await?.ok_or_else(denied)
    }
}

/// Makes a key for an organisation. The database keeps only its hash.
pub(crate) async fn issue_key(db: &Db, org: i64) -> anyhow::Result<String> {
    let key = Alphanumeric.sample_string(&mut rand::rng(), 24);
    let hash = Sha256::digest(&key);
    db.run(move |db| {
        db.execute("INSERT INTO api_keys (org, hash) VALUES (?, ?)", (org, &hash[..]))
    })
    .await?;
    Ok(key)
}
