//! The Lua script, and the keys that it is run on. No text of an account, an address or a scope
//! reaches the store.

use ring::digest::{Context, SHA256};

use crate::write_meter::charge::Identity;

/// Redis has no `require`, so the script brings its own. A module runs when it is first needed.
macro_rules! script {
    ($($module:literal),*) => {
        concat!(
            "local modules, loaded = {}, {}\n",
            "local function require(name)\n",
            "  loaded[name] = loaded[name] or modules[name]()\n",
            "  return loaded[name]\n",
            "end\n",
            $("function modules.", $module, "()\n", include_str!(concat!("lua/", $module, ".lua")), "end\n",)*
            include_str!("lua/decide.lua"),
        )
    };
}

pub(super) const SCRIPT: &str = script!(
    "account",
    "addresses",
    "amount",
    "amount_window",
    "bucket",
    "call_window",
    "counters",
    "named_bucket",
    "set",
    "shared_bucket"
);

/// Changes with anything that an earlier release could not read, so that two formats never share
/// a key.
const FORMAT: &str = "v1";

pub(super) type Digest = [u8; 16];

/// An account or an address, as the store knows it.
#[derive(Clone, Copy)]
pub(super) struct PayerDigest {
    pub(super) digest: Digest,
    /// For an address, how many of them may have a key.
    pub(super) max_addresses: Option<usize>,
}

impl PayerDigest {
    pub(super) fn new(identity: Identity<'_>) -> Self {
        let max_addresses = match identity {
            Identity::Address { max, .. } => Some(max),
            _ => None,
        };
        Self { digest: digest(&[&identity.bytes()]), max_addresses }
    }
}

/// The names of one meter's keys.
pub(super) struct Keys {
    prefix: String,
    /// The key of all shared buckets.
    pub(super) host: String,
    /// The list of the addresses that have a key.
    pub(super) addresses: String,
}

impl Keys {
    pub(super) fn new(prefix: &str) -> Self {
        let prefix = format!("{prefix}:{FORMAT}");
        let [host, addresses] = ["shared", "addresses"].map(|tag| format!("{prefix}:{{{tag}}}"));
        Self { prefix, host, addresses }
    }

    /// An address's key is in the slot of their list, so that one step can change both.
    pub(super) fn of(&self, owner: PayerDigest) -> String {
        let digest = u128::from_be_bytes(owner.digest);
        match owner.max_addresses {
            Some(_) => format!("{}:{digest:032x}", self.addresses),
            None => format!("{}:{{{digest:032x}}}", self.prefix),
        }
    }
}

pub(super) fn scope_digest(name: &str, value: &[u8]) -> Digest {
    digest(&[&(name.len() as u64).to_be_bytes(), name.as_bytes(), value])
}

fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    *context.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")
}
