//! One attempt at a request, and what the server can reply to it.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::slots::Endpoint;

pub(super) struct Request {
    /// A hash of the account's key.
    pub(super) account: u64,
    pub(super) keys: SmallVec<[String; 2]>,
    pub(super) argument: Vec<u8>,
    /// About the most that it takes the server to run.
    pub(super) cost: Duration,
    /// The last attempt got [`Reply::Ask`].
    pub(super) is_asking: bool,
    /// An earlier attempt got [`Reply::NoScript`].
    pub(super) needs_script: bool,
}

/// A request and its caller. Dropping it tells the caller that the store failed.
pub(super) struct Job {
    pub(super) request: Request,
    pub(super) caller: oneshot::Sender<Reply>,
}

impl Job {
    pub(super) fn reply(self, reply: Reply) {
        // The caller may have gone.
        let _ = self.caller.send(reply);
    }
}

/// All but `Answer` are Redis's errors of the same names, and mean that the request did not run.
#[derive(Clone)]
pub(super) enum Reply {
    Answer(Vec<u8>),
    /// The keys of its script call are in different slots.
    CrossSlot,
    /// The server does not have the script.
    NoScript,
    /// Another node owns its slot.
    Moved(Endpoint),
    /// Its slot is on the way to another node, and its key is no longer here.
    Ask(Endpoint),
}
