//! What the worker threads share.

use std::{hash::RandomState, sync::Arc, time::Duration};

use didbot_budget::Policy;
use didbot_serve::write_meter::{WriteMeter, WriteMeterLayer};
use tokio::time::sleep;

use super::{bypass::BypassKey, decode::Decoders};
use crate::{
    journal::recorder::Recorder,
    pds::{
        Address, Client,
        identity::{Identity, Secret, SignedIn, Verdict},
    },
    setup::{SecretSource, Setup},
};

/// How far past the largest limit a body that the meter lets by is decoded.
const DECODED_SLACK_BYTES: u64 = 64 << 20;

/// A reload makes a new one, around the same meter, recorder and decoders.
pub(crate) struct Shared {
    pub(crate) meter: WriteMeter,
    pub(crate) recorder: Arc<Recorder>,
    pub(super) decoders: Arc<Decoders>,
    pub(super) hasher: RandomState,
    pub(super) policy: Arc<Policy>,
    /// Whether an address pays for an unlisted write that has no account.
    pub(super) has_addresses: bool,
    pub(super) write_layer: WriteMeterLayer,
    /// For requests that nobody pays for. It checks the token of a budget request.
    pub(super) read_layer: WriteMeterLayer,
    pub(super) identity: Arc<Identity>,
    bypass_key: Option<BypassKey>,
    upstream: Address,
    upstream_timeout: Duration,
}

impl Shared {
    pub(crate) fn new(setup: &Setup, recorder: Arc<Recorder>) -> anyhow::Result<Self> {
        let meter = recorder.meter.clone();
        let identity = Arc::new(Identity::new(match &setup.secret {
            SecretSource::Env(name) => Secret::from_env(name)?,
            SecretSource::File(path) => Secret::from_file(path)?,
        }));
        Ok(Self {
            write_layer: meter.layer(),
            read_layer: meter.layer().authenticate::<SignedIn, _>(Arc::clone(&identity)),
            meter,
            recorder,
            decoders: Arc::default(),
            hasher: RandomState::new(),
            policy: Arc::clone(&setup.policy),
            has_addresses: setup.config.addresses.is_some(),
            identity,
            bypass_key: setup.bypass_key_env.as_deref().map(BypassKey::from_env).transpose()?,
            upstream: setup.upstream.clone(),
            upstream_timeout: setup.upstream_timeout,
        })
    }

    /// Reloads the meter, and gives what goes with its new config. An error changes nothing.
    pub(crate) fn reload(&self, setup: &Setup) -> anyhow::Result<Self> {
        let new = Self::new(setup, Arc::clone(&self.recorder))?;
        self.meter.reload(&setup.config)?;
        Ok(Self { decoders: Arc::clone(&self.decoders), hasher: self.hasher.clone(), ..new })
    }

    /// Ends a body that the meter does not limit: in shadow mode, or on a route that counts no bytes.
    pub(super) fn max_decoded_bytes(&self) -> u64 {
        self.policy.largest_body().saturating_add(DECODED_SLACK_BYTES)
    }

    /// The key for a write that was just admitted. In shadow mode the PDS's limits are the only
    /// ones, so they stay on.
    pub(super) fn bypass_key(&self) -> Option<&BypassKey> {
        self.bypass_key.as_ref().filter(|_| self.meter.is_enforced())
    }

    pub(crate) async fn secret_verdict(&self, upstream: &Client) -> Verdict {
        self.identity.secret_verdict(upstream).await
    }

    pub(crate) fn connect(&self) -> Client {
        Client::new(self.upstream.clone(), self.upstream_timeout)
    }

    /// Asks the PDS for its blob limit. The two are often started together, so this waits a moment
    /// first, and tries for some minutes.
    pub(crate) fn warn_if_pds_takes_larger_blobs(&self) -> impl Future<Output = ()> + use<> {
        let upstream = self.connect();
        let ours = self.policy.options().max_blob_bytes.unwrap_or(u64::MAX);
        async move {
            for seconds in [1, 2, 4, 8, 15, 30, 60, 120] {
                sleep(Duration::from_secs(seconds)).await;
                let Ok(server) = upstream.describe_server().await else { continue };
                if let Some(theirs) = server.blob_upload_limit.filter(|theirs| *theirs > ours) {
                    tracing::warn!(
                        "limits.max_blob_bytes: {ours}, but the PDS takes blobs of {theirs} bytes, \
                         so uploads that it would take get 413; `didbot-meter init --pds-env FILE` \
                         prints limits that fit it"
                    );
                }
                return;
            }
        }
    }
}
